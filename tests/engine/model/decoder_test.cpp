#include "engine/model/decoder.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/json.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/cpu/backend.hpp"
#include "kernels/reference/backend.hpp"
#include "tiny_model.hpp"

namespace dynamo::test {
namespace {

using logit_rows = std::vector<std::vector<float>>;

/// The largest differences from transformers' float32 logits that docs/kernels.md promises.
float tiny_tolerance(dtype kv, bool has_experts = false) {
  const float in_f16 = has_experts ? 5e-2F : 5e-3F;  // Rounding may tip an earlier token's choice of an expert.
  return kv == dtype::f32 ? 2e-5F : in_f16;
}

float real_tolerance(dtype kv) {
  return kv == dtype::f32 ? 1e-3F : 5e-2F;
}

/// Feeds one prompt in chunks, and returns the logits at `positions`.
logit_rows compute_logits(backend& device, const std::filesystem::path& folder, dtype kv,
                          const std::vector<token_id>& prompt, const std::vector<int>& positions, int chunk = 256) {
  const auto config = must(load_model_config(folder));
  const int length = static_cast<int>(prompt.size());
  const int most_samples = static_cast<int>(positions.size());
  const auto limits = limits_of(config, {}, chunk, most_samples);
  auto model = must(decoder::make(must(pack_in_memory(folder, device, {2})), device, limits));
  const auto pool = must(device.make_kv_pool({kv, config.layers, limits.attention, 16, std::uint64_t{128} << 20U}));
  std::vector<std::int32_t> ascending(length);
  std::iota(ascending.begin(), ascending.end(), 0);

  logit_rows rows;
  for (int first = 0; first < length; first += chunk) {
    const token_run run{.rows = std::min(chunk, length - first), .first_position = first};
    std::vector<sample_request> samples;
    for (const int position : positions)
      if (position >= first && position < first + run.rows)
        samples.push_back({.row = position - first});
    const step_inputs step{std::span{prompt}.subspan(first, run.rows), std::span{ascending}.subspan(first, run.rows),
                           std::span{&run, 1}, ascending, samples};
    std::vector<float> logits(samples.size() * config.vocab_size);
    model.forward(step, *pool);
    device.read(model.logits(), logits);
    device.fence([](const absl::Status&) {});
    device.synchronize();
    for (auto row = logits.begin(); row != logits.end(); row += config.vocab_size)
      rows.emplace_back(row, row + config.vocab_size);
  }
  return rows;
}

float largest_error(const logit_rows& actual, const logit_rows& expected) {
  REQUIRE(actual.size() == expected.size());
  float largest = 0;
  for (std::size_t row = 0; row < actual.size(); ++row) {
    REQUIRE(actual[row].size() == expected[row].size());
    for (std::size_t i = 0; i < actual[row].size(); ++i)
      largest = std::isnan(actual[row][i]) ? INFINITY : std::max(largest, std::abs(actual[row][i] - expected[row][i]));
  }
  return largest;
}

logit_rows logits_of(const tiny_model& model) {
  const scratch_folder folder;
  model.save(folder);
  return compute_logits(*must(make_cpu_backend({})), folder.path(), dtype::f32, model.prompt, model.positions);
}

absl::StatusOr<std::string> fingerprint_of(const tiny_model& model, int threads = 1) {
  const scratch_folder folder;
  model.save(folder);
  const auto device = must(make_cpu_backend({}));
  DYNAMO_ASSIGN_OR_RETURN(const auto loaded, pack_in_memory(folder.path(), *device, {threads}));
  return loaded.fingerprint();
}

}  // namespace

TEST_CASE("a tiny model of each family matches transformers on every back end") {
  for (const auto& model : tiny_model::all()) {
    const scratch_folder folder;
    model.save(folder);
    const auto check = [&](const std::unique_ptr<backend>& device, dtype kv) {
      INFO(model.name << " on " << device->description() << " with KV in " << name_of(kv));
      const auto logits = compute_logits(*device, folder.path(), kv, model.prompt, model.positions);
      CHECK(largest_error(logits, model.logits) < tiny_tolerance(kv, model.config.find("expert") != std::string::npos));
    };
    check(make_reference_backend(), dtype::f32);
    for (const auto& instruction_set : cpu_instruction_sets())
      for (const auto kv : {dtype::f32, dtype::f16})
        check(must(make_cpu_backend({.instruction_set = instruction_set})), kv);
  }
}

TEST_CASE("the real model matches transformers, on a long prompt too") {
  const auto folder = real_model();
  if (!folder)
    return;
  const auto expected = must(read_json_object(source_path("tests/data/logits/real_model.json")));
  for (const auto& entry : expected["cases"]) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    if (entry["tokens"].size() > 100) {
      MESSAGE("the long prompt is left out: it takes minutes under a sanitizer");
      continue;
    }
#endif
    for (const auto kv : {dtype::f32, dtype::f16}) {
      INFO(entry["name"].get<std::string>() << " with KV in " << name_of(kv));
      const auto device = must(make_cpu_backend({.threads = 2, .may_spin = false}));
      const auto logits = compute_logits(*device, *folder, kv, entry["tokens"], entry["positions"]);
      logit_rows ours;
      logit_rows theirs;
      for (const auto& row : entry["rows"]) {
        ours.emplace_back();
        for (const token_id id : row["ids"])
          ours.back().push_back(logits.at(theirs.size()).at(id));
        theirs.push_back(row["logits"]);
      }
      CHECK(largest_error(ours, theirs) < real_tolerance(kv));
    }
  }
}

