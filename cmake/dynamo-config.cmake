# Read by find_package(dynamo) from an installation.
if(NOT TARGET dynamo::dynamo)
  include(${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake)
  include(${CMAKE_CURRENT_LIST_DIR}/dynamo-targets.cmake)
endif()
