#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>
#include <new>
#include <numeric>

#include "kernels/kv_blocks.hpp"
#include "rig.hpp"

namespace {
std::atomic<int> allocations = 0;
}

// Counts every allocation of this program.
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
void* operator new(std::size_t bytes) {
  return operator new(bytes, std::nothrow);
}
void operator delete(void* memory) noexcept {
  std::free(memory);
}
void operator delete(void* memory, std::size_t) noexcept {
  std::free(memory);
}

namespace dynamo::test {
namespace {

/// A step that owns its arrays.
class step_builder {
public:
  void add_run(int first_position, int rows, const std::vector<block_id>& blocks = {}) {
    runs_.push_back({static_cast<int>(tokens.size()), rows, first_position, static_cast<int>(tables_.size())});
    tables_.insert(tables_.end(), blocks.begin(), blocks.end());
    for (int i = 0; i < rows; ++i) {
      tokens.push_back(0);
      positions_.push_back(first_position + i);
    }
  }

  void begin(backend& device) {
    inputs_ = {.tokens = tokens, .positions = positions_, .runs = runs_, .block_tables = tables_, .samples = samples};
    device.begin_step(inputs_);
  }

  std::vector<token_id> tokens;
  std::vector<sample_request> samples;

private:
  std::vector<std::int32_t> positions_;
  std::vector<token_run> runs_;
  std::vector<block_id> tables_;
  step_inputs inputs_;
};

step_limits limits_for(attention_shape shape = {1, 1, 2}) {
  return {.tokens = 2048, .sequences = 8, .samples = 8, .context_length = 1024, .vocab_size = 64, .attention = shape};
}

/// Sequences of random queries, keys and values, in shuffled blocks of a pool that is otherwise full of NaN.
class attention_rig {
public:
  attention_rig(backend& device, dice& random, const attention_shape& shape, dtype type, int block_size)
      : device_{device},
        qkv_columns_{(shape.heads + 2 * shape.kv_heads) * shape.head_size},
        out_columns_{shape.heads * shape.head_size},
        frequencies_{must(device.make_vector(random.values(shape.head_size / 2)))},
        query_scale_{must(device.make_vector(random.values(shape.head_size, 2)))},
        key_scale_{must(device.make_vector(random.values(shape.head_size, 2)))},
        rotary_{frequencies_.get(), 1.1F} {
    if (random.one_of({true, false}))
      rotary_ = {frequencies_.get(), 1, {query_scale_.get(), 1e-5F}, {key_scale_.get(), 1e-3F}};
    for (int sequence = 0; sequence < sequences; ++sequence)
      inputs.push_back(random.values(length * qkv_columns_, 2));

    const int blocks_each = (length + block_size - 1) / block_size;
    const std::size_t block_bytes = 2 * bytes_of_position(type, shape) * block_size * shape.kv_heads;
    REQUIRE(device.reserve(limits_for(shape)).ok());
    pool_ = must(device.make_kv_pool({type, 2, shape, block_size, block_bytes * blocks_each * sequences}));
    std::memset(pool_->memory().data(), 0xFF, pool_->memory().size());
    std::vector<block_id> ids(pool_->layout().blocks);
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::shuffle(ids, random.engine());
    for (auto first = ids.begin(); first != ids.end(); first += blocks_each)
      tables_.emplace_back(first, first + blocks_each);
    outputs.resize(sequences);
  }

  static constexpr int sequences = 2;
  static constexpr int length = 270;

  /// Advances each sequence by that many tokens, or to its end. The step's last row is also attended as a sampled one.
  void advance(const std::array<int, sequences>& tokens, int window) {
    step_builder step;
    floats qkv;
    std::array<int, sequences> rows{};
    for (int s = 0; s < sequences; ++s) {
      const int done = static_cast<int>(outputs[s].size()) / out_columns_;
      rows[s] = std::min(tokens[s], length - done);
      if (rows[s] > 0)
        step.add_run(done, rows[s], tables_[s]);
      qkv.insert(qkv.end(), inputs[s].begin() + done * qkv_columns_,
                 inputs[s].begin() + (done + rows[s]) * qkv_columns_);
    }
    const int total = static_cast<int>(step.tokens.size());
    if (total == 0)
      return;
    step.samples.push_back({.row = total - 1});
    const auto in = put(device_, qkv, qkv_columns_);
    const auto out = must(device_.make_activations(total, out_columns_));
    step.begin(device_);
    device_.rotate_and_store(*in, rotary_, *pool_, 1);
    device_.attend(row_set::all, *in, *pool_, 1, window, *out);
    const auto attended = get(device_, *out, total * out_columns_);
    auto next = attended.begin();
    for (int s = 0; s < sequences; next += rows[s++] * out_columns_)
      outputs[s].insert(outputs[s].end(), next, next + rows[s] * out_columns_);
    device_.attend(row_set::sampled, *in, *pool_, 1, window, *out);
    append(sampled_outputs, get(device_, *out, out_columns_));
  }

