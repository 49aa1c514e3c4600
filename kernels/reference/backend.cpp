#include "kernels/reference/backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/host/host_backend.hpp"
#include "kernels/host/memory.hpp"
#include "kernels/host/routing.hpp"
#include "kernels/reference/sampler.hpp"

namespace dynamo {
namespace {

using floats = std::vector<float>;

struct plain_matrix final : device_matrix {
  matrix_spec spec;
  std::vector<floats> rows;  // Of the whole stack.
};

struct plain_vector final : device_vector {
  floats values;
};

struct plain_activations final : activations {
  std::vector<floats> rows;
};

const plain_matrix& plain(const device_matrix& matrix) {
  return static_cast<const plain_matrix&>(matrix);
}

const floats& plain(const device_vector& vector) {
  return static_cast<const plain_vector&>(vector).values;
}

const std::vector<floats>& plain(const activations& buffer) {
  return static_cast<const plain_activations&>(buffer).rows;
}

std::vector<floats>& plain(activations& buffer) {
  return static_cast<plain_activations&>(buffer).rows;
}

double dot(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i)
    sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

void normalize_in_place(std::span<float> x, normalization norm) {
  const auto count = static_cast<double>(x.size());
  const double mean = norm.shift == nullptr ? 0 : std::accumulate(x.begin(), x.end(), 0.0) / count;
  double squares = 0;
  for (const float element : x)
    squares += (element - mean) * (element - mean);
  const double spread = std::sqrt(squares / count + norm.epsilon);
  for (std::size_t i = 0; i < x.size(); ++i)
    x[i] = static_cast<float>((x[i] - mean) / spread * plain(*norm.scale)[i] +
                              (norm.shift == nullptr ? 0 : plain(*norm.shift)[i]));
}

float finish(nonlinearity kind, double y) {
  if (kind == nonlinearity::gelu_tanh)
    y *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (y + 0.044715 * y * y * y))) / 2;
  else if (kind == nonlinearity::gelu_erf)
    y *= (1 + std::erf(y / std::numbers::sqrt2)) / 2;
  return static_cast<float>(y);
}

floats project(std::span<const float> in, const plain_matrix& weights, const device_vector* bias, int index = 0) {
  floats y(weights.spec.rows);
  for (std::size_t i = 0; i < y.size(); ++i)
    y[i] = finish(weights.spec.finish,
                  dot(weights.rows[index * y.size() + i], in) + (bias == nullptr ? 0 : plain(*bias)[i]));
  if (!weights.spec.gated)
    return y;
  floats out(y.size() / 2);
  for (std::size_t i = 0; i < out.size(); ++i)
    out[i] = static_cast<float>(y[i] / (1 + std::exp(-static_cast<double>(y[i]))) * y[out.size() + i]);
  return out;
}

void rotate(std::span<float> head, const step_inputs& step, int row, const rotary_embedding& rotary) {
  const std::size_t pairs = head.size() / 2;
  for (std::size_t i = 0; i < pairs; ++i) {
    const int position = position_on(rotary.axes == nullptr ? 0 : static_cast<int>(plain(*rotary.axes)[i]), step, row);
    const double angle = static_cast<float>(position) * plain(*rotary.frequencies)[i];  // Rounded as in training.
    const double x = head[i];
    const double y = head[pairs + i];
    head[i] = static_cast<float>(rotary.amplitude * (x * std::cos(angle) - y * std::sin(angle)));
    head[pairs + i] = static_cast<float>(rotary.amplitude * (y * std::cos(angle) + x * std::sin(angle)));
  }
}

/// One layer of one sequence's KV. A position's entry is its key heads and then any value heads.
class sequence_kv {
public:
  sequence_kv(const kv_pool& pool, int layer, std::span<const block_id> blocks)
      : pool_{static_cast<const host::paged_kv&>(pool)}, spec_{pool_.spec()}, layer_{layer}, blocks_{blocks} {}

  const attention_shape& shape() const { return spec_.attention; }

