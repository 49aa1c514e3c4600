#include "engine/scheduler/prompt_images.hpp"

#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "support/environment.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {
namespace {

using axes = std::vector<std::vector<std::int32_t>>;

axes planned_axes(const pb::Sequence& sequence, int chunk) {
  prompt_images images{sequence};
  for (int index = 0; index < sequence.images_size(); ++index)
    images.supply(index, {}, {});
  axes all(3);
  for (int first = 0; first < sequence.prompt_size(); first += chunk) {
    batch_plan plan;
    plan.sequences.push_back({.token_count = std::min(chunk, sequence.prompt_size() - first), .first_position = first});
    images.add_to(plan);
    complete_axes(plan);
    for (std::size_t axis = 0; const auto* part : {&plan.positions, &plan.heights, &plan.widths})
      std::ranges::copy(*part, std::back_inserter(all[axis++]));
  }
  return all;
}

TEST_CASE("a prompt's positions on three axes are those of transformers, however it is chunked") {
  const json expected(must(read_json_object(source_path("tests/data/logits/tiny_vision_models.json"))));
  int checked = 0;
  for (const auto& model : expected["models"]) {
    if (!model.contains("axes"))
      continue;
    auto sequence = make_sequence(1, model["tokens"].get<std::vector<token_id>>());
    sequence.set_image_token(expected["image_token"]);
    for (const auto& patches : model["grids"]) {
      auto& image = *sequence.add_images();
      image.set_grid_height(patches[0].get<std::uint32_t>() / 2);
      image.set_grid_width(patches[1].get<std::uint32_t>() / 2);
      image.set_tokens(image.grid_height() * image.grid_width());
    }
    for (const int chunk : {1, 5, 64})
      CHECK((planned_axes(sequence, chunk) == model["axes"].get<axes>()));
    ++checked;
  }
  CHECK(checked == 2);
}

}  // namespace
}  // namespace dynamo::test
