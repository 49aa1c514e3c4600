include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS dynamo-run)
if(TARGET dynamo_cuda)
  install(TARGETS dynamo_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/dynamo)
endif()
install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/dynamo)
install(DIRECTORY graph/include/ TYPE INCLUDE)

list(TRANSFORM dynamo_layers PREPEND dynamo_ OUTPUT_VARIABLE libraries)
install(TARGETS dynamo ${libraries} EXPORT dynamo-targets
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/dynamo
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# The libraries are static, so the package finds the same dependencies as this build.
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/dynamo)
install(EXPORT dynamo-targets NAMESPACE dynamo:: DESTINATION ${package})
write_basic_package_version_file(dynamo-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/dynamo-config.cmake cmake/dependencies.cmake ${PROJECT_BINARY_DIR}/dynamo-config-version.cmake
  DESTINATION ${package})
