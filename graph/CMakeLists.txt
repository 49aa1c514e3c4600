dynamo_layer(graph USES actors PRIVATE yaml-cpp CLI11::CLI11 CURL::libcurl PkgConfig::utf8proc EXCLUDE "/main\\.cpp$")
target_include_directories(dynamo_graph PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(dynamo_graph PRIVATE DYNAMO_VERSION="${PROJECT_VERSION}")

# What other programs link: the code of every layer, and the public header alone.
add_library(dynamo INTERFACE)
add_library(dynamo::dynamo ALIAS dynamo)
target_include_directories(dynamo INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(dynamo INTERFACE $<LINK_ONLY:dynamo_graph>)
target_compile_features(dynamo INTERFACE cxx_std_20)

add_executable(dynamo-run main.cpp)
target_link_libraries(dynamo-run PRIVATE dynamo::dynamo)
set_target_properties(dynamo-run PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
