find_package(doctest CONFIG REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(dynamo_test_support STATIC ${support_sources})
target_include_directories(dynamo_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dynamo_test_support PUBLIC dynamo_base doctest::doctest)
target_compile_definitions(dynamo_test_support
  PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  PRIVATE DYNAMO_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# One program for each layer, from the folder of the same name. Discovery is part of the graph layer, but it starts no
# actors, so it has a program of its own that ThreadSanitizer can run.
add_library(dynamo_discovery ALIAS dynamo_graph)
foreach(layer base kernels transport text engine actors graph discovery)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  if(sources)
    add_executable(${layer}_tests ${sources})
    target_link_libraries(${layer}_tests PRIVATE dynamo_${layer} dynamo_test_support)
    # Optimising test bodies costs more time than it saves.
    target_compile_options(${layer}_tests PRIVATE -O0)
    add_test(NAME ${layer} COMMAND ${layer}_tests)
  endif()
endforeach()

# The mock of the model hub.
target_link_libraries(engine_tests PRIVATE PkgConfig::httplib OpenSSL::Crypto)
