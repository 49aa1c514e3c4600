#pragma once

#include <cstdlib>

#include "engine/gpu/cuda_module.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

/// The module, on the stand-in with those settings. Skips and returns null if that has not been built.
inline const cuda_module* stand_in_gpu([[maybe_unused]] const char* settings = "") {
#ifdef DYNAMO_STAND_IN_MODULE
  ::setenv("DYNAMO_CUDA_MODULE", DYNAMO_STAND_IN_MODULE, 1);
  ::setenv("DYNAMO_STAND_IN", settings, 1);
  return must(module_for(0));
#else
  skip("the stand-in for a GPU needs the CUDA Toolkit, NCCL and an x86-64 CPU");
  return nullptr;
#endif
}

}  // namespace dynamo::test
