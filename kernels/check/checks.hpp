/// Scenarios that between them use every operation of a back end, in each way that it has of doing it.
#pragma once

#include <vector>

#include "kernels/check/trial.hpp"

namespace dynamo {

/// Embeddings, norms, sums, and the choice of rows.
kernel_check check_rows();

/// With biases, gates and nonlinearities, for few rows and for many. `type` is bf16 or f8.
kernel_check check_products(dtype type);

kernel_check check_products_by_head(dtype type);
kernel_check check_experts(const expert_choice& rule, dtype type);

/// The rotation, the KV's store and attention, for prompts and streams. It takes the pool's dtype, block size and
/// shape.
kernel_check check_attention(const kv_spec& pool);

/// For a vocabulary of 100 or more.
kernel_check check_sampling(int vocab = 2500, std::uint64_t seed = 0);

/// All that only a vision tower uses.
kernel_check check_patches(int head_size);

}  // namespace dynamo
