#include "engine/model/native_vision.hpp"

#include <png.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <random>

#include "engine/model/native_executor.hpp"
#include "engine/model/tower_precision.hpp"
#include "engine/model/vision_tower.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/cpu/backend.hpp"
#include "tiny_model.hpp"

namespace dynamo::test {
namespace {

using task_list = std::vector<std::shared_ptr<encode_task>>;

std::string random_png(media::image_size size) {
  std::mt19937 random(size.width);
  std::vector<std::uint8_t> pixels(3 * size.width * size.height);
  std::ranges::generate(pixels, std::ref(random));
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(size.width),
                  .height = static_cast<png_uint_32>(size.height),
                  .format = PNG_FORMAT_RGB};
  png_alloc_size_t bytes = 2 * pixels.size() + 1000;
  std::string file(bytes, '\0');
  REQUIRE(png_image_write_to_memory(&image, file.data(), &bytes, 0, pixels.data(), 0, nullptr) != 0);
  return file.substr(0, bytes);
}

class vision_rig {
public:
  explicit vision_rig(const std::string& name) {
    const scratch_folder folder;
    tiny_model::named(name).save(folder);
    folder.write("preprocessor_config.json",
                 R"({"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 24}, "min_pixels": 36,
                     "max_pixels": 1000000})");
    weights = must(pack_in_memory(folder.path(), *must(make_cpu_backend({}))));
    processor_ = must(media::image_processor::load(folder.path()));
  }

  std::unique_ptr<vision_executor> make(int threads = 1) const {
    return must(make_native_vision(weights, {.threads = threads, .may_spin = false}));
  }

  std::shared_ptr<encode_task> task(int width, int height) const {
    const auto plan = must(processor_->plan({width, height}, 0, 0xFFFFFF));
    auto made = std::make_shared<encode_task>();
    made->image.set_recipe(plan.recipe);
    made->image.set_tokens(plan.tokens);
    made->file = std::make_shared<std::string>(random_png({width, height}));
    return made;
  }

  /// Straight from a tower, a grid at a time.
  std::vector<float> expected(const encode_task& task) const {
    const auto& config = *weights.config().vision;
    const auto patches = must(media::make_patches(*task.file, task.image.recipe()));
    const auto device = must(make_cpu_backend({.bf16_unit = must(choose_tower_precision(weights)).bf16_unit}));
    auto tower = must(vision_tower::make(weights, *device, 2048));
    std::vector<float> all;
    for (std::span values{patches.values}; const auto grid : patches.grids) {
      patch_batch batch;
      batch.add(config, grid, values.first(grid.height * grid.width * patches.patch_values));
      values = values.subspan(batch.values().size());
      std::ranges::copy(must(tower.encode(batch)), std::back_inserter(all));
    }
    return all;
  }

  packed_model weights;

private:
  std::shared_ptr<const media::image_processor> processor_;
};

/// Returns the tokens that it encoded.
int launch(vision_executor& device, const task_list& tasks, int most_tokens) {
  const auto total = [&] {
    int sum = 0;
    for (const auto& task : tasks)
      sum += task->done_tokens;
    return sum;
  };
  const int before = total();
  const auto done = std::make_shared<std::promise<absl::Status>>();
  auto future = done->get_future();
  device.launch(tasks, most_tokens, [done](absl::Status status) { done->set_value(std::move(status)); });
  REQUIRE(future.get().ok());
  return total() - before;
}

}  // namespace

