#include <numeric>

#include "rig.hpp"

namespace dynamo::test {
namespace {

/// A step of patches that owns its arrays, on a back end that it reserves.
class patch_rig {
public:
  patch_rig(backend& device, std::vector<std::int32_t> grids, int heads = 1, int head_size = 2, int group = 1)
      : grids_{std::move(grids)} {
    for (const int count : grids_) {
      for (int patch = 0; patch < count; ++patch) {
        heights_.push_back(patch / 7);
        widths_.push_back(patch % 7);
      }
    }
    rows = static_cast<int>(heights_.size());
    blends.resize(rows);
    REQUIRE(device.reserve_patches({rows, 300, heads, head_size}).ok());
    inputs_ = {grids_, heights_, widths_, blends, group};
    device.begin_patches(inputs_);
    finish(device);
  }

  int rows = 0;
  std::vector<row_blend> blends;

private:
  std::vector<std::int32_t> grids_;
  std::vector<std::int32_t> heights_;
  std::vector<std::int32_t> widths_;
  patch_inputs inputs_;
};

/// Room whose padding is NaN, as far as the interface lets a test arrange that: a product fills whole panels.
std::unique_ptr<activations> put_over_nan(backend& device, const floats& values, int columns) {
  const int rows = static_cast<int>(values.size()) / columns;
  auto room = must(device.make_activations(rows, columns));
  dice random{0};
  const auto weights = random_matrix(device, random, {dtype::f32, columns, 1});
  const auto in = put(device, floats(rows, NAN), 1);
  device.linear(row_set::all, *in, *weights, nullptr, *room);
  device.write(values, *room);
  finish(device);
  return room;
}

/// Values that bf16 holds exactly, so that rounding them changes nothing.
floats coarse(floats values) {
  for (auto& value : values)
    value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & 0xFFFF0000U);
  return values;
}

floats product_scenario(backend& device, dice& random, dtype type) {
  const patch_rig step{device, {random.one_of({1, 5, 64, 1100})}};
  const matrix_spec spec{
      .type = type,
      .rows = random.one_of({1, 33, 70}),
      .columns = step.rows > 1000 ? 5 : random.one_of({1, 27, 64, 259}),
      .finish = random.one_of({nonlinearity::none, nonlinearity::gelu_tanh, nonlinearity::gelu_erf})};
  const auto weights = random_matrix(device, random, spec);
  const auto bias = must(device.make_vector(random.values(spec.rows, random.one_of({1.0F, 8.0F, 1e20F}))));
  const auto in = put_over_nan(device, coarse(random.values(step.rows * spec.columns, 2)), spec.columns);
  const auto out = must(device.make_activations(step.rows, spec.rows));
  device.linear(row_set::all, *in, *weights, bias.get(), *out);
  return get(device, *out, step.rows * spec.rows);
}

floats attend(backend& device, const std::vector<std::int32_t>& grids, int heads, int size, const floats& values) {
  const patch_rig step{device, grids, heads, size};
  const auto qkv = put_over_nan(device, values, 3 * heads * size);
  const auto out = must(device.make_activations(step.rows, heads * size));
  device.attend_in_grids(*qkv, *out);
  return get(device, *out, step.rows * heads * size);
}

floats attention_scenario(backend& device, dice& random) {
  const int size = random.one_of({1, 7, 18, 64, 72});
  const int heads = size < 64 ? 2 : 1;
  const std::vector grids{random.between(1, 9), size < 64 ? random.one_of({256, 257, 530}) : 270,
                          random.between(1, 70)};
  return attend(device, grids, heads, size,
                random.values(std::reduce(grids.begin(), grids.end()) * 3 * heads * size, 2));
}

std::unique_ptr<backend> bf16_backend(const std::string& unit, int threads) {
  return must(make_cpu_backend({.threads = threads, .may_spin = false, .bf16_unit = unit}));
}

/// Calls `check(make)` with a maker of back ends, from their threads, for each arithmetic that this CPU has.
template <class Check>
void for_each_arithmetic(const Check& check) {
  for (const auto& name : cpu_instruction_sets())
    check([&](int threads) { return must(make_cpu_backend({threads, {}, false, name})); });
  for (const auto& unit : cpu_bf16_units())
    check([&](int threads) { return bf16_backend(unit, threads); });
}

}  // namespace

TEST_CASE("products with a bias and either GELU match the reference") {
  check_against_reference(
      24, 1e-5F, [](backend& device, dice& random) { return product_scenario(device, random, random_dtype(random)); });
}

TEST_CASE("LayerNorm matches the reference, also far from a mean of 0") {
  check_against_reference(12, 1e-4F, [](backend& device, dice& random) {
    const patch_rig step{device, {random.between(1, 40)}};
    const int columns = random.one_of({1, 5, 32, 77});
    const auto scale = must(device.make_vector(random.values(columns, 2)));
    const auto shift = must(device.make_vector(random.values(columns)));
    auto values = random.values(step.rows * columns, 3);
    for (const float mean = random.one_of({0.0F, 100.0F}); auto& value : values)
      value += mean;
    const auto residual = put_over_nan(device, values, columns);
    const auto x = put_over_nan(device, random.values(step.rows * columns), columns);
    device.add_and_normalize(row_set::all, *residual, {scale.get(), 1e-6F, shift.get()}, *x);
    auto all = get(device, *x, step.rows * columns);
    append(all, get(device, *residual, step.rows * columns));
    device.normalize(row_set::all, *residual, {scale.get(), 0.5F, shift.get()}, *residual);
    append(all, get(device, *residual, step.rows * columns));
    return all;
  });
}

