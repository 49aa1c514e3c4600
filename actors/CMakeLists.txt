dynamo_layer(actors USES engine text PRIVATE PkgConfig::httplib ${CAF_IO} ${CAF_CORE})
