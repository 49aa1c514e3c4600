cmake_minimum_required(VERSION 3.25)
project(dynamo VERSION 0.1.0 LANGUAGES C CXX)

option(DYNAMO_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(DYNAMO_COLD_BUILD "Compile several sources at a time, for a build that ccache cannot help" OFF)
set(DYNAMO_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined")

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

set(dynamo_layers base kernels transport text media engine actors graph)
foreach(layer ${dynamo_layers})
  add_subdirectory(${layer})
endforeach()

include(cmake/cuda.cmake)
include(cmake/shipped_graphs.cmake)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
  include(cmake/debian.cmake)
endif()

if(DYNAMO_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()

if(DYNAMO_COLD_BUILD)
  include(cmake/cold_build.cmake)
endif()

if(DYNAMO_TESTS)
  # Only scripts/fuzz.sh builds these. The target gives clang-tidy their flags, and comes last so as not to be joined.
  file(GLOB fuzz_sources CONFIGURE_DEPENDS tests/fuzz/*.cpp)
  add_library(dynamo_fuzz_sources OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
  target_link_libraries(dynamo_fuzz_sources PRIVATE dynamo_graph)
  target_compile_definitions(dynamo_fuzz_sources PRIVATE DYNAMO_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
endif()