  void store(int position, std::span<const float> entry) const {
    const float largest = spec_.type == dtype::f16 ? largest_f16 : std::numeric_limits<float>::max();
    std::byte* to = address(position);
    for (const float element : entry) {
      const float finite = std::isnan(element) ? 0 : std::clamp(element, -largest, largest);
      if (spec_.type == dtype::f16) {
        const auto half = float_to_f16(finite);
        std::memcpy(to, &half, sizeof half);
      } else {
        std::memcpy(to, &finite, sizeof finite);
      }
      to += size_of(spec_.type);
    }
  }

  floats key(int position, int head) const { return load(position, head); }
  floats value(int position, int head) const {
    return load(position, shape().latent_size > 0 ? head : shape().kv_heads + head);
  }

private:
  std::byte* address(int position) const {
    const std::size_t entry_bytes = size_of(spec_.type) * shape().kv_heads * shape().stored_size();
    return pool_.block(layer_, blocks_[position / spec_.block_size]) + position % spec_.block_size * entry_bytes;
  }

  floats load(int position, int head) const {
    floats elements(shape().head_size);
    for (std::size_t i = 0; i < elements.size(); ++i)
      elements[i] = load_element(spec_.type, address(position), head * elements.size() + i);
    return elements;
  }

  const host::paged_kv& pool_;
  const kv_spec& spec_;
  int layer_;
  std::span<const block_id> blocks_;
};

/// The keys and values of a step of patches, by row.
class patch_kv {
public:
  patch_kv(const activations& qkv, const attention_shape& shape) : rows_{plain(qkv)}, shape_{shape} {}

  const attention_shape& shape() const { return shape_; }
  std::span<const float> key(int row, int head) const { return load(row, shape_.heads + head); }
  std::span<const float> value(int row, int head) const { return load(row, 2 * shape_.heads + head); }

private:
  std::span<const float> load(int row, int head) const {
    return std::span{rows_[row]}.subspan(head * shape_.head_size, shape_.head_size);
  }

  const std::vector<floats>& rows_;
  attention_shape shape_;
};

template <class Kv>
floats attend_row(std::span<const float> queries, const Kv& kv, int first, int last) {
  const attention_shape& shape = kv.shape();
  const int size = shape.head_size;
  floats out;
  for (int head = 0; head < shape.heads; ++head) {
    const int kv_head = head / (shape.heads / shape.kv_heads);
    std::vector<double> scores;
    for (int seen = first; seen <= last; ++seen)
      scores.push_back(dot(queries.subspan(head * size, size), kv.key(seen, kv_head)) * shape.score_scale());
    const double highest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(shape.value_size());
    for (int seen = first; seen <= last; ++seen) {
      const double weight = std::exp(scores[seen - first] - highest);
      const auto value = kv.value(seen, kv_head);
      total += weight;
      for (std::size_t i = 0; i < sums.size(); ++i)
        sums[i] += weight * value[i];
    }
    for (const double sum : sums)
      out.push_back(static_cast<float>(sum / total));
  }
  return out;
}

class reference_backend final : public host::host_backend {
public:
  ~reference_backend() override { stream_.synchronize(); }

  std::string description() const override { return "reference"; }

  absl::Status reserve(const step_limits& limits) override {
    reserve_for(limits);
    choices_.assign(std::max(limits.tokens, limits.samples), std::vector<chosen_expert>(limits.active_experts));
    return absl::OkStatus();
  }

  absl::Status reserve_patches(const patch_limits& limits) override {
    patch_shape_ = {limits.heads, limits.heads, limits.head_size};
    return absl::OkStatus();
  }

  std::string matrix_layout() const override { return "rows"; }

  bool keeps_f8() const override { return true; }

  std::size_t packed_bytes(const matrix_spec& spec) const override {
    return size_of(spec.type) * spec.rows * spec.columns + spec.scale_bytes();
  }

