#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "base/communicator.hpp"
#include "base/status.hpp"
#include "kernels/expert_choice.hpp"
#include "kernels/kv_layout.hpp"
#include "kernels/matrix_packer.hpp"
#include "kernels/step.hpp"

namespace dynamo {

/// Memory on a device, in an arrangement known only to the back end that made it. It must outlive the operations that
/// use it, and not that back end.
class device_buffer {
public:
  device_buffer() = default;
  device_buffer(const device_buffer&) = delete;
  device_buffer& operator=(const device_buffer&) = delete;
  virtual ~device_buffer() = default;
};

/// The weights of a projection or an embedding table.
class device_matrix : public device_buffer {};

/// A norm's scale, a bias, or other constants.
class device_vector : public device_buffer {};

/// A row of values for each token of a step, in a precision that the back end chooses.
class activations : public device_buffer {};

/// Paged keys and values. One block's layers are contiguous, and its unused slots may hold any bits.
class kv_pool : public device_buffer {
public:
  virtual const kv_layout& layout() const = 0;
  /// The address range on the device, for registering with a transport.
  virtual std::span<std::byte> memory() = 0;
};

/// Of activations. A back end may work in less than float32, which is what `full` asks for.
enum class precision : std::uint8_t { working, full };

/// RMSNorm, or with a shift LayerNorm, which takes the mean out first.
struct normalization {
  const device_vector* scale = nullptr;
  float epsilon = 0;
  const device_vector* shift = nullptr;
};

/// What happens to queries and keys between their projection and attention.
struct rotary_embedding {
  const device_vector* frequencies = nullptr;  ///< Pair i is elements i and i + head_size / 2 of a head.
  float amplitude = 1;
  normalization query_norm;  ///< Applied to each head before the rotation, if it has a scale.
  normalization key_norm;
  const device_vector* axes = nullptr;  ///< Which of a row's positions turns each pair; see `position_on`. Null is 0.
  bool interleaved = false;  ///< For latent attention: pair i comes as elements 2i and 2i + 1, and leaves as above.
};

/// The experts of one layer that a rank holds, or its slice of each: two stacks.
struct expert_weights {
  const device_matrix* gate_up = nullptr;
  const device_matrix* down = nullptr;
  int first = 0;  ///< The index of the stacks' first among all experts.
};

/// One device, and one stream of operations on it. Models are written against this and nothing else.
///
/// Set-up calls block, allocate, and can fail. Operations do none of these: they are queued, run in order, and are
/// known to be over only when a later fence has passed. Host memory given to one stays untouched until then. One thread
/// at a time calls a back end. What an operation computes for a row depends on that row and its sequence's KV, or its
/// grid, alone.
class backend : public matrix_packer {
public:
  /// An error means that the device is lost.
  using fence_callback = std::function<void(absl::Status)>;

  /// For the log, such as "cpu (AVX2, 2 threads)".
  virtual std::string description() const = 0;

  // Set-up.

  /// Make the workspace for steps within these limits. One of the two is called, once, after the matrices
  /// are made and before the first step.
  virtual absl::Status reserve(const step_limits& limits) = 0;
  virtual absl::Status reserve_patches(const patch_limits& limits) = 0;

  /// `packed` must outlive the matrix. A back end on the host computes from it in place, and any other uploads it.
  virtual absl::StatusOr<std::unique_ptr<device_matrix>> make_matrix(const matrix_spec& spec,
                                                                     std::span<const std::byte> packed) = 0;

  virtual absl::StatusOr<std::unique_ptr<device_vector>> make_vector(std::span<const float> values) = 0;
  virtual absl::StatusOr<std::unique_ptr<activations>> make_activations(int max_rows, int columns,
                                                                        precision kind = precision::working) = 0;
  virtual absl::StatusOr<std::unique_ptr<kv_pool>> make_kv_pool(const kv_spec& spec) = 0;

  // Operations.

  /// Gives the operations that follow their rows, positions, block tables and sample requests.
  virtual void begin_step(const step_inputs& step) = 0;

  /// Copies each token's row of `table`.
  virtual void embed(const device_matrix& table, activations& out) = 0;

  /// Level 0 of the step's embeddings replaces its image rows, and any other is added to them.
  virtual void inject(int level, activations& x) = 0;

  /// out = norm(in). They may be the same.
  virtual void normalize(row_set rows, const activations& in, normalization norm, activations& out) = 0;

  /// residual += x, and then x = norm(residual).
  virtual void add_and_normalize(row_set rows, activations& residual, normalization norm, activations& x) = 0;

