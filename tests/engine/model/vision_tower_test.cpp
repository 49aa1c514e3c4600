#include "engine/model/vision_tower.hpp"

#include <algorithm>
#include <future>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/json.hpp"
#include "engine/hub/hub.hpp"
#include "engine/hub/settings.hpp"
#include "engine/model/decoder.hpp"
#include "engine/model/native_executor.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/cpu/backend.hpp"
#include "kernels/reference/backend.hpp"
#include "tiny_model.hpp"

namespace dynamo::test {
namespace {

using floats = std::vector<float>;
using grid_list = std::vector<std::pair<int, int>>;

/// The largest differences from transformers' float32 that docs/kernels.md promises.
struct tolerance {
  float embedding;
  float logit;
};
constexpr tolerance tiny_in_f32{5e-5F, 5e-5F};
constexpr tolerance tiny_in_bf16{5e-2F, 2e-2F};
constexpr tolerance real_in_f32{5e-3F, 1e-3F};
constexpr tolerance real_in_bf16{2, 0.25F};

/// The twin of `picture` in scripts/expected/vision.py.
float pixel(int index, int height, int width, int c, int y, int x) {
  const int ground = (c * 60 + index * 37 + y * 90 / height + x * 40 / width + (x * 7 + y * y) % 13) % 256;
  const bool in_disc = (2 * x - width) * (2 * x - width) + (2 * y - height) * (2 * y - height) < height * width / 3;
  const int red = c == 0 ? 230 : 20;
  return static_cast<float>(in_disc ? red : ground) / 128 - 1;
}

/// In the order of `media::image_patches`.
floats patches_of(const vision_config& config, int index, int height, int width) {
  const int block = config.is_tiled() ? 1 : config.merge_side;
  const int size = config.patch_size;
  floats values;
  for (int patch = 0; patch < height * width; ++patch) {
    const int row = patch / (block * width) * block + patch / block % block;
    const int column = patch % (block * width) / (block * block) * block + patch % block;
    for (int i = 0; i < config.patch_values(); ++i)
      values.push_back(pixel(index, height * size, width * size, i / (config.frames * size * size),
                             row * size + i / size % size, column * size + i % size));
  }
  return values;
}

/// Encodes the grids, that many in each batch.
floats embed(const packed_model& weights, backend& device, const grid_list& grids, std::size_t per_batch = 8) {
  const auto& config = *weights.config().vision;
  auto tower = must(vision_tower::make(weights, device, 1500));
  floats all;
  patch_batch batch;
  for (std::size_t index = 0; const auto& [height, width] : grids) {
    batch.add(config, {height, width}, patches_of(config, static_cast<int>(index), height, width));
    if (++index % per_batch == 0 || index == grids.size()) {
      std::ranges::copy(must(tower.encode(batch)), std::back_inserter(all));
      batch.clear();
    }
  }
  return all;
}

/// A prompt with images, and the positions of its tokens on three axes.
struct image_prompt {
  image_prompt(const json& expected, token_id image_token, floats values)
      : tokens(expected["tokens"]), sampled(expected["positions"]), image{image_token}, embeddings{std::move(values)} {
    slots.resize(tokens.size());
    std::iota(slots.begin(), slots.end(), 0);
    axes = expected.value("axes", std::vector<std::vector<std::int32_t>>{slots});
  }