  /// Runs to the end in steps of random sizes, and returns all outputs.
  floats run(dice& random, int window) {
    while (std::ssize(outputs[0]) + std::ssize(outputs[1]) < sequences * length * out_columns_)
      advance({random.one_of({0, 1, 1, 1, 7, 110}), random.one_of({0, 1, 1, 2, 61})}, window);
    auto all = outputs[0];
    append(all, outputs[1]);
    return all;
  }

  std::vector<floats> inputs;
  std::vector<floats> outputs;
  floats sampled_outputs;

private:
  backend& device_;
  int qkv_columns_;
  int out_columns_;
  std::unique_ptr<device_vector> frequencies_;
  std::unique_ptr<device_vector> query_scale_;
  std::unique_ptr<device_vector> key_scale_;
  rotary_embedding rotary_;
  std::unique_ptr<kv_pool> pool_;
  std::vector<std::vector<block_id>> tables_;
};

attention_shape random_shape(dice& random) {
  const int kv_heads = random.between(1, 2);
  return {kv_heads * random.one_of({1, 3, 7}), kv_heads, random.one_of({2, 6, 16, 34, 48})};
}

int random_window(dice& random) {
  return random.one_of({0, 0, 0, 1, 37, 128, 150});
}

floats attention_scenario(backend& device, dice& random, dtype type) {
  const auto shape = random_shape(random);
  attention_rig rig{device, random, shape, type, 4 << random.between(0, 6)};
  auto all = rig.run(random, random_window(random));
  append(all, rig.sampled_outputs);
  return all;
}

}  // namespace

TEST_CASE("every f16 number survives the way to float and back, and others round to the nearest") {
  int wrong = 0;
  for (std::uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const float middle = (f16_to_float(bits) + f16_to_float(bits + 1)) / 2;
    wrong += float_to_f16(f16_to_float(bits)) != bits || float_to_f16(-f16_to_float(bits)) != (bits | 0x8000) ||
             float_to_f16(middle) != bits + bits % 2 || float_to_f16(std::nextafter(middle, INFINITY)) != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(f16_to_float(0x3C00) == 1);
  CHECK(f16_to_float(0x0001) == 0x1p-24F);
  CHECK(f16_to_float(0x7BFF) == largest_f16);
  CHECK(f16_to_float(0xFC00) == -INFINITY);
}

TEST_CASE("projections match their twin, with and without bias and gate") {
  check_against_reference(60, 2e-5F, [](backend& device, dice& random) {
    const int rows = random.one_of({1, 2, 3, 4, 5, 6, 7, 13, 103});
    const int outputs = random.one_of({1, 15, 16, 33, 64, 131});
    const bool gated = random.one_of({true, false});
    const matrix_spec spec{random_dtype(random), outputs * (gated ? 2 : 1), random.one_of({1, 2, 31, 64, 301}), gated};
    REQUIRE(device.reserve(limits_for()).ok());
    const auto weights = random_matrix(device, random, spec);
    const auto bias = must(device.make_vector(random.values(spec.rows)));
    const auto in = put(device, random.values(rows * spec.columns), spec.columns);
    const auto out = must(device.make_activations(rows, outputs));
    step_builder step;
    step.add_run(0, rows);
    step.begin(device);
    device.linear(row_set::all, *in, *weights, random.one_of({true, false}) ? bias.get() : nullptr, *out);
    return get(device, *out, rows * outputs);
  });
}

TEST_CASE("products in int8 are near their twin, and the same by any unit and in any batch") {
  for (int seed = 0; seed < 30; ++seed) {
    const auto run = [seed](backend& device, bool is_batched) {
      dice random{seed};
      const int rows = random.one_of({1, 2, 3, 4, 5, 6, 7, 103});
      const int outputs = random.one_of({1, 15, 33, 64, 131});
      const bool gated = random.one_of({true, false});
      const matrix_spec spec{.type = random_dtype(random),
                             .rows = outputs * (gated ? 2 : 1),
                             .columns = random.one_of({1, 3, 64, 65, 301}),
                             .gated = gated,
                             .may_quantize = true};
      const auto weights = random_matrix(device, random, spec);
      REQUIRE(device.reserve(limits_for()).ok());
      const auto bias = must(device.make_vector(random.values(spec.rows)));
      const auto values = random.values(rows * spec.columns);
      const int at_once = is_batched ? rows : 1;
      floats all;
      for (auto first = values.begin(); first != values.end(); first += at_once * spec.columns) {
        const auto in = put(device, {first, first + at_once * spec.columns}, spec.columns);
        const auto out = must(device.make_activations(at_once, outputs));
        const auto embedded = must(device.make_activations(at_once, spec.columns));
        step_builder step;
        step.add_run(0, at_once);
        std::ranges::fill(step.tokens, spec.rows - 1);
        step.begin(device);
        device.linear(row_set::all, *in, *weights, bias.get(), *out);
        device.embed(*weights, *embedded);
        append(all, get(device, *out, at_once * outputs));
        if (first + at_once * spec.columns == values.end())
          append(all, get(device, *embedded, spec.columns));
      }
      return all;
    };
    const auto expected = run(*make_reference_backend(), true);
    for (const auto& name : cpu_instruction_sets()) {
      INFO("seed " << seed << " on " << name);
      const auto actual = run(
          *must(make_cpu_backend({.threads = 2, .may_spin = false, .instruction_set = name, .quantizes = true})), true);
      CHECK(largest_error(actual, expected) < 0.04F);
      CHECK((actual ==
             run(*must(make_cpu_backend({.instruction_set = name, .quantizes = true, .uses_dot_products = false})),
                 false)));
    }
  }
}

TEST_CASE("the gate is right far from zero") {
  check_against_reference(1, 1e-6F, [](backend& device, dice&) {
    const floats gates{-1e30F, -200, -88, -20, -1e-20F, 0, 20, 70, 200, 1e15F};
    const int rows = static_cast<int>(gates.size());
    REQUIRE(device.reserve(limits_for()).ok());
    const floats gate_only{1, 0};
    const auto weights = make_matrix(device, {dtype::f32, 2, 1, true}, std::as_bytes(std::span{gate_only}), 0);
    const auto bias = must(device.make_vector(floats{0, 1}));
    const auto in = put(device, gates, 1);
    const auto out = must(device.make_activations(rows, 1));
    step_builder step;
    step.add_run(0, rows);
    step.begin(device);
    device.linear(row_set::all, *in, *weights, bias.get(), *out);
    return get(device, *out, rows);
  });
}

TEST_CASE("embedding, norms and the gathering of sampled rows match their twins") {
  check_against_reference(20, 2e-6F, [](backend& device, dice& random) {
    const int rows = random.one_of({1, 5, 50});
    const int columns = random.one_of({1, 7, 32, 75, 576});
    REQUIRE(device.reserve(limits_for()).ok());
    const auto table = random_matrix(device, random, {random_dtype(random), 67, columns});
    const auto scale = must(device.make_vector(random.values(columns, 2)));
    const auto residual = must(device.make_activations(rows, columns));
    const auto gathered = must(device.make_activations(3, columns));
    const auto x = put(device, random.values(std::max(rows, 3) * columns), columns);
    step_builder step;
    step.add_run(0, rows);
    std::ranges::generate(step.tokens, [&] { return random.between(0, 66); });
    step.samples = {{.row = rows / 2}, {.row = rows / 2}, {.row = rows - 1}};

    step.begin(device);
    device.embed(*table, *residual);
    device.add_and_normalize(row_set::all, *residual, {scale.get(), 1e-2F}, *x);
    auto all = get(device, *x, rows * columns);
    append(all, get(device, *residual, rows * columns));
    device.gather_sampled(*residual, *gathered);
    device.normalize(row_set::sampled, *gathered, {scale.get(), 1e-5F}, *x);
    append(all, get(device, *x, 3 * columns));
    return all;
  });
}

TEST_CASE("rotation and paged attention match their twins") {
  check_against_reference(10, 1e-5F,
                          [](backend& device, dice& random) { return attention_scenario(device, random, dtype::f32); });
  // Now and then the twins round a key or a value to neighbouring f16 numbers.
  check_against_reference(5, 2e-3F,
                          [](backend& device, dice& random) { return attention_scenario(device, random, dtype::f16); });
  check_against_reference(5, 0.06F, [](backend& device, dice& random) {
    return attention_scenario(device, random, device.description().starts_with("cpu") ? dtype::int8 : dtype::f32);
  });
}

TEST_CASE("attention has the same bits whatever the steps, threads, block size and placement") {
  for (const auto& instruction_set : cpu_instruction_sets()) {
    for (int seed = 0; seed < 6; ++seed) {
      const auto run = [&](int threads, int block_size) {
        const auto device = must(make_cpu_backend({.threads = threads, .instruction_set = instruction_set}));
        dice random{seed};
        dice schedule{seed + block_size};
        const auto shape = random_shape(random);
        const int window = random_window(random);
        return attention_rig{*device, random, shape, std::array{dtype::f32, dtype::f16, dtype::int8}[seed % 3],
                             block_size}
            .run(schedule, window);
      };
      INFO("seed " << seed << " on " << instruction_set);
      const auto expected = run(1, 16);
      CHECK((run(2, 4) == expected));
      CHECK((run(3, 256) == expected));
    }
  }
}

TEST_CASE("a token that overflows does not disturb those before it in its step") {
  check_against_reference(2, 2e-3F, [](backend& device, dice& random) {
    attention_rig rig{device, random, {1, 1, 4}, random.one_of({dtype::f16, dtype::f32}), 16};
    std::ranges::fill(std::span{rig.inputs[0]}.subspan(2 * 12, 12), NAN);
    std::ranges::fill(std::span{rig.inputs[0]}.subspan(3 * 12, 12), INFINITY);
    rig.advance({4, 0}, 0);
    rig.outputs[0].resize(2 * 4);
    return rig.outputs[0];
  });
}

TEST_CASE("a step waits for no one, allocates nothing, and ends in its fence's callback") {
  const auto device = must(make_cpu_backend({.threads = 2}));
  dice random{0};
  const attention_shape shape{2, 1, 16};
  REQUIRE(device->reserve(limits_for(shape)).ok());
  const auto pool = must(device->make_kv_pool({dtype::f16, 1, shape, 256, 1 << 20}));
  const auto weights = random_matrix(*device, random, {dtype::bf16, 64, 64});
  const auto scale = must(device->make_vector(random.values(64)));
  const auto x = must(device->make_activations(200, 64));
  const auto y = must(device->make_activations(200, 64));
  step_builder step;
  step.add_run(0, 200, {0});
  step.samples.push_back({.row = 199, .temperature = 1, .top_k = 9, .top_p = 0.5F, .top_logprobs = 3});
  std::array<sample_result, 1> results;

  std::promise<void> release;
  device->fence([held = release.get_future().share()](const absl::Status&) { held.wait(); });
  const int before = allocations;
  step.begin(*device);
  device->embed(*weights, *x);
  device->linear(row_set::all, *x, *weights, nullptr, *y);
  device->add_and_normalize(row_set::all, *x, {scale.get(), 1}, *y);
  device->rotate_and_store(*y, {scale.get()}, *pool, 0);
  device->attend(row_set::sampled, *y, *pool, 0, 0, *x);
  device->sample(*x, results);
  int alternatives_at_fence = 0;
  device->fence([&](const absl::Status&) { alternatives_at_fence = results[0].alternative_count; });
  const int alternatives_while_held = results[0].alternative_count;
  release.set_value();
  device->synchronize();
  const int after = allocations;

  CHECK(after == before);
  CHECK(alternatives_while_held == 0);
  CHECK(alternatives_at_fence == 3);
}

TEST_CASE("a KV pool has whole blocks with contiguous layers, and no page of it is touched") {
  const auto device = must(make_cpu_backend({}));
  kv_spec spec{dtype::f16, 3, {4, 2, 64}, 16, (std::uint64_t{48} << 20U) + 100};
  const auto pool = must(device->make_kv_pool(spec));
  const auto& layout = pool->layout();
  CHECK(layout.blocks == 2048);
  CHECK(pool->memory().size() == std::size_t{48} << 20U);
  for (std::size_t layer = 0; layer < 3; ++layer) {
    CHECK(layout.layers[layer].offset == layer * 8192);
    CHECK(layout.layers[layer].block_bytes == 8192);
    CHECK(layout.layers[layer].block_stride == 3 * 8192);
  }
  std::vector<unsigned char> resident(pool->memory().size() / ::getpagesize());
  REQUIRE(::mincore(pool->memory().data(), pool->memory().size(), resident.data()) == 0);
  CHECK(std::ranges::count(resident, 0) == std::ssize(resident));

  for (const int size : {-16, 0, 2, 24, 1024})
    CHECK(fails_with(device->make_kv_pool({dtype::f16, 3, {4, 2, 64}, size, 1 << 20}).status(), "power of two"));
  spec.max_bytes = 1024;
  CHECK(fails_with(device->make_kv_pool(spec).status(), "too small for one block of 16 tokens, which takes 24KiB"));
  CHECK(fails_with(device->make_kv_pool({dtype::f32, 99, {8, 8, 128}, 256, 1ULL << 57U}).status(), "more memory"));
}

}  // namespace dynamo::test
