dynamo_layer(graph USES actors PRIVATE yaml-cpp CLI11::CLI11 PkgConfig::utf8proc EXCLUDE "/main\\.cpp$")
target_include_directories(dynamo_graph PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(dynamo_graph PRIVATE DYNAMO_VERSION="${PROJECT_VERSION}")
