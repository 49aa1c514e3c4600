#include "media/processor.hpp"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "media/pictures.hpp"
#include "media/preprocessing/recipe.hpp"
#include "support/environment.hpp"

namespace dynamo::media {
namespace {

using test::fails_with;
using test::must;

constexpr std::uint32_t white = 0xFFFFFF;

/// The files of one of the script's models, with a JSON merge patch over them.
absl::StatusOr<std::shared_ptr<const image_processor>> load_model(std::string_view name, const char* patch = "{}") {
  const test::scratch_folder folder;
  json files = json::object();
  for (const auto& model : test::expected_of_images("models"))
    if (model.at("name").get<std::string>() == name)
      files = model.at("files");
  REQUIRE(!files.empty());
  files.merge_patch(must(parse_json(patch)));
  for (auto file = files.begin(); file != files.end(); ++file)
    folder.write(file.key(), dump_json(file.value()));
  return image_processor::load(folder.path());
}

int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1))
    ++count;
  return count;
}

TEST_CASE("resampling gives Pillow's bytes on every instruction set") {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const auto& expected : test::expected_of_images("resampled")) {
      CAPTURE(dump_json(expected));
      const auto image =
          resample(test::pattern_image(test::size_from(expected.at("from"))), test::size_from(expected.at("to")),
                   static_cast<resample_filter>(expected.at("filter").get<int>()));
      CHECK(test::short_digest(image.pixels.data(), image.pixels.size()) == expected.at("digest").get<std::string>());
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_CASE("placeholders and pixel values are those of transformers, bit for bit") {
  for (const auto& expected : test::expected_of_images("processed")) {
    CAPTURE(dump_json(expected));
    const auto size = test::size_from(expected.at("size"));
    const auto plan = must(must(load_model(expected.at("model").get<std::string>()))->plan(size, 0, white));
    CHECK(plan.tokens == expected.at("tokens").get<int>());
    CHECK(test::short_digest(plan.placeholder.data(), plan.placeholder.size()) ==
          expected.at("placeholder").get<std::string>());
    const auto patches = must(make_patches(test::png_file(test::pattern_image(size)), plan.recipe));
    const auto& grids = expected.at("grids");
    REQUIRE(std::ssize(patches.grids) == grids.at(0).get<int>());
    CHECK(patches.grids.back().height == grids.at(1).get<int>());
    CHECK(patches.grids.back().width == grids.at(2).get<int>());
    CHECK(test::short_digest(patches.values.data(), patches.values.size() * sizeof(float)) ==
          expected.at("values").get<std::string>());
  }
}

TEST_CASE("Qwen3-VL's grids are those of transformers") {
  const auto processor = must(load_model("qwen3-vl"));
  for (const auto& expected : test::expected_of_images("grids")) {
    CAPTURE(dump_json(expected));
    const auto plan = must(processor->plan(test::size_from(expected.at("size")), 0, white));
    CHECK(plan.grid_height == expected.at("grid").at(0).get<int>());
    CHECK(plan.grid_width == expected.at("grid").at(1).get<int>());
  }
}

TEST_CASE("a cap on tokens does what a lower longest_edge or max_pixels would") {
  const auto smolvlm = must(load_model("smolvlm"));
  for (const auto& [cap, tokens] : {std::pair{0, 832}, {832, 832}, {831, 640}, {639, 320}, {319, 64}, {1, 64}})
    CHECK(must(smolvlm->plan({640, 480}, cap, white)).tokens == tokens);
  const auto two_tiles =
      must(load_model("smolvlm", R"({"preprocessor_config.json": {"size": {"longest_edge": 1024}}})"));
  CHECK(must(smolvlm->plan({640, 480}, 320, white)).recipe == must(two_tiles->plan({640, 480}, 0, white)).recipe);

  const auto fewer = must(load_model("qwen3-vl", R"({"preprocessor_config.json": {"max_pixels": 102400}})"));
  CHECK(must(must(load_model("qwen3-vl"))->plan({640, 480}, 100, white)).recipe ==
        must(fewer->plan({640, 480}, 0, white)).recipe);
}

TEST_CASE("for any size and cap, the plan, its placeholder and its patches agree") {
  struct family {
    const char* name;
    int least_tokens;
    int patches_a_token;
  };
  std::mt19937 random{1};
  for (const auto& model : {family{"small tiles", 4, 4}, family{"tiles with a margin", 4, 9}, family{"raw", 4, 4},
                            family{"small patches", 1, 4}, family{"older keys", 1, 9}}) {
    const auto processor = must(load_model(model.name));
    for (int round = 0; round < 60; ++round) {
      const auto side = [&] { return static_cast<int>(1 + random() % (random() % 2 == 0 ? 6 : 150)); };
      const image_size size{side(), side()};
      const int cap = static_cast<int>(1 + random() % 50);
      CAPTURE(fmt::format("{} {}x{} within {}", model.name, size.width, size.height, cap));
      const auto plan = must(processor->plan(size, cap, white));
      CHECK(plan.tokens <= std::max(cap, model.least_tokens));
      CHECK(occurrences(plan.placeholder, processor->token()) == plan.tokens);
      if (const auto uncapped = must(processor->plan(size, 0, white)); uncapped.tokens <= cap)
        CHECK(uncapped.recipe == plan.recipe);
      const auto patches = must(make_patches(test::png_file(test::pattern_image(size)), plan.recipe));
      int count = 0;
      for (const auto grid : patches.grids)
        count += grid.height * grid.width;
      CHECK(count == plan.tokens * model.patches_a_token);
      CHECK(std::ssize(patches.values) == count * patches.patch_values);
    }
  }
}

TEST_CASE("extreme shapes work or are refused") {
  const auto tiled = must(load_model("small tiles"));
  for (const auto size : {image_size{65'535, 1}, image_size{1, 65'535}}) {
    const auto plan = must(tiled->plan(size, 0, white));
    CHECK(must(make_patches(test::png_file(test::pattern_image(size)), plan.recipe)).grids.size() == 4);
  }
  const auto qwen = must(load_model("qwen3-vl"));
  CHECK(must(qwen->plan({200, 1}, 16, white)).tokens == 16);
  CHECK(fails_with(qwen->plan({201, 1}, 0, white).status(), "aspect ratio of at most 200"));
  CHECK(fails_with(qwen->plan({0, 0}, 0, white).status(), "has no pixels"));
  CHECK(fails_with(tiled->plan({5, 0}, 0, white).status(), "has no pixels"));
  CHECK(fails_with(must(load_model("raw"))->plan({20'000, 20'000}, 0, white).status(), "too many to encode"));
}

TEST_CASE("patches are of the upright image on its background") {
  const auto processor = must(load_model("small patches"));
  for (const char* name : {"wide-turned.jpg", "late-exif.png", "orientation-7.webp", "rgba.png"}) {
    const auto file = test::image_file(name);
    const auto image = must(decode_image(file, {.background = 0x123456}));
    const auto recipe = must(processor->plan(image.size, 0, 0x123456)).recipe;
    CHECK(must(make_patches(file, recipe)).values == must(make_patches(test::png_file(image), recipe)).values);
  }
  const auto sideways = must(processor->plan({40, 20}, 0, white)).recipe;
  CHECK(fails_with(make_patches(test::image_file("wide-turned.jpg"), sideways).status(), "its recipe is for 40x20"));
}

TEST_CASE("a recipe is checked when it is read") {
  const auto file = test::image_file("rgb.png");
  const auto recipe = must(must(load_model("small tiles"))->plan({21, 13}, 0, white)).recipe;
  for (const auto& text : {std::string{}, "v0" + recipe.substr(2), recipe + " 1", recipe.substr(0, recipe.size() / 2)})
    CHECK(fails_with(make_patches(file, text).status(), "a recipe that this version cannot read"));

  int refused = 0;
  for (auto at = recipe.find(' '); at != std::string::npos; at = recipe.find(' ', at + 1))
    for (const char* value : {"0", "-1", "3", "17", "70000", "2147483647", "-2147483648", "1e+300", "nan", "x"}) {
      const auto changed = std::string{recipe}.replace(at + 1, recipe.find(' ', at + 1) - at - 1, value);
      CAPTURE(changed);
      const auto patches = make_patches(file, changed);
      refused += patches.ok() ? 0 : 1;
      if (patches.ok())
        CHECK(std::ranges::all_of(patches->values, [](float each) { return std::isfinite(each); }));
    }
  CHECK(refused > 100);
}

TEST_CASE("an image's key depends on its file, its recipe and where the one ends") {
  const std::set keys{image_key("ab", "c"), image_key("ab", "d"), image_key("ax", "c"), image_key("b", "ca"),
                      image_key("a", "bc")};
  CHECK(keys.size() == 5);
  CHECK(keys.contains(image_key("ab", "c")));
  CHECK(keys.begin()->size() == 32);
}

TEST_CASE("a text model has no processor") {
  CHECK(must(load_model("smolvlm", R"({"config.json": {"model_type": "llama"}})")) == nullptr);
  CHECK(must(load_model("smolvlm", R"({"config.json": null})")) == nullptr);
}

TEST_CASE("settings within processor_config.json come first") {
  const auto processor = must(load_model("smolvlm", R"({"processor_config.json": {"image_processor":
      {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 512}}}})"));
  CHECK(must(processor->plan({640, 480}, 0, white)).tokens == 64);
}

