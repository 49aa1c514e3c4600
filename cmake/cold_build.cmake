# For a build from nothing. Most of the compiler's time goes into the same headers and templates, so each target's
# sources are compiled several at a time, in the groups that scripts/source_groups.py finds.
find_package(Python3 REQUIRED COMPONENTS Interpreter)

foreach(folder . ${dynamo_layers} tests)
  get_property(targets DIRECTORY ${folder} PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "^/.*\\.(cpp|cu)$")
    if(NOT sources)
      continue()
    endif()
    execute_process(COMMAND ${Python3_EXECUTABLE} -B ${PROJECT_SOURCE_DIR}/scripts/source_groups.py ${sources}
      OUTPUT_VARIABLE groups OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    foreach(source group IN ZIP_LISTS sources groups)
      if(NOT group STREQUAL "alone")
        set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
      endif()
    endforeach()
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    # An included source is not the main file, in which alone GCC lets a class have a member of an anonymous type.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endforeach()
endforeach()
