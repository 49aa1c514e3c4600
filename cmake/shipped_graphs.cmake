# The program finds the graphs of configs/ relative to itself: through a link in the build folder, or where they are
# installed.
include(GNUInstallDirs)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/dynamo)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${PROJECT_BINARY_DIR}/share/dynamo/configs SYMBOLIC)

file(RELATIVE_PATH graphs_from_program ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/dynamo/configs)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/graph/cli/shipped_graphs.cpp TARGET_DIRECTORY dynamo_graph
  APPEND PROPERTY COMPILE_DEFINITIONS DYNAMO_GRAPHS_FROM_PROGRAM="${graphs_from_program}")
