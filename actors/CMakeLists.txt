dynamo_layer(actors USES engine text
  PRIVATE PkgConfig::httplib PkgConfig::prometheus PkgConfig::zmq OpenSSL::SSL ${CAF_OPENSSL} ${CAF_IO} ${CAF_CORE})

# The files that the gateway serves become the rows of a table in gateway/openai/static_routes.cpp.
file(GLOB served_files CONFIGURE_DEPENDS gateway/page/*.html gateway/page/*.css gateway/page/*.js gateway/openapi.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${served_files})
set(rows "")
foreach(path ${served_files})
  cmake_path(GET path FILENAME name)
  file(READ ${path} content)
  string(APPEND rows "{\"${name}\", R\"served(${content})served\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/layers/actors/served_files.inc CONTENT "@rows@" @ONLY)
