#include "engine/sim/sim_vision.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {
namespace {

constexpr int batch_tokens = 1024;

class sim_vision final : public vision_executor {
public:
  sim_vision(vision_info info, double tokens_a_second, int tile_tokens, sim_timer timer)
      : info_{std::move(info)}, rate_{tokens_a_second}, tile_tokens_{tile_tokens}, timer_{std::move(timer)} {}

  const vision_info& info() const override { return info_; }

  void launch(std::vector<std::shared_ptr<encode_task>> tasks, int most_tokens, completion done) override {
    std::int64_t tokens = 0;
    for (const auto& task : tasks) {
      while (!task->is_over()) {
        const int left = static_cast<int>(task->image.tokens()) - task->done_tokens;
        const int piece = tile_tokens_ > 0 ? std::min(tile_tokens_, left) : left;
        if (tokens > 0 && tokens + piece > most_tokens)
          break;
        task->done_tokens += piece;
        tokens += piece;
      }
      if (!task->is_over())
        break;
    }
    timer_(from_seconds(static_cast<double>(tokens) / rate_), [done = std::move(done)] { done(absl::OkStatus()); });
  }

private:
  vision_info info_;
  double rate_;
  int tile_tokens_;
  sim_timer timer_;
};

}  // namespace

std::unique_ptr<vision_executor> make_sim_vision(const worker_timing& timing, sim_timer timer) {
  const double rate = 1 / timing.image_token_seconds;
  return std::make_unique<sim_vision>(vision_info{.weights_fingerprint = sim_fingerprint(timing),
                                                  .context_length = timing.context_length,
                                                  .embedding_width = timing.embedding_width,
                                                  .device = fmt::format("sim, {:.0f} image tokens a second", rate),
                                                  .batch_tokens = batch_tokens},
                                      rate, timing.tile_tokens, std::move(timer));
}

}  // namespace dynamo