  void pack(const matrix_spec& spec, int first_row, std::span<const std::byte> rows,
            std::span<std::byte> packed) const override {
    std::ranges::copy(rows, packed.subspan(size_of(spec.type) * first_row * spec.columns).begin());
  }

  absl::StatusOr<std::unique_ptr<device_matrix>> make_matrix(const matrix_spec& spec,
                                                             std::span<const std::byte> packed) override {
    auto matrix = std::make_unique<plain_matrix>();
    matrix->spec = spec;
    for (; !packed.empty(); packed = packed.subspan(packed_bytes(spec))) {
      const std::byte* scales = packed.data() + packed_bytes(spec) - spec.scale_bytes();
      for (std::size_t row = 0; row < std::size_t(spec.rows); ++row) {
        auto& weights = matrix->rows.emplace_back(spec.columns);
        for (std::size_t i = 0; i < weights.size(); ++i) {
          const auto square = row / scale_block * divide_up(spec.columns, scale_block) + i / scale_block;
          weights[i] = load_element(spec.type, packed.data(), row * spec.columns + i) *
                       (spec.type == dtype::f8 ? load_element(dtype::f32, scales, square) : 1);
        }
      }
    }
    return matrix;
  }

  absl::StatusOr<std::unique_ptr<device_vector>> make_vector(std::span<const float> values) override {
    auto vector = std::make_unique<plain_vector>();
    vector->values.assign(values.begin(), values.end());
    return vector;
  }

  absl::StatusOr<std::unique_ptr<activations>> make_activations(int max_rows, int columns,
                                                                precision /*kind*/) override {
    auto buffer = std::make_unique<plain_activations>();
    buffer->rows.assign(max_rows, floats(columns));
    return buffer;
  }

  absl::StatusOr<std::unique_ptr<kv_pool>> make_kv_pool(const kv_spec& spec) override {
    return host::paged_kv::make(spec, "slot(keys[head][element],values[head][element])");
  }

  void begin_step(const step_inputs& step) override {
    stream_.enqueue([this, &step] {
      step_ = step;
      counts_ = row_counts{step};
    });
  }

  void embed(const device_matrix& table, activations& out) override {
    for_rows(row_set::all, [this, &table, &out](int row) { plain(out)[row] = plain(table).rows[token_of(row)]; });
  }

  void inject(int level, activations& x) override {
    stream_.enqueue([this, level, &x] {
      for (std::size_t index = 0; index < step_.image_rows.size(); ++index) {
        auto& row = plain(x)[step_.image_rows[index]];
        const std::size_t first = index * (step_.embeddings.size() / step_.image_rows.size()) + level * row.size();
        for (std::size_t i = 0; i < row.size(); ++i)
          row[i] = (level == 0 ? 0 : row[i]) + step_.embeddings[first + i];
      }
    });
  }

  void normalize(row_set rows, const activations& in, normalization norm, activations& out) override {
    for_rows(rows, [&in, norm, &out](int row) {
      plain(out)[row] = plain(in)[row];
      normalize_in_place(plain(out)[row], norm);
    });
  }

  void add_and_normalize(row_set rows, activations& residual, normalization norm, activations& x) override {
    add(rows, x, residual);
    normalize(rows, residual, norm, x);
  }

  void linear(row_set rows, const activations& in, const device_matrix& weights, const device_vector* bias,
              activations& out) override {
    for_rows(rows,
             [&in, &weights, bias, &out](int row) { plain(out)[row] = project(plain(in)[row], plain(weights), bias); });
  }

  void linear_by_head(row_set rows, const activations& in, const device_matrix& stack, activations& out) override {
    for_rows(rows, [&in, &weights = plain(stack), &out](int row) {
      const std::span from{plain(in)[row]};
      auto& to = plain(out)[row];
      for (int head = 0, heads = weights.spec.stack; head < heads; ++head)
        std::ranges::copy(project(from.subspan(head * from.size() / heads), weights, nullptr, head),
                          &to[head * to.size() / heads]);
    });
  }

