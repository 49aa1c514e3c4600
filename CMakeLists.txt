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

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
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
