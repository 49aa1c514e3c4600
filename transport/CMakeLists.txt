dynamo_layer(transport USES base PUBLIC protobuf::libprotobuf-lite
  PRIVATE ucx::ucp ucx::ucs PkgConfig::xxhash OpenSSL::SSL CURL::libcurl)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
file(GLOB schemas CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} proto/*.proto)
foreach(schema ${schemas})
  string(REGEX REPLACE "\\.proto$" ".pb" stem ${generated}/${schema})
  add_custom_command(
    OUTPUT ${stem}.cc ${stem}.h
    COMMAND protobuf::protoc --cpp_out=${generated} -I ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/${schema}
    DEPENDS ${PROJECT_SOURCE_DIR}/${schema})
  target_sources(dynamo_transport PRIVATE ${stem}.cc)
  set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS -w)
endforeach()
# SYSTEM silences warnings in generated code; -MD still lists these headers as dependencies.
target_include_directories(dynamo_transport SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