  /// y = weights · in + bias, where `bias` may be null. Then out = finish(y), or for gated weights, with
  /// y = [gate, up], out = silu(gate) * up.
  virtual void linear(row_set rows, const activations& in, const device_matrix& weights, const device_vector* bias,
                      activations& out) = 0;

  /// The columns of `in` and of `out` are each cut into as many heads as the stack has matrices. A head's leading
  /// outputs come from its leading inputs, and the rest of `out` may be changed in any way.
  virtual void linear_by_head(row_set rows, const activations& in, const device_matrix& stack, activations& out) = 0;

  /// x += addend.
  virtual void add(row_set rows, const activations& addend, activations& x) = 0;

  /// Chooses each row's experts for the next `mix_experts`. `logits` are in full precision, and `bias` may be null.
  virtual void route(row_set rows, const activations& logits, const expert_choice& rule, const device_vector* bias) = 0;

  /// out = the weighted sum of down(gate_up(in)), over those of the row's experts that are here. They may be the same.
  virtual void mix_experts(row_set rows, const activations& in, const expert_weights& experts, activations& out) = 0;

  /// A row of `qkv` is its query heads, key heads and value heads. Rotates queries and keys in place, and stores keys
  /// and values in the pool, made finite: they saturate, and NaN becomes 0.
  virtual void rotate_and_store(activations& qkv, const rotary_embedding& rotary, kv_pool& pool, int layer) = 0;

  /// The same for latent attention. A row of `latent`, which is spoilt, is what the key norm applies to and then a part
  /// to rotate. Each head of `queries` ends with such a part too, which goes to the end of that head of `absorbed`.
  virtual void rotate_and_store_latent(const activations& queries, activations& latent, const rotary_embedding& rotary,
                                       activations& absorbed, kv_pool& pool, int layer) = 0;

  /// Causal attention over the last `window` positions, or all for 0. `qkv` has all the step's rows; `out` gets `rows`.
  virtual void attend(row_set rows, const activations& qkv, const kv_pool& pool, int layer, int window,
                      activations& out) = 0;

  /// Copies the sampled rows out of all rows.
  virtual void gather_sampled(const activations& in, activations& out) = 0;

  /// Draws a token from each sampled row by kernels/sampling_rules.hpp, and copies the results to the host.
  virtual void sample(const activations& logits, std::span<sample_result> results) = 0;

  /// x = the sum of every member's x.
  virtual void sum_across(communicator& ranks, row_set rows, activations& x) = 0;

  /// Each member brings its `share_of` the columns of the sampled rows, in full precision, and gets them all.
  virtual void join_columns(communicator& ranks, const activations& in, activations& out) = 0;

  /// The members are one rank of each data-parallel group. Each brings its `rows`, and gets all, in the groups' order.
  virtual void pool_rows(communicator& ranks, row_set rows, const activations& in, activations& pooled) = 0;

  /// Each member gets its own `rows` of the sum of everyone's `pooled`, which is spoilt.
  virtual void return_rows(communicator& ranks, row_set rows, activations& pooled, activations& out) = 0;

  /// Takes the place of `begin_step` in a vision tower. The next four operations are for such steps alone.
  virtual void begin_patches(const patch_inputs& step) = 0;

  /// Computes each patch's blend of the rows of `table`.
  virtual void embed_blends(const device_matrix& table, activations& out) = 0;

  /// A row of `qkv` is as many query heads, key heads and value heads. Rotates queries and keys in place, by the axes
  /// of height and width and with no norms.
  virtual void rotate_patches(activations& qkv, const rotary_embedding& rotary) = 0;

  /// Each patch attends to all of its grid.
  virtual void attend_in_grids(const activations& qkv, activations& out) = 0;

  /// Puts the rows of each token's patches side by side.
  virtual void merge_patches(const activations& in, activations& out) = 0;

  /// Copy the first rows, densely packed on the host.
  virtual void write(std::span<const float> from, activations& to) = 0;
  virtual void read(const activations& from, std::span<float> to) = 0;

  /// Has another thread call `passed` once the operations queued so far are over. They need not start before this call.
  /// `passed` may queue the next step. Two fences may be outstanding, and a third waits for the first.
  virtual void fence(fence_callback passed) = 0;

  /// Blocks until the callback of every fence has returned.
  virtual void synchronize() = 0;
};

/// Runs what has been queued, and waits for it.
inline absl::Status finish_operations(backend& device) {
  absl::Status status;
  device.fence([&status](absl::Status passed) { status = std::move(passed); });
  device.synchronize();
  return status;
}

}  // namespace dynamo
