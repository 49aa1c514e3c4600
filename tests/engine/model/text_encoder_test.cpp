#include "engine/model/text_encoder.hpp"

#include <algorithm>
#include <cmath>

#include "support/embedding_cases.hpp"

namespace dynamo::test {
namespace {

using encoder_inputs = std::vector<std::vector<token_id>>;

float widest_embedding_gap(std::span<const float> a, std::span<const float> b) {
  REQUIRE(a.size() == b.size());
  float widest = 0;
  for (std::size_t index = 0; index < a.size(); ++index)
    if (const float gap = std::abs(a[index] - b[index]); std::isnan(gap) || gap > widest)
      widest = gap;
  return widest;
}

/// A model's folder with settings that a test may replace, and at first no weights.
struct encoder_folder : scratch_folder {
  encoder_folder() { configure("{}"); }

  void configure(std::string_view patch) const {
    auto config = must(parse_json(R"({"model_type": "bert", "vocab_size": 30522, "num_hidden_layers": 6,
        "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12})"));
    config.merge_patch(must(parse_json(patch)));
    write("config.json", dump_json(config));
  }

  void list_modules(std::initializer_list<std::string> types) const {
    auto modules = json::array();
    for (const auto& type : types)
      modules.push_back({{"type", "sentence_transformers.models." + type}, {"path", modules.empty() ? "" : type}});
    write("modules.json", dump_json(modules));
  }

  absl::StatusOr<std::unique_ptr<text_encoder>> load() const { return text_encoder::load(path(), {}, {}); }
};

}  // namespace

TEST_SUITE_BEGIN("text encoder");

TEST_CASE("embeddings match sentence-transformers, however they are batched") {
  const auto folder = real_embedding_model();
  if (!folder)
    return;
  const auto encoder = must(text_encoder::load(*folder, {.threads = 2, .may_spin = false}, {}));
  CHECK(encoder->width() == 384);
  CHECK(encoder->max_tokens() == 256);
  CHECK(encoder->vocab_size() == 30522);

  encoder_inputs inputs;
  std::vector<float> alone;
  for (const auto& each : expected_embeddings()["cases"]) {
    inputs.push_back(each["tokens"].get<std::vector<token_id>>());
    const auto embedding = must(encoder->embed(std::span{inputs}.last(1)));
    CHECK(widest_embedding_gap(embedding, each["embedding"].get<std::vector<float>>()) < 1e-5F);
    alone.insert(alone.end(), embedding.begin(), embedding.end());
  }
  encoder_inputs several_passes;
  std::vector<float> expected;
  for (int copy = 0; copy < 3; ++copy) {
    several_passes.insert(several_passes.end(), inputs.begin(), inputs.end());
    expected.insert(expected.end(), alone.begin(), alone.end());
  }
  CHECK(widest_embedding_gap(must(encoder->embed(several_passes)), expected) == 0);

  CHECK(must(encoder->embed({})).empty());
  CHECK(fails_with(encoder->embed(encoder_inputs{{101}, {}}).status(), "input 1 has 0 tokens"));
  CHECK(fails_with(encoder->embed(encoder_inputs{std::vector<token_id>(257)}).status(), "from 1 to 256"));
  for (const token_id token : {-1, 30522})
    CHECK(fails_with(encoder->embed(encoder_inputs{{token}}).status(), "not in the vocabulary"));
}

TEST_CASE("an encoder pools as its folder says") {
  const auto real = real_embedding_model();
  if (!real)
    return;
  const encoder_folder folder;
  std::filesystem::create_symlink(*real / "model.safetensors", folder.path() / "model.safetensors");
  const encoder_inputs two_tokens{{101, 102}};
  const auto plain = must(folder.load());
  CHECK(plain->max_tokens() == 512);
  const auto mean = must(plain->embed(two_tokens));

  folder.list_modules({"Transformer", "Pooling"});
  folder.write("Pooling/config.json",
               R"({"pooling_mode": ["cls", "lasttoken", "mean", "max", "mean_sqrt_len_tokens", "weightedmean"]})");
  const auto joined = must(must(folder.load())->embed(two_tokens));
  const auto width = mean.size();
  REQUIRE(joined.size() == 6 * width);
  auto expected = joined;
  for (std::size_t column = 0; column < width; ++column) {
    const float first = joined[column];
    const float last = joined[width + column];
    expected[2 * width + column] = (first + last) / 2;
    expected[3 * width + column] = std::max(first, last);
    expected[4 * width + column] = (first + last) / std::sqrt(2.0F);
    expected[5 * width + column] = (first + 2 * last) / 3;
  }
  CHECK(widest_embedding_gap(joined, expected) < 1e-5F);
  CHECK(widest_embedding_gap(std::span{joined}.subspan(2 * width, width), mean) == 0);

  folder.write("Pooling/config.json", R"({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false})");
  CHECK(widest_embedding_gap(must(must(folder.load())->embed(two_tokens)), std::span{joined}.first(width)) == 0);

  folder.configure(R"({"num_hidden_layers": 7})");
  CHECK(fails_with(folder.load().status(), "lacks the weight encoder.layer.6."));
  folder.configure(R"({"vocab_size": 5})");
  CHECK(fails_with(folder.load().status(), "the shape [5, 384]"));
}

TEST_CASE("what an encoder does not support is refused by name") {
  const encoder_folder folder;
  for (const auto& [patch, cause] : {std::pair{R"({"model_type": "llama"})", "\"llama\" is not supported"},
                                     {R"({"model_type": "mpnet"})", "mpnet"},
                                     {R"({"is_decoder": true})", "a decoder"},
                                     {R"({"hidden_act": "relu"})", "relu"},
                                     {R"({"position_embedding_type": "alibi"})", "alibi"},
                                     {R"({"num_attention_heads": 7})", "divide into heads"}}) {
    folder.configure(patch);
    CHECK(fails_with(folder.load().status(), cause));
  }
  folder.configure("{}");
  folder.write("sentence_bert_config.json", R"({"do_lower_case": true})");
  folder.write("tokenizer_config.json", R"({"do_lower_case": false})");
  CHECK(fails_with(folder.load().status(), "do_lower_case"));
  folder.list_modules({"Transformer", "Pooling", "Dense", "Normalize"});
  CHECK(fails_with(folder.load().status(), "models.Dense"));
  folder.list_modules({"Transformer", "Pooling"});
  CHECK(fails_with(folder.load().status(), "Pooling/config.json"));
  folder.write("Pooling/config.json", R"({"pooling_mode": "median"})");
  CHECK(fails_with(folder.load().status(), "median"));
}

TEST_SUITE_END();

}  // namespace dynamo::test