  void add(row_set rows, const activations& addend, activations& x) override {
    for_rows(rows, [&addend, &x](int row) {
      auto& sum = plain(x)[row];
      std::ranges::transform(sum, plain(addend)[row], sum.begin(), std::plus{});
    });
  }

  void route(row_set rows, const activations& logits, const expert_choice& rule, const device_vector* bias) override {
    for_rows(rows, [this, &logits, rule, bias](int row) {
      host::choose_experts(rule, plain(logits)[row].data(), bias == nullptr ? nullptr : plain(*bias).data(),
                           choices_[row]);
    });
  }

  void mix_experts(row_set rows, const activations& in, const expert_weights& experts, activations& out) override {
    for_rows(rows, [this, &in, experts, &out](int row) {
      floats sum(plain(out)[row].size());
      for (const auto [expert, weight] : choices_[row]) {
        const int index = expert - experts.first;
        if (index < 0 || index >= plain(*experts.down).spec.stack)
          continue;
        const auto inner = project(plain(in)[row], plain(*experts.gate_up), nullptr, index);
        const auto outputs = project(inner, plain(*experts.down), nullptr, index);
        for (std::size_t i = 0; i < sum.size(); ++i)
          sum[i] += weight * outputs[i];
      }
      plain(out)[row] = sum;
    });
  }

  void rotate_and_store_latent(const activations& queries, activations& latent, const rotary_embedding& rotary,
                               activations& absorbed, kv_pool& pool, int layer) override {
    for_rows(row_set::all, [this, &queries, &latent, rotary, &absorbed, &pool, layer](int row) {
      const auto [kv, position] = locate(row, pool, layer);
      const auto& shape = kv.shape();
      const int turned = shape.head_size - shape.latent_size;
      const auto rotate_into = [&](std::span<const float> from, std::span<float> to) {
        floats pairs(turned);
        for (int i = 0; i < turned; ++i)
          pairs[rotary.interleaved ? i / 2 + i % 2 * (turned / 2) : i] = from.last(turned)[i];
        rotate(pairs, step_, row, rotary);
        std::ranges::copy(pairs, to.last(turned).begin());
      };
      const std::span entry{plain(latent)[row]};
      normalize_in_place(entry.first(shape.latent_size), rotary.key_norm);
      rotate_into(entry, entry);
      kv.store(position, entry);
      const std::span from{plain(queries)[row]};
      for (int end = 1; end <= shape.heads; ++end)
        rotate_into(from.first(end * from.size() / shape.heads),
                    std::span{plain(absorbed)[row]}.first(end * shape.head_size));
    });
  }

  void rotate_and_store(activations& qkv, const rotary_embedding& rotary, kv_pool& pool, int layer) override {
    for_rows(row_set::all, [this, &qkv, rotary, &pool, layer](int row) {
      const auto [kv, position] = locate(row, pool, layer);
      const int heads = kv.shape().heads;
      const int size = kv.shape().head_size;
      const std::span<float> elements{plain(qkv)[row]};
      for (int head = 0; head < heads + kv.shape().kv_heads; ++head) {
        if (const auto norm = head < heads ? rotary.query_norm : rotary.key_norm; norm.scale != nullptr)
          normalize_in_place(elements.subspan(head * size, size), norm);
        rotate(elements.subspan(head * size, size), step_, row, rotary);
      }
      kv.store(position, elements.subspan(heads * size));
    });
  }

  void attend(row_set rows, const activations& qkv, const kv_pool& pool, int layer, int window,
              activations& out) override {
    for_rows(rows, [this, rows, &qkv, &pool, layer, window, &out](int index) {
      const int row = rows == row_set::all ? index : step_.samples[index].row;
      const auto [kv, position] = locate(row, pool, layer);
      const int first = window == 0 ? 0 : std::max(0, position + 1 - window);
      plain(out)[index] = attend_row(plain(qkv)[row], kv, first, position);
    });
  }

