dynamo_layer(actors USES engine text PRIVATE PkgConfig::httplib PkgConfig::prometheus OpenSSL::Crypto ${CAF_OPENSSL} ${CAF_IO} ${CAF_CORE})
