#include "actors/gateway/openai/jobs.hpp"

#include "actors/gateway/media/media_desk.hpp"

namespace dynamo::openai {
namespace {

/// Cancels a job when its client goes away.
class job_producer final : public http::producer {
public:
  job_producer(std::shared_ptr<const frontend_set> gateway, std::uint64_t id) : gateway_{std::move(gateway)}, id_{id} {}
  job_producer(const job_producer&) = delete;
  job_producer& operator=(const job_producer&) = delete;
  ~job_producer() override {
    gateway_->at_media_desk([id = id_](media_desk& desk) { desk.jobs.cancel(id); });
  }

  void set_paused(bool /*paused*/) override {}

private:
  std::shared_ptr<const frontend_set> gateway_;
  std::uint64_t id_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<tenant_seat>> seat_for_job(const visit& current, std::uint64_t prompt_tokens) {
  if (!current.payer)
    return std::unique_ptr<tenant_seat>{};
  return current.payer->seat({.kind = place_kind::job,
                              .capacity = current.frontends->catalog().settings.media().max_jobs(),
                              .prompt_tokens = prompt_tokens},
                             std::chrono::steady_clock::now());
}

void run_job(const visit& current, media_model model, pb::MediaOrder order,
             std::function<void(absl::StatusOr<pb::MediaOutcome>)> on_end) {
  const auto id = random_id();
  current.frontends->at_media_desk(
      [id, where = std::move(model), what = std::move(order), tell = std::move(on_end)](media_desk& desk) mutable {
        auto status = desk.admission;
        if (status.ok())
          status = desk.jobs.submit(id, std::move(where), std::move(what), {[](auto /*percent*/) {}, tell});
        if (!status.ok())
          tell(status);
      });
  current.client->follow(std::make_unique<job_producer>(current.frontends, id));
}

}  // namespace dynamo::openai