TEST_CASE("an image's embeddings do not depend on how launches divide the work") {
  for (const auto* name : {"idefics3", "qwen3_vl"}) {
    const vision_rig rig{name};
    for (const int most_tokens : {1, 9, 30, 10'000}) {
      INFO(name << " by " << most_tokens);
      // For Qwen3-VL the third has more patches than the workspace that is kept.
      const task_list tasks{rig.task(30, 12), rig.task(7, 20), rig.task(120, 108), rig.task(18, 18)};
      const auto device = rig.make(1 + most_tokens % 3);
      while (!tasks.back()->is_over())
        REQUIRE(launch(*device, tasks, most_tokens) > 0);
      for (const auto& task : tasks) {
        CHECK(task->embeddings.size() == task->image.tokens() * device->info().embedding_width);
        CHECK((task->embeddings == rig.expected(*task)));
        CHECK(!task->state);
      }
    }
  }
}

TEST_CASE("a launch takes the whole tiles or images that fit, in order, and at least one") {
  const vision_rig tiled{"idefics3"};
  const task_list tiles{tiled.task(40, 40)};
  CHECK(launch(*tiled.make(), tiles, 1) == 4);
  CHECK(launch(*tiled.make(), tiles, 11) == 8);

  const vision_rig whole{"qwen3_vl"};
  const task_list images{whole.task(12, 12), whole.task(18, 12), whole.task(60, 60), whole.task(6, 6)};
  CHECK(launch(*whole.make(), images, 12) == 4 + 6);
  CHECK(!images[2]->state);
  CHECK(launch(*whole.make(), images, 12) == 100);
}

TEST_CASE("a bad image fails its own task alone") {
  const vision_rig rig{"qwen3_vl"};
  const task_list tasks{rig.task(12, 12), rig.task(12, 12), rig.task(12, 12),
                        rig.task(12, 12), rig.task(12, 12), vision_rig{"idefics3"}.task(12, 12),
                        rig.task(18, 12)};
  tasks[1]->file = std::make_shared<std::string>(tasks[1]->file->substr(0, 100));
  tasks[2]->image.set_tokens(5);
  tasks[3]->image.set_tokens(4'000'000'000);
  tasks[4]->image.set_recipe("nonsense");
  CHECK(launch(*rig.make(), tasks, 1000) == 4 + 6);
  CHECK(fails_with(tasks[1]->status, "PNG"));
  CHECK(fails_with(tasks[2]->status, "makes 4 tokens, but the prompt has room for 5"));
  CHECK(fails_with(tasks[3]->status, "has 4000000000 tokens"));
  CHECK(!tasks[4]->status.ok());
  CHECK(fails_with(tasks[5]->status, "has patches of 27 values, but the model takes 54"));
  for (const auto& good : {tasks.front(), tasks.back()})
    CHECK((good->embeddings == rig.expected(*good)));
}

TEST_CASE("a completion may launch again, and the executor's end waits for that") {
  const vision_rig rig{"idefics3"};
  const auto task = rig.task(40, 40);
  auto owner = rig.make();
  std::function<void(absl::Status)> next = [&, device = owner.get()](const absl::Status&) {
    if (!task->is_over())
      device->launch({task}, 1, next);
  };
  next({});
  owner.reset();
  CHECK(task->done_tokens == 17 * 4);
}

TEST_CASE("an encoder and a worker give one fingerprint, which tells the tower's arithmetic") {
  const vision_rig rig{"idefics3"};
  const auto fingerprint = [&] {
    const auto worker = must(make_native_executor(rig.weights, {.kv_cache_bytes = 1 << 20}, {}));
    CHECK(rig.make()->info().weights_fingerprint == worker->info().weights_fingerprint);
    return worker->info().weights_fingerprint;
  };
  CHECK((fingerprint() != rig.weights.fingerprint()) == !fastest_cpu_bf16_unit().empty());
  ::setenv("DYNAMO_TOWER_DTYPE", "f32", 1);
  CHECK(fingerprint() == rig.weights.fingerprint());
  ::setenv("DYNAMO_TOWER_DTYPE", "fast", 1);
  CHECK(fails_with(make_native_vision(rig.weights, {}).status(), "DYNAMO_TOWER_DTYPE must be auto or f32"));
  ::unsetenv("DYNAMO_TOWER_DTYPE");
  CHECK((vision_rig{"smollm2"}.make() == nullptr));
}

}  // namespace dynamo::test
