dynamo_layer(engine USES kernels transport media
  PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::pugixml PkgConfig::xxhash ${CMAKE_DL_LIBS})

include(GNUInstallDirs)
target_compile_definitions(dynamo_engine PRIVATE
  DYNAMO_MODULE_FROM_PROGRAM="../${CMAKE_INSTALL_LIBDIR}/dynamo"
  DYNAMO_MODULE_FOLDER="${CMAKE_INSTALL_FULL_LIBDIR}/dynamo")