TEST_CASE("settings that cannot be followed are named") {
  const auto with = [](const char* model, const char* settings) {
    return load_model(model, fmt::format(R"({{"preprocessor_config.json": {}}})", settings).c_str()).status();
  };
  CHECK(fails_with(with("smolvlm", "null"), "preprocessor_config.json"));
  CHECK(fails_with(with("smolvlm", R"({"resample": 0})"), "resample must be a whole number from 1 to 3"));
  CHECK(fails_with(with("smolvlm", R"({"size": 512})"), "size must be an object with longest_edge"));
  CHECK(fails_with(with("smolvlm", R"({"image_std": [1, 0, 1]})"), "image_std must be above 0"));
  CHECK(fails_with(with("smolvlm", R"({"image_mean": [1, 1]})"), "image_mean must be one number or three"));
  CHECK(fails_with(with("smolvlm", R"({"do_rescale": "no"})"), "do_rescale must be true or false"));
  CHECK(fails_with(with("smolvlm", R"({"max_image_size": {"longest_edge": 8}})"), "max_image_size.longest_edge"));
  CHECK(fails_with(with("smolvlm", R"({"max_image_size": {"longest_edge": 256}})"), "image_seq_len must be 16"));
  CHECK(fails_with(with("qwen3-vl", R"({"patch_size": 14})"), "patch_size must be 16, as in config.json"));
  CHECK(fails_with(with("qwen3-vl", R"({"do_resize": false})"), "do_resize must be true"));
}

}  // namespace
}  // namespace dynamo::media
