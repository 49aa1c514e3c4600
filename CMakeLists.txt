cmake_minimum_required(VERSION 3.25)
project(dynamo VERSION 0.1.0 LANGUAGES C CXX)

option(DYNAMO_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
set(DYNAMO_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined")

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

foreach(layer base kernels transport text engine actors graph)
  add_subdirectory(${layer})
endforeach()

if(DYNAMO_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
