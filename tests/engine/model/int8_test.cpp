#include "served_model.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {

TEST_CASE("in int8, each family stays near transformers, and has the same tokens in any steps") {
  for (const auto* name : {"smollm2", "llama_biases", "qwen3_moe"}) {
    for (const bool is_kv : {false, true}) {
      CAPTURE(name);
      CAPTURE(is_kv);
      const auto model = tiny_model::named(name);
      executor_options options{.kv_cache_bytes = 4 << 20,
                               .kv_dtype = is_kv ? "int8" : "f16",
                               .max_step_tokens = 108,
                               .max_step_sequences = 8,
                               .quantizes = !is_kv};
      served_model first{model, {}, options};
      const float error = first.largest_error();
      CHECK((error > 1e-4F && error < 0.5F));
      options.max_step_tokens = 13;
      options.block_size = 4;
      options.cpu.threads = 3;
      served_model second{model, {}, options};
      const std::vector sequences{make_sequence(1, counting(90), 60), make_sequence(2, counting(7, 5), 60)};
      CHECK(tokens_of(first.serve(sequences)) == tokens_of(second.serve(sequences)));
    }
  }
}

TEST_CASE("quantized weights are another model, and ranks can share them") {
  const auto model = tiny_model::named("smollm2");
  const executor_options options{
      .kv_cache_bytes = 4 << 20, .kv_dtype = "int8", .max_step_sequences = 8, .quantizes = true};
  served_model spread{model, {.tensor = 2}, options};
  CHECK(spread.largest_error() < 0.5F);
  CHECK(spread.device().info().weights_fingerprint !=
        served_model{model, {}, {.kv_cache_bytes = 1 << 20}}.device().info().weights_fingerprint);
}

}  // namespace dynamo::test
