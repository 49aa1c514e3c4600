dynamo_layer(actors USES engine text
  PRIVATE PkgConfig::httplib PkgConfig::prometheus PkgConfig::zmq OpenSSL::Crypto ${CAF_OPENSSL} ${CAF_IO} ${CAF_CORE})
