#include "kernels/reference/backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/host/memory.hpp"
#include "kernels/host/stream.hpp"
#include "kernels/sampling_rules.hpp"

namespace dynamo {
namespace {

using floats = std::vector<float>;

struct plain_matrix final : device_matrix {
  matrix_spec spec;
  std::vector<floats> rows;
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

void normalize_in_place(std::span<float> x, rms_norm norm) {
  const double root_mean_square = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + norm.epsilon);
  for (std::size_t i = 0; i < x.size(); ++i)
    x[i] = static_cast<float>(x[i] / root_mean_square * plain(*norm.scale)[i]);
}

floats project(const floats& in, const plain_matrix& weights, const device_vector* bias) {
  floats y(weights.rows.size());
  for (std::size_t i = 0; i < y.size(); ++i)
    y[i] = static_cast<float>(dot(weights.rows[i], in) + (bias == nullptr ? 0 : plain(*bias)[i]));
  if (!weights.spec.gated)
    return y;
  floats out(y.size() / 2);
  for (std::size_t i = 0; i < out.size(); ++i)
    out[i] = static_cast<float>(y[i] / (1 + std::exp(-static_cast<double>(y[i]))) * y[out.size() + i]);
  return out;
}

void rotate(std::span<float> head, int position, const rotary_embedding& rotary) {
  const std::size_t pairs = head.size() / 2;
  for (std::size_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<float>(position) * plain(*rotary.frequencies)[i];  // Rounded as in training.
    const double x = head[i];
    const double y = head[pairs + i];
    head[i] = static_cast<float>(rotary.amplitude * (x * std::cos(angle) - y * std::sin(angle)));
    head[pairs + i] = static_cast<float>(rotary.amplitude * (y * std::cos(angle) + x * std::sin(angle)));
  }
}

/// One layer of one sequence's KV. A position's entry is its key heads and then its value heads.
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
  floats value(int position, int head) const { return load(position, shape().kv_heads + head); }

private:
  std::byte* address(int position) const {
    const std::size_t entry_bytes = 2 * size_of(spec_.type) * shape().kv_heads * shape().head_size;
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

floats attend_row(std::span<const float> queries, const sequence_kv& kv, int position, int window) {
  const auto [heads, kv_heads, size] = kv.shape();
  const int first = window == 0 ? 0 : std::max(0, position + 1 - window);
  floats out;
  for (int head = 0; head < heads; ++head) {
    const int kv_head = head / (heads / kv_heads);
    std::vector<double> scores;
    for (int seen = first; seen <= position; ++seen)
      scores.push_back(dot(queries.subspan(head * size, size), kv.key(seen, kv_head)) / std::sqrt(size));
    const double highest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(size);
    for (int seen = first; seen <= position; ++seen) {
      const double weight = std::exp(scores[seen - first] - highest);
      const auto value = kv.value(seen, kv_head);
      total += weight;
      for (int i = 0; i < size; ++i)
        sums[i] += weight * value[i];
    }
    for (const double sum : sums)
      out.push_back(static_cast<float>(sum / total));
  }
  return out;
}

std::vector<token_id> rank_tokens(const floats& logits) {
  std::vector<token_id> ranked(logits.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, std::greater{}, [&](token_id token) { return logits[token]; });
  return ranked;
}

token_id draw(const floats& logits, const sample_request& request) {
  auto kept = rank_tokens(logits);
  if (!(request.temperature > 0))
    return kept.front();
  const double highest = logits[kept.front()];
  const auto weight = [&](token_id token) { return std::exp((logits[token] - highest) / request.temperature); };
  const auto total_weight = [&] {
    return std::accumulate(kept.begin(), kept.end(), 0.0, [&](double sum, token_id id) { return sum + weight(id); });
  };

  std::erase_if(kept, [&](token_id token) { return !(weight(token) > 0); });
  if (request.top_k > 0 && request.top_k < std::ssize(kept))
    kept.resize(request.top_k);
  if (request.top_p < 1) {
    std::size_t count = 0;
    for (double lacking = request.top_p * total_weight(); count == 0 || (lacking > 0 && count < kept.size()); ++count)
      lacking -= weight(kept[count]);
    kept.resize(count);
  }
  std::erase_if(kept, [&](token_id token) { return weight(token) < std::min(request.min_p, 1.0F); });

  std::ranges::sort(kept);
  double point = sampling::uniform_draw(request.seed, request.position) * total_weight();
  for (const token_id token : kept) {
    point -= weight(token);
    if (point < 0)
      return token;
  }
  return kept.back();
}

sample_result sample_row(floats logits, const sample_request& request, const step_inputs& step) {
  std::ranges::transform(logits, logits.begin(), sampling::clean);
  auto allowed = logits;
  for (const auto& edit : step.edits.subspan(request.first_edit, request.edit_count))
    allowed[edit.token] = sampling::edited(allowed[edit.token], edit);
  for (std::size_t token = 0; request.first_mask_word >= 0 && token < allowed.size(); ++token)
    if ((step.masks[request.first_mask_word + token / 32] >> token % 32 & 1U) == 0)
      allowed[token] = sampling::banned;

  const auto ranked = rank_tokens(logits);
  sample_result result;
  result.chosen.token = std::ranges::max(allowed) == sampling::banned ? ranked.front() : draw(allowed, request);
  if (request.top_logprobs < 0)
    return result;

  const float highest = logits[ranked.front()];
  double total = 0;
  for (const double logit : logits)
    total += std::exp(logit - highest);
  const auto with_logprob = [&](token_id token) {
    return token_logprob{token, sampling::logprob(logits[token], highest, std::log(total))};
  };
  result.chosen = with_logprob(result.chosen.token);
  result.alternative_count = std::min({request.top_logprobs, max_top_logprobs, static_cast<int>(ranked.size())});
  std::transform(ranked.begin(), ranked.begin() + result.alternative_count, result.alternatives.begin(), with_logprob);
  return result;
}

class reference_backend final : public backend {
public:
  std::string description() const override { return "reference"; }

  absl::Status reserve(const step_limits& /*limits*/) override { return absl::OkStatus(); }

  std::string matrix_layout() const override { return "rows"; }

  std::size_t packed_bytes(const matrix_spec& spec) const override {
    return size_of(spec.type) * spec.rows * spec.columns;
  }

  void pack(const matrix_spec& spec, int first_row, std::span<const std::byte> rows,
            std::span<std::byte> packed) const override {
    std::ranges::copy(rows, packed.subspan(size_of(spec.type) * first_row * spec.columns).begin());
  }

  absl::StatusOr<std::unique_ptr<device_matrix>> make_matrix(const matrix_spec& spec,
                                                             std::span<const std::byte> packed) override {
    auto matrix = std::make_unique<plain_matrix>();
    matrix->spec = spec;
    matrix->rows.assign(spec.rows, floats(spec.columns));
    for (std::size_t index = 0; auto& row : matrix->rows)
      for (auto& weight : row)
        weight = load_element(spec.type, packed.data(), index++);
    return matrix;
  }

  absl::StatusOr<std::unique_ptr<device_vector>> make_vector(std::span<const float> values) override {
    auto vector = std::make_unique<plain_vector>();
    vector->values.assign(values.begin(), values.end());
    return vector;
  }

  absl::StatusOr<std::unique_ptr<activations>> make_activations(int max_rows, int columns) override {
    auto buffer = std::make_unique<plain_activations>();
    buffer->rows.assign(max_rows, floats(columns));
    return buffer;
  }

  absl::StatusOr<std::unique_ptr<kv_pool>> make_kv_pool(const kv_spec& spec) override {
    return host::paged_kv::make(spec, "slot(keys[head][element],values[head][element])");
  }

  void begin_step(const step_inputs& step) override {
    stream_.enqueue([this, &step] { step_ = step; });
  }

  void embed(const device_matrix& table, activations& out) override {
    for_rows(row_set::all, [this, &table, &out](int row) { plain(out)[row] = plain(table).rows[step_.tokens[row]]; });
  }

  void normalize(row_set rows, const activations& in, rms_norm norm, activations& out) override {
    for_rows(rows, [&in, norm, &out](int row) {
      plain(out)[row] = plain(in)[row];
      normalize_in_place(plain(out)[row], norm);
    });
  }

  void add_and_normalize(row_set rows, activations& residual, rms_norm norm, activations& x) override {
    for_rows(rows, [&residual, &x](int row) {
      auto& sum = plain(residual)[row];
      std::ranges::transform(sum, plain(x)[row], sum.begin(), std::plus{});
    });
    normalize(rows, residual, norm, x);
  }

  void linear(row_set rows, const activations& in, const device_matrix& weights, const device_vector* bias,
              activations& out) override {
    for_rows(rows,
             [&in, &weights, bias, &out](int row) { plain(out)[row] = project(plain(in)[row], plain(weights), bias); });
  }

  void rotate_and_store(activations& qkv, const rotary_embedding& rotary, kv_pool& pool, int layer) override {
    for_rows(row_set::all, [this, &qkv, rotary, &pool, layer](int row) {
      const auto [kv, position] = locate(row, pool, layer);
      const auto [heads, kv_heads, size] = kv.shape();
      const std::span<float> elements{plain(qkv)[row]};
      for (int head = 0; head < heads + kv_heads; ++head) {
        if (const auto norm = head < heads ? rotary.query_norm : rotary.key_norm; norm.scale != nullptr)
          normalize_in_place(elements.subspan(head * size, size), norm);
        rotate(elements.subspan(head * size, size), step_.positions[row], rotary);
      }
      kv.store(position, elements.subspan(heads * size));
    });
  }

  void attend(row_set rows, const activations& qkv, const kv_pool& pool, int layer, int window,
              activations& out) override {
    for_rows(rows, [this, rows, &qkv, &pool, layer, window, &out](int index) {
      const int row = rows == row_set::all ? index : step_.samples[index].row;
      const auto [kv, position] = locate(row, pool, layer);
      plain(out)[index] = attend_row(plain(qkv)[row], kv, position, window);
    });
  }

  void gather_sampled(const activations& in, activations& out) override {
    for_rows(row_set::sampled, [this, &in, &out](int row) { plain(out)[row] = plain(in)[step_.samples[row].row]; });
  }

  void sample(const activations& logits, std::span<sample_result> results) override {
    for_rows(row_set::sampled, [this, &logits, results](int row) {
      results[row] = sample_row(plain(logits)[row], step_.samples[row], step_);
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

  void fence(fence_callback passed) override { stream_.fence(std::move(passed)); }
  void synchronize() override { stream_.synchronize(); }

private:
  template <class Body>
  void for_rows(row_set rows, const Body& body) {
    stream_.enqueue([this, rows, body] {
      for (int row = 0; row < count_rows(step_, rows); ++row)
        body(row);
    });
  }

  /// A row's sequence, and its position there.
  std::pair<sequence_kv, int> locate(int row, const kv_pool& pool, int layer) const {
    const auto run = std::ranges::find_if(step_.runs, [&](token_run each) { return row < each.first_row + each.rows; });
    return {{pool, layer, step_.block_tables.subspan(run->first_block)}, run->first_position + row - run->first_row};
  }

  step_inputs step_;
  host::stream stream_;
};

}  // namespace

std::unique_ptr<backend> make_reference_backend() {
  return std::make_unique<reference_backend>();
}

}  // namespace dynamo
