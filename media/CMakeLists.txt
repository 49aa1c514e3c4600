dynamo_layer(media USES base PRIVATE CURL::libcurl JPEG::JPEG OpenSSL::Crypto PkgConfig::webp PNG::PNG)
