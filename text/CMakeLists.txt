include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

dynamo_layer(text USES base PRIVATE dynamo_xgrammar PkgConfig::pcre2 PkgConfig::utf8proc)
target_include_directories(dynamo_text SYSTEM PRIVATE ${xgrammar_includes})
