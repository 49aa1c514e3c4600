#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/index_range.hpp"
#include "kernels/check/checks.hpp"
#include "kernels/check/made_up_step.hpp"

namespace dynamo {
namespace {

constexpr float attention_tolerance = 0.12F;

const device_vector* make_frequencies(trial& run, int pairs) {
  std::vector<float> frequencies(pairs);
  for (int pair = 0; pair < pairs; ++pair)
    frequencies[pair] = std::pow(1000.0F, -static_cast<float>(pair) / static_cast<float>(pairs));
  return run.vector(frequencies);
}

const device_vector* make_axes(trial& run, int pairs, int first) {
  std::vector<float> axes(pairs);
  for (int pair = 0; pair < pairs; ++pair)
    axes[pair] = static_cast<float>(first + pair % (3 - first));
  return run.vector(axes);
}

/// Three sequences, whose blocks are shuffled through the second layer of a pool.
class attention_scenario {
public:
  attention_scenario(trial& run, kv_spec spec) : run_{run}, device_{run.device()}, shape_{spec.attention} {
    const int table_size = divide_up(longest, spec.block_size);
    std::vector<block_id> blocks(tables_.size() * table_size);
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const int other = run.below(static_cast<int>(i) + 1);
      blocks[i] = std::exchange(blocks[other], static_cast<block_id>(i));
    }
    for (auto next = blocks.begin(); auto& table : tables_) {
      table.assign(next, next + table_size);
      next += table_size;
    }
    spec.layers = 2;
    spec.max_bytes =
        blocks.size() * spec.layers * spec.block_size * shape_.kv_heads * shape_.stored_size() * size_of(spec.type);
    pool_ = run.pool(spec);
    const int turned = shape_.head_size - shape_.latent_size;
    rotary_ = {.frequencies = make_frequencies(run, turned / 2), .amplitude = 1.125F, .interleaved = is_latent()};
    rotary_.key_norm = {run.vector(run.values(is_latent() ? shape_.latent_size : shape_.head_size, 0.5, 1.5)), 1e-6F};
    if (is_latent()) {
      query_columns_ = shape_.heads * (turned + 8);
      queries_ = run.rows(longest, query_columns_);
      latent_ = run.rows(longest, shape_.head_size);
    } else {
      rotary_.query_norm = {run.vector(run.values(shape_.head_size, 0.5, 1)), 1e-6F};
      rotary_.axes = make_axes(run, turned / 2, 0);
    }
    qkv_columns_ = (shape_.heads + (is_latent() ? 0 : 2 * shape_.kv_heads)) * shape_.head_size;
    qkv_ = run.rows(longest, qkv_columns_);
    out_ = run.rows(longest, shape_.heads * shape_.value_size());
    run.note(device_.reserve({longest, 3, 3, longest, 1, shape_, 1}));
  }

  void play() {
    // Only the last row of the long prompt is attended from, which spares the reference most of its work.
    step({{0, longest - 24}}, row_set::sampled, 0);
    step({{0, 21}, {1, 18}, {2, 1}}, row_set::all, 0);
    step({{0, 1}, {1, 1}, {2, 1}}, row_set::all, 0);
    step({{1, 3}, {0, 2}}, row_set::all, 37);
  }

private:
  static constexpr int longest = 290;

  bool is_latent() const { return shape_.latent_size > 0; }

