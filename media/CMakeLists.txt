dynamo_layer(media USES base PRIVATE CURL::libcurl hwy::hwy JPEG::JPEG OpenSSL::Crypto PkgConfig::webp PNG::PNG)