  std::vector<token_id> tokens;
  std::vector<int> sampled;
  token_id image;
  floats embeddings;
  std::vector<std::int32_t> slots;
  std::vector<std::vector<std::int32_t>> axes;
};

/// Feeds the prompt in chunks and its last three tokens one by one, and returns the logits of the sampled ones.
std::vector<floats> compute_logits(const packed_model& weights, backend& device, const image_prompt& prompt,
                                   int chunk) {
  const auto& config = weights.config();
  const int length = static_cast<int>(prompt.tokens.size());
  const attention_shape shape{config.heads, config.kv_heads, config.head_size};
  auto model = must(decoder::make(weights, device, limits_of(config, {}, chunk, 8)));
  const auto pool = must(device.make_kv_pool({dtype::f32, config.layers, shape, 16, std::uint64_t{16} << 20U}));

  std::vector<floats> rows;
  std::span<const float> unused{prompt.embeddings};
  for (token_run run; run.first_position < length; run.first_position += run.rows) {
    const int first = run.first_position;
    run.rows = std::clamp(length - 3 - first, 1, chunk);
    std::vector<sample_request> samples;
    std::vector<std::int32_t> image_rows;
    for (int row = 0; row < run.rows; ++row) {
      if (std::ranges::count(prompt.sampled, first + row) > 0)
        samples.push_back({.row = row});
      if (prompt.tokens[first + row] == prompt.image)
        image_rows.push_back(row);
    }
    const auto part = [&](const auto& all) { return std::span{all}.subspan(first, run.rows); };
    step_inputs step{part(prompt.tokens), part(prompt.axes.front()), std::span{&run, 1}, prompt.slots, samples};
    if (prompt.axes.size() == 3 && !image_rows.empty()) {
      step.heights = part(prompt.axes[1]);
      step.widths = part(prompt.axes[2]);
    }
    step.image_rows = image_rows;
    step.embeddings = unused.first(image_rows.size() * config.embedding_width());
    unused = unused.subspan(step.embeddings.size());

    floats logits(samples.size() * config.vocab_size);
    model.forward(step, *pool);
    device.read(model.logits(), logits);
    device.fence([](const absl::Status&) {});
    device.synchronize();
    for (auto row = logits.begin(); row != logits.end(); row += config.vocab_size)
      rows.emplace_back(row, row + config.vocab_size);
  }
  CHECK(unused.empty());
  return rows;
}

/// NaN is infinitely far from everything.
class differences {
public:
  void add(float ours, float theirs) {
    largest_ = std::isnan(ours) ? INFINITY : std::max(largest_, std::abs(ours - theirs));
    squares_ += (ours - theirs) * (ours - theirs);
    ++count_;
  }
  float largest() const { return count_ == 0 ? INFINITY : largest_; }
  double rms() const { return std::sqrt(squares_ / count_); }

private:
  float largest_ = 0;
  double squares_ = 0;
  int count_ = 0;
};

differences compare_embeddings(const floats& ours, const json& expected) {
  REQUIRE(ours.size() == expected["count"].get<std::size_t>());
  differences found;
  for (std::size_t index = 0; const float theirs : expected["values"])
    found.add(ours.at(index++ * expected["stride"].get<std::size_t>()), theirs);
  return found;
}

const json& tiny_cases() {
  static const json document(must(read_json_object(source_path("tests/data/logits/tiny_vision_models.json"))));
  return document;
}

const json& case_of(const tiny_model& model) {
  const auto& all = tiny_cases()["models"];
  return *std::find_if(all.begin(), all.end(), [&](const json& each) { return each["name"] == model.name; });
}

absl::StatusOr<packed_model> pack(const tiny_model& model, const backend& device = *must(make_cpu_backend({}))) {
  const scratch_folder folder;
  model.save(folder);
  return pack_in_memory(folder.path(), device);
}

/// One for each arithmetic that this CPU has.
std::vector<cpu_backend_options> arithmetics() {
  std::vector<cpu_backend_options> all;
  for (const auto& name : cpu_instruction_sets())
    all.push_back({.may_spin = false, .instruction_set = name});
  for (const auto& unit : cpu_bf16_units())
    all.push_back({.may_spin = false, .bf16_unit = unit});
  return all;
}

}  // namespace

TEST_CASE("tiny vision models of each family match transformers on every back end") {
  for (const auto& model : tiny_model::with_vision()) {
    const auto& expected = case_of(model);
    const auto check = [&](const auto& make, tolerance allowed) {
      const auto device = make();
      INFO(model.name << " on " << device->description());
      const auto weights = must(pack(model, *device));
      const image_prompt prompt{expected, tiny_cases()["image_token"], embed(weights, *device, expected["grids"])};
      CHECK(compare_embeddings(prompt.embeddings, expected["embeddings"]).largest() < allowed.embedding);
      const auto logits = compute_logits(weights, *make(), prompt, 7);
      differences found;
      for (std::size_t row = 0; row < model.logits.size(); ++row)
        for (std::size_t id = 0; id < model.logits[row].size(); ++id)
          found.add(logits.at(row).at(id), model.logits[row][id]);
      CHECK(found.largest() < allowed.logit);
      CHECK((compute_logits(weights, *make(), prompt, 64) == logits));
    };
    check(make_reference_backend, tiny_in_f32);
    for (const auto& options : arithmetics())
      check([&] { return must(make_cpu_backend(options)); }, options.bf16_unit.empty() ? tiny_in_f32 : tiny_in_bf16);
  }
}

TEST_CASE("SmolVLM matches transformers, and in bf16 is closer than PyTorch's bf16") {
  auto offline = hub::settings_from_environment();
  offline.offline = true;
  const auto source = resolve_model("HuggingFaceTB/SmolVLM-256M-Instruct", model_parts::everything, offline);
  if (!source.ok())
    return skip(message_of(source.status()));
#if defined(__SANITIZE_THREAD__)
  MESSAGE("the real tower is left out: it takes minutes under ThreadSanitizer");
  return;
#endif
  const auto expected = must(read_json_object(source_path("tests/data/logits/real_vision_model.json")));
  const auto weights = must(pack_in_memory(source->folder, *must(make_cpu_backend({})), {2}));
  auto units = cpu_bf16_units();
  units.emplace_back();
  for (const auto& unit : units) {
    const auto device = must(make_cpu_backend({.threads = 2, .may_spin = false, .bf16_unit = unit}));
    INFO(device->description());
    const auto allowed = unit.empty() ? real_in_f32 : real_in_bf16;
    const image_prompt prompt{expected, expected["image_token"], embed(weights, *device, {{32, 32}})};
    const auto strays = compare_embeddings(prompt.embeddings, expected["embeddings"]);
    CHECK(strays.largest() < allowed.embedding);
    CHECK(strays.rms() < expected["bf16_rms_error"].get<double>());

    const auto logits = compute_logits(weights, *must(make_cpu_backend({2, {}, false})), prompt, 40);
    differences found;
    for (std::size_t row = 0; const auto& theirs : expected["rows"]) {
      for (std::size_t i = 0; i < theirs["ids"].size(); ++i)
        found.add(logits.at(row).at(theirs["ids"][i]), theirs["logits"][i]);
      ++row;
    }
    CHECK(found.largest() < allowed.logit);
  }
}

TEST_CASE("embeddings have the same bits whatever the batch and threads, in every arithmetic") {
  for (const auto& model : tiny_model::with_vision()) {
    for (auto options : arithmetics()) {
      const auto device = must(make_cpu_backend(options));
      INFO(model.name << " on " << device->description());
      const auto weights = must(pack(model, *device));
      options.threads = 3;
      const grid_list grids = case_of(model)["grids"];
      CHECK((embed(weights, *device, grids, 1) == embed(weights, *must(make_cpu_backend(options)), grids)));
    }
  }
}

TEST_CASE("the executor takes embeddings and three axes of positions from its plan") {
  const auto model = tiny_model::named("qwen3_vl");
  const auto weights = must(pack(model));
  const image_prompt prompt{case_of(model), tiny_cases()["image_token"],
                            embed(weights, *must(make_cpu_backend({})), case_of(model)["grids"])};
  const auto device = must(make_native_executor(weights, {.kv_cache_bytes = 1 << 20, .kv_dtype = "f32"}, {}));
  CHECK(device->info().embedding_width == 3 * 72);

  const int length = static_cast<int>(prompt.tokens.size());
  const batch_plan plan{.tokens = prompt.tokens,
                        .positions = prompt.axes[0],
                        .sequences = {{.token_count = length}},
                        .block_tables = {0, 1, 2},
                        .samples = {{.row = length - 1, .top_logprobs = 5}},
                        .heights = prompt.axes[1],
                        .widths = prompt.axes[2],
                        .embedding_runs = {{5, 12}, {19, 5}},
                        .embeddings = prompt.embeddings};
  std::promise<absl::StatusOr<std::vector<sample_result>>> done;
  auto future = done.get_future();
  device->launch(plan, [&](auto results) { done.set_value(std::move(results)); });
  const auto top = must(future.get()).at(0).alternatives;
  const auto& logits = model.logits.back();
  CHECK(logits.at(top[0].token) == std::ranges::max(logits));
  CHECK(std::abs(top[0].logprob - top[4].logprob - (logits.at(top[0].token) - logits.at(top[4].token))) < 1e-4F);
}

TEST_CASE("the fingerprint follows the tower's weights and arithmetic") {
  const auto original = tiny_model::named("qwen3_vl");
  const auto fingerprint = must(pack(original)).fingerprint();
  for (const auto& [name, tensor] : original.tensors) {
    auto tuned = original;
    tuned.tensors[name].bytes[tensor.bytes.size() - 2] ^= 1;
    CHECK(must(pack(tuned)).fingerprint() != fingerprint);
  }
  for (const auto* patch : {R"({"vision_config": {"num_heads": 3}})", R"({"vision_config": {"hidden_act": "gelu"}})",
                            R"({"vision_config": {"deepstack_visual_indexes": [0, 1]}})",
                            R"({"vision_config": {"rope_parameters": {"rope_theta": 100}}})",
                            R"({"text_config": {"rope_scaling": {"mrope_section": [6, 3, 3]}}})"}) {
    auto changed = original;
    changed.configure(patch);
    CHECK(must(pack(changed)).fingerprint() != fingerprint);
  }
}

TEST_CASE("a vision model that cannot be computed is refused by name") {
  const std::array<const char*, 3> cases[] = {
      {"qwen3_vl", R"({"architectures": ["Qwen3VLMoeForConditionalGeneration"]})", "Qwen3VLMoeFor"},
      {"qwen3_vl", R"({"quantization_config": {"quant_method": "awq"}})", "quantised checkpoints"},
      {"qwen3_vl", R"({"text_config": {"rope_scaling": {"mrope_section": [6, 6]}}})", "mrope_section"},
      {"qwen3_vl", R"({"text_config": {"num_hidden_layers": 2}})", "fewer than the decoder's layers"},
      {"qwen3_vl", R"({"vision_config": {"deepstack_visual_indexes": [0, 3]}})", "ascending layers"},
      {"qwen3_vl", R"({"vision_config": {"deepstack_visual_indexes": ["0"]}})", "must list whole numbers"},
      {"qwen3_vl", R"({"vision_config": {"num_heads": 4}})", "multiple of 4"},
      {"qwen3_vl", R"({"vision_config": {"num_position_embeddings": 24}})", "square number"},
      {"qwen3_vl", R"({"vision_config": {"out_hidden_size": 8}})", "out_hidden_size"},
      {"qwen3_vl", R"({"vision_config": {"temporal_patch_size": 1}})", "implies [24, 3, 1, 3, 3]"},
      {"idefics3", R"({"text_config": {"model_type": "gemma"}})", "\"gemma\""},
      {"idefics3", R"({"vision_config": {"hidden_act": "quick_gelu"}})", "\"quick_gelu\""},
      {"idefics3", R"({"vision_config": {"num_channels": 1}})", "num_channels"},
      {"idefics3", R"({"vision_config": {"num_attention_heads": 5}})", "divide into heads"},
      {"idefics3", R"({"vision_config": {"image_size": 2}})", "side in patches"},
      {"idefics3", R"({"vision_config": {"num_hidden_layers": 3}})", "lacks the weight model.vision_model."},
      {"idefics3", R"({"vision_config": 1})", "vision_config must be an object"},
      {"idefics3", R"({"scale_factor": 3})", "scale_factor must divide"}};
  for (const auto& [name, patch, cause] : cases) {
    auto model = tiny_model::named(name);
    model.configure(patch);
    CHECK(fails_with(pack(model).status(), cause));
  }
}

TEST_CASE("a nested configuration has the defaults of its family") {
  const scratch_folder folder;
  folder.write("config.json", R"({"model_type": "smolvlm", "scale_factor": 3, "eos_token_id": 9,
    "text_config": {"architectures": ["VLlama3ForCausalLM"], "hidden_size": 2048, "eos_token_id": 4},
    "vision_config": {"image_size": 384, "patch_size": 14}})");
  const auto config = must(load_model_config(folder.path()));
  CHECK((config.heads == 32 && config.head_size == 64 && config.eos_tokens == std::vector<token_id>{4, 9}));
  CHECK((config.vision->head_size() == 72 && config.vision->position_side == 27 && config.embedding_width() == 2048));
}

}  // namespace dynamo::test
