dynamo_layer(engine USES kernels transport PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::pugixml PkgConfig::xxhash)
