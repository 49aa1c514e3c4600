/// Images whose embeddings can be checked wherever they arrive. An image is a number, which is also its key, its file
/// and each of its embeddings' values. A prompt has that number before each of the image's tokens.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "engine/executor.hpp"
#include "engine/sim/sim_engine.hpp"
#include "engine/vision_executor.hpp"
#include "support/environment.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {

inline constexpr token_id picture_token = 60000;
inline constexpr int picture_tokens = 6;
inline constexpr int picture_width = 4;
inline constexpr std::size_t picture_bytes = sizeof(float) * picture_tokens * picture_width;
inline constexpr int broken_picture = 13;

inline pb::Sequence picture_sequence(sequence_id id, std::vector<token_id> prompt, const std::vector<int>& pictures) {
  for (const int picture : pictures)
    for (int row = 0; row < picture_tokens; ++row)
      prompt.insert(prompt.end(), {picture, picture_token});
  prompt.insert(prompt.end(), 6, 1);
  auto sequence = make_sequence(id, prompt, static_cast<int>(prompt.size()) + 1);
  sequence.set_image_token(picture_token);
  for (const int picture : pictures) {
    auto& image = *sequence.add_images();
    image.set_key(std::to_string(picture));
    image.set_tokens(picture_tokens);
  }
  return sequence;
}

/// Takes `pace` over each image, and lists those that it has begun.
class scripted_tower final : public vision_executor {
public:
  static constexpr std::chrono::milliseconds pace{50};

  scripted_tower(const executor_info& model, sim_timer timer, std::vector<int>& begun)
      : info_{model.weights_fingerprint, 4 * picture_tokens, picture_width, "scripted", picture_tokens / 3},
        timer_{std::move(timer)},
        begun_{begun} {}

  const vision_info& info() const override { return info_; }

  void launch(std::vector<std::shared_ptr<encode_task>> tasks, int /*most_tokens*/, completion done) override {
    for (const auto& task : tasks) {
      const int picture = begun_.emplace_back(std::stoi(*task->file));
      if (picture == broken_picture) {
        task->status = invalid("is broken");
        continue;
      }
      task->done_tokens = picture_tokens;
      task->embeddings.assign(picture_bytes / sizeof(float), static_cast<float>(picture));
    }
    timer_(pace * std::ssize(tasks), [done = std::move(done)] { done(absl::OkStatus()); });
  }

private:
  vision_info info_;
  sim_timer timer_;
  std::vector<int>& begun_;
};

/// Fails the test if a prompt's image token is computed without its own image's embedding.
class seeing_executor final : public executor {
public:
  explicit seeing_executor(std::unique_ptr<executor> inner) : inner_{std::move(inner)}, info_{inner_->info()} {
    info_.embedding_width = picture_width;
  }

  const executor_info& info() const override { return info_; }
  std::span<std::byte> kv_memory() override { return inner_->kv_memory(); }

  void launch(const batch_plan& plan, completion done) override {
    std::size_t rows = 0;
    for (const auto& chunk : plan.sequences) {
      const auto tokens = std::span{plan.tokens}.subspan(chunk.first_token);
      for (int at = 0; at < std::min(chunk.token_count, chunk.prompt_tokens - chunk.first_position); ++at) {
        if (tokens[at] != picture_token)
          continue;
        REQUIRE(++rows * picture_width <= plan.embeddings.size());
        const auto row = std::span{plan.embeddings}.subspan((rows - 1) * picture_width, picture_width);
        CHECK(std::ranges::count(row, at > 0 ? static_cast<float>(tokens[at - 1]) : row[0]) == picture_width);
      }
    }
    CHECK(rows * picture_width == plan.embeddings.size());
    inner_->launch(plan, std::move(done));
  }

private:
  std::unique_ptr<executor> inner_;
  executor_info info_;
};

}  // namespace dynamo::test