TEST_CASE("logits have the same bits whatever the chunks and threads, on every instruction set") {
  for (const auto* name : {"llama2", "mistral", "qwen3_yarn", "qwen3_moe", "deepseek"}) {
    const auto model = tiny_model::named(name);
    const scratch_folder folder;
    model.save(folder);
    for (const auto& instruction_set : cpu_instruction_sets()) {
      const auto run = [&](int threads, int chunk) {
        const auto device = must(make_cpu_backend({threads, {}, false, instruction_set}));
        return compute_logits(*device, folder.path(), dtype::f16, model.prompt, model.positions, chunk);
      };
      INFO(name << " on " << instruction_set);
      const auto whole = run(1, 300);
      CHECK((run(2, 1) == whole));
      CHECK((run(3, 53) == whole));
    }
  }
}

TEST_CASE("tied embeddings load under either name, and a copy of them is not loaded") {
  auto model = tiny_model::named("smollm2");
  const auto fingerprint = must(fingerprint_of(model));
  REQUIRE(!model.tensors.contains("lm_head.weight"));
  model.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"];
  CHECK(must(fingerprint_of(model)) == fingerprint);
  model.tensors.erase("model.embed_tokens.weight");
  CHECK(must(fingerprint_of(model)) == fingerprint);
}

TEST_CASE("a head that differs from the embeddings is used although the configuration ties them") {
  auto model = tiny_model::named("llama3");
  model.configure(R"({"tie_word_embeddings": true})");
  CHECK(largest_error(logits_of(model), model.logits) < tiny_tolerance(dtype::f32));
}

TEST_CASE("a weight that is missing, misshapen, quantised or left over fails the start") {
  const std::string key = "model.layers.1.self_attn.k_proj.weight";
  const auto load_changed = [](const auto& change) {
    auto model = tiny_model::named("llama3");
    change(model);
    return fingerprint_of(model).status();
  };
  CHECK(fails_with(load_changed([&](auto& m) { m.tensors.erase(key); }), "lacks the weight " + key));
  CHECK(fails_with(load_changed([](auto& m) { m.tensors.erase("lm_head.weight"); }), "lacks the weight lm_head"));
  CHECK(fails_with(load_changed([&](auto& m) { m.tensors[key].shape = {72, 36}; }),
                   "shape [72, 36], but config.json implies [36, 72]"));
  CHECK(fails_with(load_changed([&](auto& m) { m.tensors[key].type = "F8_E5M2"; }), "as \"F8_E5M2\""));
  CHECK(fails_with(load_changed([&](auto& m) { m.tensors[key].type = "F16"; }), "different dtypes"));
  CHECK(fails_with(load_changed([](auto& m) { m.configure(R"({"num_hidden_layers": 1})"); }), "\"model.layers.1."));
  CHECK(fails_with(load_changed([](auto& m) { m.configure(R"({"vocab_size": 4000000})"); }), "implies [4000000, 72]"));
  CHECK(load_changed([](auto& m) {
          m.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = {"F32", {1}, "1234"};
        }).ok());
}

TEST_CASE("fp8 weights need their scales, which the fingerprint follows, and DeepSeek's extra layer is passed over") {
  const std::string key = "model.layers.1.mlp.experts.3.down_proj.weight_scale_inv";
  auto model = tiny_model::named("deepseek_fp8");
  const auto fingerprint = must(fingerprint_of(model));
  model.tensors["model.layers.2.eh_proj.weight"] = {"F32", {1}, "1234"};
  CHECK(must(fingerprint_of(model)) == fingerprint);
  model.tensors[key].bytes[6] ^= 1;
  CHECK(must(fingerprint_of(model)) != fingerprint);
  model.tensors[key].shape = {1, 2};
  CHECK(fails_with(fingerprint_of(model).status(), "implies [2, 1]"));
  model.tensors.erase(key);
  CHECK(fails_with(fingerprint_of(model).status(), "lacks the weight " + key));
}

TEST_CASE("the fingerprint follows every tensor and the arithmetic, and not the files") {
  const auto original = tiny_model::named("qwen2");
  const auto fingerprint = must(fingerprint_of(original));
  auto copy = original;
  copy.shards = 4;
  copy.configure(R"({"_name_or_path": "elsewhere"})");
  CHECK(must(fingerprint_of(copy, 3)) == fingerprint);
  for (const auto& [name, tensor] : original.tensors) {
    auto tuned = original;
    tuned.tensors[name].bytes[tensor.bytes.size() - 2] ^= 1;
    CHECK(must(fingerprint_of(tuned)) != fingerprint);
  }
  for (const auto* patch : {R"({"rope_theta": 20000})", R"({"rms_norm_eps": 0.1})", R"({"sliding_window": 5})"}) {
    auto changed = original;
    changed.configure(patch);
    CHECK(must(fingerprint_of(changed)) != fingerprint);
  }
}

}  // namespace dynamo::test
