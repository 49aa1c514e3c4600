dynamo_layer(kernels USES base PRIVATE hwy::hwy)
