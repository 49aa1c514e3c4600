find_package(doctest CONFIG REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(dynamo_test_support STATIC ${support_sources})
target_include_directories(dynamo_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dynamo_test_support PUBLIC dynamo_base doctest::doctest)
target_compile_definitions(dynamo_test_support
  PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  PRIVATE DYNAMO_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

function(dynamo_test_program name layer)
  add_executable(${name}_tests ${ARGN})
  target_link_libraries(${name}_tests PRIVATE dynamo_${layer} dynamo_test_support)
  # Optimising test bodies costs more time than it saves.
  target_compile_options(${name}_tests PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name}_tests)
endfunction()

# One program for each layer, from the folder of the same name.
foreach(layer base kernels transport text media engine actors graph)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  list(FILTER sources EXCLUDE REGEX /actors/host/running/)
  dynamo_test_program(${layer} ${layer} ${sources})
endforeach()

# ThreadSanitizer cannot run a program that starts CAF. So discovery, which does not, is apart from the rest of its
# layer, and so is the actor host, which does.
file(GLOB sources CONFIGURE_DEPENDS discovery/*.cpp)
dynamo_test_program(discovery graph ${sources})
file(GLOB sources CONFIGURE_DEPENDS actors/host/running/*.cpp)
dynamo_test_program(host actors ${sources})

# The mock of the model hub.
target_link_libraries(engine_tests PRIVATE PkgConfig::httplib OpenSSL::Crypto)

# Choosing an instruction set, digests of pixels, and writing PNG files.
target_link_libraries(media_tests PRIVATE hwy::hwy OpenSSL::Crypto ZLIB::ZLIB)

# The pictures that the vision executor is given.
target_link_libraries(engine_tests PRIVATE PNG::PNG)

# The published GPU timings, which a shipped graph is held against.
target_sources(graph_tests PRIVATE engine/timing/measurements.cpp)