  /// Each sequence that is named gains that many tokens.
  void step(std::initializer_list<std::pair<int, int>> gains, row_set attended, int window) {
    made_up_step next;
    for (const auto& [sequence, tokens] : gains) {
      next.add_run(tokens, lengths_[sequence], tables_[sequence]);
      lengths_[sequence] += tokens;
      next.samples.push_back({.row = static_cast<int>(next.tokens.size()) - 1});
    }
    const auto rows = static_cast<int>(next.tokens.size());
    for (int row = 0; window > 0 && row < rows; ++row) {
      next.heights.push_back(run_.below(longest));
      next.widths.push_back(run_.below(longest));
    }
    device_.begin_step(next.inputs());
    run_.fill(*qkv_, rows, qkv_columns_);
    if (is_latent()) {
      run_.fill(*queries_, rows, query_columns_);
      run_.fill(*latent_, rows, shape_.head_size);
      device_.rotate_and_store_latent(*queries_, *latent_, rotary_, *qkv_, *pool_, 1);
    } else {
      device_.rotate_and_store(*qkv_, rotary_, *pool_, 1);
    }
    device_.attend(attended, *qkv_, *pool_, 1, window, *out_);
    run_.keep(*out_, attended == row_set::all ? rows : static_cast<int>(gains.size()),
              shape_.heads * shape_.value_size());
    run_.finish();
  }

  trial& run_;
  backend& device_;
  attention_shape shape_;
  std::array<std::vector<block_id>, 3> tables_;
  std::array<int, 3> lengths_{};
  kv_pool* pool_ = nullptr;
  rotary_embedding rotary_;
  int query_columns_ = 0;
  int qkv_columns_ = 0;
  activations* queries_ = nullptr;
  activations* latent_ = nullptr;
  activations* qkv_ = nullptr;
  activations* out_ = nullptr;
};

void run_patches(trial& run, int head_size) {
  constexpr int heads = 2;
  constexpr int rows = 92;
  constexpr int table_rows = 7;
  const int width = heads * head_size;
  auto& device = run.device();
  const auto* table = run.matrix({dtype::bf16, table_rows, width});
  const rotary_embedding rotary{.frequencies = make_frequencies(run, head_size / 2),
                                .axes = make_axes(run, head_size / 2, 1)};
  auto* x = run.rows(rows, width, precision::full);
  auto* qkv = run.rows(rows, 3 * width);
  auto* attended = run.rows(rows, width);
  auto* merged = run.rows(rows / 4, 4 * width);
  run.note(device.reserve_patches({rows, 4 * width, heads, head_size}));
  if (!run.is_ready())
    return;
  const std::array grids{72, rows - 72};
  std::vector<std::int32_t> heights;
  std::vector<std::int32_t> widths;
  std::vector<row_blend> blends(rows);
  for (auto& blend : blends) {
    heights.push_back(run.below(30));
    widths.push_back(run.below(30));
    std::ranges::generate(blend.rows, [&] { return run.below(table_rows); });
    std::ranges::copy(run.values(blend.weights.size()), blend.weights.begin());
  }
  const patch_inputs step{grids, heights, widths, blends, 4};
  device.begin_patches(step);
  device.embed_blends(*table, *x);
  device.merge_patches(*x, *merged);
  run.keep(*merged, rows / 4, 4 * width);
  run.fill(*qkv, rows, 3 * width, 2);
  device.rotate_patches(*qkv, rotary);
  device.attend_in_grids(*qkv, *attended);
  run.keep(*attended, rows, width);
  run.finish();
}

}  // namespace

kernel_check check_attention(const kv_spec& pool) {
  // The heads that share a KV head decide how a kernel divides its work, and more of either add nothing.
  auto spec = pool;
  auto& shape = spec.attention;
  const int sharing = std::min(shape.heads / shape.kv_heads, shape.latent_size > 0 ? 5 : 18);
  shape.kv_heads = std::min(shape.kv_heads, 2);
  shape.heads = sharing * shape.kv_heads;
  return {fmt::format("{}attention in {}, heads of {}", shape.latent_size > 0 ? "latent " : "", name_of(spec.type),
                      shape.head_size),
          relies_on::tensor_attention, attention_tolerance, [spec](trial& run) {
            if (attention_scenario scenario{run, spec}; run.is_ready())
              scenario.play();
          }};
}

kernel_check check_patches(int head_size) {
  return {fmt::format("patches, heads of {}", head_size), relies_on::tensor_attention, attention_tolerance,
          [head_size](trial& run) { run_patches(run, head_size); }};
}

}  // namespace dynamo
