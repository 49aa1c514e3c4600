dynamo_layer(kernels USES base PRIVATE hwy::hwy)

# Checks on stack variables force the accumulators out of their registers, and make a real model too slow to test with.
if(DYNAMO_SANITIZE)
  target_compile_options(dynamo_kernels PRIVATE -O2 -fno-sanitize-address-use-after-scope --param=asan-stack=0)
endif()