  void gather_sampled(const activations& in, activations& out) override {
    for_rows(row_set::sampled, [this, &in, &out](int row) { plain(out)[row] = plain(in)[step_.samples[row].row]; });
  }

  void sample(const activations& logits, std::span<sample_result> results) override {
    for_rows(row_set::sampled, [this, &logits, results](int row) {
      results[row] = reference::sample_row(plain(logits)[row], step_.samples[row], step_);
      drawn_[row] = results[row].chosen.token;
    });
  }

  void begin_patches(const patch_inputs& step) override {
    stream_.enqueue([this, &step] {
      step_ = {.heights = step.heights, .widths = step.widths};
      patches_ = step;
      counts_ = row_counts{step};
    });
  }

  void embed_blends(const device_matrix& table, activations& out) override {
    for_rows(row_set::all, [this, &table, &out](int row) {
      const auto& [rows, weights] = patches_.blends[row];
      for (std::size_t i = 0; i < plain(out)[row].size(); ++i) {
        double sum = 0;
        for (std::size_t tap = 0; tap < rows.size(); ++tap)
          sum += static_cast<double>(weights[tap]) * plain(table).rows[rows[tap]][i];
        plain(out)[row][i] = static_cast<float>(sum);
      }
    });
  }

  void rotate_patches(activations& qkv, const rotary_embedding& rotary) override {
    for_rows(row_set::all, [this, &qkv, rotary](int row) {
      const int size = patch_shape_.head_size;
      for (int head = 0; head < 2 * patch_shape_.heads; ++head)
        rotate(std::span{plain(qkv)[row]}.subspan(head * size, size), step_, row, rotary);
    });
  }

  void attend_in_grids(const activations& qkv, activations& out) override {
    stream_.enqueue([this, &qkv, &out] {
      for (int first = 0; const int rows : patches_.grids) {
        for (int row = first; row < first + rows; ++row)
          plain(out)[row] = attend_row(plain(qkv)[row], patch_kv{qkv, patch_shape_}, first, first + rows - 1);
        first += rows;
      }
    });
  }

  void merge_patches(const activations& in, activations& out) override {
    for_rows(row_set::merged, [this, &in, &out](int row) {
      auto to = plain(out)[row].begin();
      for (int patch = 0; patch < patches_.patches_per_token; ++patch)
        to = std::ranges::copy(plain(in)[row * patches_.patches_per_token + patch], to).out;
    });
  }

  void write(std::span<const float> from, activations& to) override {
    stream_.enqueue([from, &rows = plain(to)] {
      for (std::size_t i = 0; i < from.size(); ++i)
        rows[i / rows.front().size()][i % rows.front().size()] = from[i];
    });
  }

  void read(const activations& from, std::span<float> to) override {
    stream_.enqueue([&rows = plain(from), to] {
      for (std::size_t i = 0; i < to.size(); ++i)
        to[i] = rows[i / rows.front().size()][i % rows.front().size()];
    });
  }

private:
  std::span<float> row_of(const activations& rows, int row) const override {
    return plain(const_cast<activations&>(rows))[row];
  }

  template <class Body>
  void for_rows(row_set rows, const Body& body) {
    stream_.enqueue([this, rows, body] {
      for (int row = 0; row < counts_[rows]; ++row)
        body(row);
    });
  }

  /// A row's sequence, and its position there.
  std::pair<sequence_kv, int> locate(int row, const kv_pool& pool, int layer) const {
    const auto run = std::ranges::find_if(step_.runs, [&](token_run each) { return row < each.first_row + each.rows; });
    return {{pool, layer, step_.block_tables.subspan(run->first_block)}, run->first_position + row - run->first_row};
  }

  attention_shape patch_shape_;
  patch_inputs patches_;
  std::vector<std::vector<chosen_expert>> choices_;  // For each row.
};

}  // namespace

std::unique_ptr<backend> make_reference_backend() {
  return std::make_unique<reference_backend>();
}

}  // namespace dynamo
