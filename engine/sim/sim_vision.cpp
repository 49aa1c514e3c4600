#include "engine/sim/sim_vision.hpp"

#include <utility>

namespace dynamo {
namespace {

constexpr int batch_tokens = 1024;

class sim_vision final : public vision_executor {
public:
  sim_vision(vision_info info, double tokens_a_second, sim_timer timer)
      : info_{std::move(info)}, rate_{tokens_a_second}, timer_{std::move(timer)} {}

  const vision_info& info() const override { return info_; }

  void launch(std::vector<std::shared_ptr<encode_task>> tasks, int most_tokens, completion done) override {
    std::int64_t tokens = 0;
    for (const auto& task : tasks) {
      if (tokens > 0 && tokens + task->image.tokens() > most_tokens)
        break;
      task->done_tokens = static_cast<int>(task->image.tokens());
      tokens += task->done_tokens;
    }
    timer_(from_seconds(static_cast<double>(tokens) / rate_), [done = std::move(done)] { done(absl::OkStatus()); });
  }

private:
  vision_info info_;
  double rate_;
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
                                      rate, std::move(timer));
}

}  // namespace dynamo
