# dynamo_layer(NAME [USES layer...] [PUBLIC library...] [PRIVATE library...] [EXCLUDE regex])
#
# Makes the sources under the current folder into the library dynamo_NAME. Its include path holds a link to this folder
# and to those of the layers that it uses, and no other, so an include that points the wrong way does not compile.
function(dynamo_layer name)
  cmake_parse_arguments(arg "" "EXCLUDE" "USES;PUBLIC;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX /${name}/cuda/)  # Those go into the CUDA module.
  if(arg_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${arg_EXCLUDE})
  endif()
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${name} SYMBOLIC)

  add_library(dynamo_${name} STATIC ${sources} CMakeLists.txt)
  set_target_properties(dynamo_${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(dynamo_${name} PUBLIC $<BUILD_INTERFACE:${view}>)
  list(TRANSFORM arg_USES PREPEND dynamo_)
  target_link_libraries(dynamo_${name} PUBLIC ${arg_USES} ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()