TEST_CASE("attention within grids matches the reference") {
  check_against_reference(8, 1e-5F, attention_scenario);
}

TEST_CASE("products and attention in bf16 match the reference") {
  CHECK(fails_with(make_cpu_backend({.bf16_unit = "abacus"}).status(), "no bf16 products by abacus"));
  if (cpu_bf16_units().empty())
    MESSAGE("this CPU has no bf16 products");
  for (const auto& unit : cpu_bf16_units()) {
    INFO(unit);
    const auto error = [&](int seed, const auto& scenario) {
      dice ours{seed};
      dice theirs{seed};
      return largest_error(scenario(*bf16_backend(unit, 1 + seed % 3), ours),
                           scenario(*make_reference_backend(), theirs));
    };
    for (int seed = 0; seed < 24; ++seed)
      CHECK(error(seed, [](backend& device, dice& random) { return product_scenario(device, random, dtype::bf16); }) <
            1e-5F);
    for (int seed = 0; seed < 8; ++seed)
      CHECK(error(seed, attention_scenario) < 2e-2F);
  }
}

TEST_CASE("a patch's product has the same bits whatever the threads, the patches beside it and the products before") {
  constexpr int rows = 40;
  constexpr int before = 1001;
  const matrix_spec spec{.type = dtype::bf16, .rows = 300, .columns = 75, .finish = nonlinearity::gelu_tanh};
  const auto values = dice{1}.values(rows * spec.columns, 2);
  const auto product = [](backend& device, const matrix_spec& shape, const floats& in) {
    const patch_rig step{device, {static_cast<int>(in.size()) / shape.columns}};
    dice random{2};
    const auto wide = random_matrix(device, random, {dtype::bf16, shape.rows, 259});
    const auto weights = random_matrix(device, random, shape);
    const auto unknown = put(device, floats(step.rows * 259, NAN), 259);
    const auto from = put(device, in, shape.columns);
    const auto out = must(device.make_activations(step.rows, shape.rows));
    device.linear(row_set::all, *unknown, *wide, nullptr, *out);
    device.linear(row_set::all, *from, *weights, nullptr, *out);
    return get(device, *out, step.rows * shape.rows);
  };
  floats crowded(before * spec.columns, NAN);
  append(crowded, values);
  for_each_arithmetic([&](const auto& make) {
    const auto alone = product(*make(1), spec, values);
    const auto together = product(*make(3), spec, crowded);
    CHECK(std::equal(alone.begin(), alone.end(), together.begin() + before * spec.rows));
  });
}

TEST_CASE("a grid's attention has the same bits whatever the threads and the grids beside it, even of NaN") {
  constexpr int heads = 2;
  constexpr int size = 20;
  constexpr int rows = 1100;
  const auto values = dice{1}.values(rows * 3 * heads * size, 6);
  floats crowded(5 * 3 * heads * size, NAN);
  append(crowded, values);
  append(crowded, floats(9 * 3 * heads * size, NAN));
  for_each_arithmetic([&](const auto& make) {
    const auto alone = attend(*make(1), {rows}, heads, size, values);
    const auto together = attend(*make(3), {5, rows, 9}, heads, size, crowded);
    CHECK(std::equal(alone.begin(), alone.end(), together.begin() + 5 * heads * size));
  });
}

TEST_CASE("blended positions, rotation by two axes and merging match the reference") {
  check_against_reference(8, 1e-5F, [](backend& device, dice& random) {
    const int heads = random.between(1, 3);
    const int size = random.one_of({4, 36, 72});
    const int columns = 3 * heads * size;
    const int group = random.one_of({1, 4, 9});
    patch_rig step{device, {group * random.between(1, 6), group}, heads, size, group};
    for (auto& [rows, weights] : step.blends) {
      for (std::size_t tap = 0; tap < rows.size(); ++tap) {
        rows[tap] = random.between(0, 39);
        weights[tap] = random.one_of({0.0F, 0.3F, 1.0F});
      }
    }
    const auto table = random_matrix(device, random, {random_dtype(random), 40, columns});
    floats turned_by(size / 2);
    std::ranges::generate(turned_by, [&] { return random.one_of({1.0F, 2.0F}); });
    const auto axes = must(device.make_vector(turned_by));
    const auto frequencies = must(device.make_vector(random.values(size / 2)));
    const auto qkv = must(device.make_activations(step.rows, columns));
    const auto merged = must(device.make_activations(step.rows / group, group * columns));
    device.embed_blends(*table, *qkv);
    device.rotate_patches(*qkv, {.frequencies = frequencies.get(), .axes = axes.get()});
    device.merge_patches(*qkv, *merged);
    return get(device, *merged, step.rows * columns);
  });
}

TEST_CASE("the first level of embeddings replaces the image rows, and the next is added to them") {
  const std::vector<token_id> tokens(3);
  const std::vector<std::int32_t> image_rows{0, 2};
  const floats embeddings{10, 20, 1, 2, 30, 40, 3, 4};
  const step_inputs step{.tokens = tokens, .image_rows = image_rows, .embeddings = embeddings};
  for (const auto& device : every_backend(2)) {
    const auto x = put(*device, {NAN, 5, 6, 7, 8, 9}, 2);
    device->begin_step(step);
    device->inject(0, *x);
    device->inject(1, *x);
    CHECK((get(*device, *x, 6) == floats{11, 22, 6, 7, 33, 44}));
  }
}

}  // namespace dynamo::test
