#include "kernels/check/checks.hpp"
#include "kernels/check/made_up_step.hpp"

namespace dynamo {
namespace {

constexpr float bf16_tolerance = 0.04F;

/// A product with f8 weights may round its inputs to f8 too.
constexpr float f8_tolerance = 0.3F;

void run_rows(trial& run) {
  constexpr int rows = 5;
  constexpr int columns = 1100;
  constexpr int vocab = 9;
  auto& device = run.device();
  const auto* table = run.matrix({dtype::bf16, vocab, columns});
  const auto* scale = run.vector(run.values(columns, 0.5, 1));
  const auto* shift = run.vector(run.values(columns));
  auto* residual = run.rows(rows, columns, precision::full);
  auto* sampled = run.rows(rows, columns, precision::full);
  auto* x = run.rows(rows, columns);
  auto* y = run.rows(rows, columns);
  run.note(device.reserve(limits_for_rows(rows, columns)));
  if (!run.is_ready())
    return;
  auto step = made_up_step::of_rows(rows);
  step.tokens = {3, 0, 8, 3, 5};
  step.samples = {{.row = 1}, {.row = 4}};
  step.image_rows = {1, 2};
  step.embeddings = run.values(std::size_t{2} * 2 * columns);
  device.begin_step(step.inputs());
  device.embed(*table, *residual);
  run.keep(*residual, rows, columns);
  device.inject(0, *residual);
  device.normalize(row_set::all, *residual, {scale, 1e-5F}, *x);
  device.inject(1, *x);
  run.keep(*x, rows, columns);
  run.fill(*y, rows, columns);
  device.add(row_set::all, *y, *x);
  device.add_and_normalize(row_set::all, *residual, {scale, 1e-2F}, *x);
  run.keep(*x, rows, columns);
  device.gather_sampled(*residual, *sampled);
  run.keep(*sampled, 2, columns);
  device.normalize(row_set::sampled, *y, {scale, 1e-5F, shift}, *y);
  run.keep(*y, rows, columns);
  run.finish();
}

void run_products(trial& run, dtype type) {
  constexpr int most_rows = 132;
  auto& device = run.device();
  struct product {
    matrix_spec spec;
    bool has_bias = false;
    precision kind = precision::working;
    const device_matrix* weights = nullptr;
    const device_vector* bias = nullptr;
    activations* in = nullptr;
    activations* out = nullptr;

    int outputs() const { return spec.gated ? spec.rows / 2 : spec.rows; }
  };
  std::vector<product> products{{{type, 144, 256}},
                                {{type, 256, 128, /*gated=*/true}, /*has_bias=*/true},
                                {{type, 37, 131}, /*has_bias=*/false, precision::full}};
  if (type == dtype::bf16) {
    products.push_back({{type, 26, 24, /*gated=*/true}});
    products.push_back({{type, 24, 40, /*gated=*/false, nonlinearity::gelu_tanh}, /*has_bias=*/true});
    products.push_back({{type, 21, 16, /*gated=*/false, nonlinearity::gelu_erf}, /*has_bias=*/true});
  }
  for (auto& each : products) {
    each.weights = run.matrix(each.spec);
    each.bias = each.has_bias ? run.vector(run.values(each.spec.rows)) : nullptr;
    each.in = run.rows(most_rows, each.spec.columns);
    each.out = run.rows(most_rows, each.outputs(), each.kind);
  }
  run.note(device.reserve(limits_for_rows(most_rows, 1)));
  if (!run.is_ready())
    return;
  for (const int rows : {most_rows - 1, 3}) {
    auto step = made_up_step::of_rows(rows);
    device.begin_step(step.inputs());
    for (const auto& each : products) {
      run.fill(*each.in, rows, each.spec.columns);
      device.linear(row_set::all, *each.in, *each.weights, each.bias, *each.out);
      run.keep(*each.out, rows, each.outputs());
    }
    run.finish();
  }
}

void run_products_by_head(trial& run, dtype type) {
  constexpr int rows = 19;
  constexpr int heads = 3;
  auto& device = run.device();
  // One head's size keeps the others aligned, and one does not.
  const auto* wide = run.matrix({.type = type, .rows = 24, .columns = 136, .stack = heads});
  const auto* narrow = run.matrix({.type = type, .rows = 10, .columns = 9, .stack = heads});
  auto* in = run.rows(rows, heads * 144);
  auto* middle = run.rows(rows, heads * 24);
  auto* odd = run.rows(rows, heads * 13);
  auto* out = run.rows(rows, heads * 10);
  run.note(device.reserve(limits_for_rows(rows, 1)));
  if (!run.is_ready())
    return;
  auto step = made_up_step::of_rows(rows);
  device.begin_step(step.inputs());
  run.fill(*in, rows, heads * 144);
  run.fill(*odd, rows, heads * 13);
  device.linear_by_head(row_set::all, *in, *wide, *middle);
  device.linear_by_head(row_set::all, *odd, *narrow, *out);
  run.keep(*middle, rows, heads * 24);
  run.keep(*out, rows, heads * 10);
  run.finish();
}

void run_experts(trial& run, const expert_choice& rule, dtype type) {
  constexpr int most_rows = 70;
  const int hidden = type == dtype::f8 ? 136 : 40;
  const int inner = type == dtype::f8 ? 128 : 21;
  const int first = rule.experts / 4;
  const int held = std::min(rule.experts - first, 5);
  auto& device = run.device();
  const expert_weights experts{
      run.matrix({.type = type, .rows = 2 * inner, .columns = hidden, .gated = true, .stack = held}),
      run.matrix({.type = type, .rows = hidden, .columns = inner, .stack = held}), first};
  const auto* bias = rule.sigmoid ? run.vector(run.values(rule.experts, 0.05F)) : nullptr;
  auto* logits = run.rows(most_rows, rule.experts, precision::full);
  auto* x = run.rows(most_rows, hidden);
  auto limits = limits_for_rows(most_rows, hidden);
  limits.active_experts = rule.active;
  limits.expert_size = inner;
  run.note(device.reserve(limits));
  if (!run.is_ready())
    return;
  for (const int rows : {most_rows, 2}) {
    // However many experts there are, those that are here get many of the rows.
    auto scores = run.values(std::size_t(rows) * rule.experts, 2);
    for (std::size_t i = 0; i < scores.size(); ++i)
      if (const auto expert = static_cast<int>(i % rule.experts);
          expert >= first && expert < first + held && run.below(2) == 0)
        scores[i] += 3;
    auto step = made_up_step::of_rows(rows);
    device.begin_step(step.inputs());
    device.write(scores, *logits);
    run.fill(*x, rows, hidden);
    device.route(row_set::all, *logits, rule, bias);
    device.mix_experts(row_set::all, *x, experts, *x);
    run.keep(*x, rows, hidden);
    run.finish();
  }
}

}  // namespace

kernel_check check_rows() {
  return {"embeddings and norms", relies_on::nothing, bf16_tolerance, run_rows};
}

kernel_check check_products(dtype type) {
  const bool is_f8 = type == dtype::f8;
  return {fmt::format("products in {}", name_of(type)),
          is_f8 ? relies_on::library_f8_products : relies_on::library_products, is_f8 ? f8_tolerance : bf16_tolerance,
          [type](trial& run) { run_products(run, type); }};
}

kernel_check check_products_by_head(dtype type) {
  return {fmt::format("products by head in {}", name_of(type)), relies_on::nothing, bf16_tolerance,
          [type](trial& run) { run_products_by_head(run, type); }};
}

kernel_check check_experts(const expert_choice& rule, dtype type) {
  return {fmt::format("{} of {} experts in {}", rule.active, rule.experts, name_of(type)), relies_on::nothing,
          2 * bf16_tolerance, [rule, type](trial& run) { run_experts(run, rule, type); }};
}

}  // namespace dynamo
