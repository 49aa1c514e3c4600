dynamo_layer(engine USES kernels transport media PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::pugixml PkgConfig::xxhash)
