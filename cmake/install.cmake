# Three components, each of which debian.cmake makes into a package: runtime, dev and cuda.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
install(TARGETS dynamo-run)
install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/dynamo)

# install_printed(PATH ARGUMENT...): installs what dynamo-run prints, as PATH under the data folder.
function(install_printed path)
  cmake_path(GET path FILENAME name)
  cmake_path(GET path PARENT_PATH folder)
  set(file ${PROJECT_BINARY_DIR}/printed/${name})
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/printed)
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:dynamo-run>\" ${ARGN} OUTPUT_FILE \"${file}\"
    COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${file} DESTINATION ${CMAKE_INSTALL_DATADIR}/${folder})
endfunction()

if(NOT CMAKE_CROSSCOMPILING)
  install_printed(dynamo/graph.schema.json schema)
  install_printed(bash-completion/completions/dynamo-run completion bash)
  install_printed(zsh/vendor-completions/_dynamo-run completion zsh)
  install_printed(fish/vendor_completions.d/dynamo-run.fish completion fish)
endif()

# Our licence, and those of the code that is compiled into the program.
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
block()
  get_target_property(sources dynamo_xgrammar SOURCES)
  list(GET sources 0 source)
  cmake_path(GET source PARENT_PATH xgrammar)
  install(FILES ${xgrammar}/LICENSE ${xgrammar}/NOTICE DESTINATION ${CMAKE_INSTALL_DOCDIR}/xgrammar)

  file(READ ${xgrammar}/3rdparty/picojson/picojson.h head LIMIT 4096)
  string(REGEX MATCH "Copyright.*SUCH DAMAGE\\." notice "${head}")
  if(NOT notice)
    message(FATAL_ERROR "picojson.h no longer starts with its licence")
  endif()
  file(WRITE ${PROJECT_BINARY_DIR}/printed/picojson " * ${notice}\n")
  install(FILES ${PROJECT_BINARY_DIR}/printed/picojson DESTINATION ${CMAKE_INSTALL_DOCDIR}/picojson RENAME LICENSE)

  install(FILES /usr/share/doc/libcli11-dev/copyright DESTINATION ${CMAKE_INSTALL_DOCDIR}/cli11 OPTIONAL)
  install(FILES /usr/share/doc/nlohmann-json3-dev/copyright DESTINATION ${CMAKE_INSTALL_DOCDIR}/nlohmann-json OPTIONAL)
endblock()

if(TARGET dynamo_cuda)
  install(TARGETS dynamo_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/dynamo COMPONENT cuda)
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME dev)
install(DIRECTORY graph/include/ TYPE INCLUDE)

list(TRANSFORM dynamo_layers PREPEND dynamo_ OUTPUT_VARIABLE libraries)
install(TARGETS dynamo ${libraries} dynamo_xgrammar EXPORT dynamo-targets
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/dynamo
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# The libraries are static, so the package finds the same dependencies as this build.
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/dynamo)
install(EXPORT dynamo-targets NAMESPACE dynamo:: DESTINATION ${package})
write_basic_package_version_file(dynamo-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/dynamo-config.cmake cmake/dependencies.cmake ${PROJECT_BINARY_DIR}/dynamo-config-version.cmake
  DESTINATION ${package})
