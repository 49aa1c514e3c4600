#include "actors/diffusion/diffusion_node.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <utility>

#include "actors/diffusion/backlog_teller.hpp"
#include "actors/diffusion/diffusion_server.hpp"
#include "actors/diffusion/media_messages.hpp"
#include "actors/lifecycle.hpp"
#include "actors/load_reporter.hpp"
#include "transport/error.hpp"

namespace dynamo::external {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_video_bytes = std::size_t{512} << 20U;

/// How often a job's connection may break while its server is sound.
constexpr int max_breaks = 3;

class diffusion_node final : public node<pb::ToWorker>, engine_link::owner {
public:
  explicit diffusion_node(front_setup setup)
      : context_{setup.context},
        settings_{setup.node.worker()},
        server_{settings_.engine()},
        link_{std::move(setup), server_, *this},
        life_{*context_},
        gateways_{*context_} {}

  absl::Status start() { return link_.start(); }

  void on_topology() override {
    const auto& members = context_->members();
    for (auto next = jobs_.begin(); next != jobs_.end();)
      if (auto& each = *next++; !members.has(each.gateway))
        cancel(each.order.id());
    gateways_.on_topology();
    life_.on_topology();
    advance();
  }

  void receive(pb::ToWorker& envelope) override {
    pb::MediaMessage message;
    if (envelope.has_cleared())
      life_.on_cleared(envelope.header().from());
    if (!message.ParseFromString(envelope.media()))
      return;
    if (message.has_order()) {
      jobs_.push_back({.gateway = envelope.header().from(), .order = std::move(*message.mutable_order())});
      load_.set_requests(load_.requests() + 1);
    } else if (message.has_cancel()) {
      cancel(message.cancel());
    }
    advance();
  }

private:
  struct job {
    replica_id gateway = 0;  // 0 once it is cancelled.
    pb::MediaOrder order;
    std::optional<time_point> started;
    std::string remote_path;
    std::uint32_t percent = 0;
    int breaks = 0;
    web::call exchange;
  };

  using step = void (diffusion_node::*)(job&, web::reply&);

  void on_found(pb::Replica& record) override { record.set_max_batch(settings_.max_batch()); }

  void on_tick() override {
    const std::chrono::milliseconds limit{settings_.external().job_timeout_ms()};
    const auto late = std::ranges::find_if(
        jobs_, [&](const job& each) { return each.started && context_->now() - *each.started > limit; });
    if (late == jobs_.end())
      return;
    const auto cause = make_error(absl::StatusCode::kDeadlineExceeded,
                                  "has not finished a job within {}ms (the node's job_timeout)", limit.count());
    fail(*late, cause);
    link_.lose(cause);
  }

  void advance() override {
    if (link_.is_lost())
      return;
    // Those that run are the first, and one that ends at once makes room for the next.
    while (true) {
      const auto next = std::ranges::find_if(jobs_, [](const job& each) { return !each.started; });
      if (next == jobs_.end() || std::distance(jobs_.begin(), next) >= settings_.max_batch())
        break;
      begin(*next);
    }
    load_.set_active_requests(jobs_.size());
    gateways_.send(load_);
    backlogs_.tell_all(*context_, jobs_);
  }

  void begin(job& next) {
    next.started = context_->now();
    auto request = server_.request_for(next.order, link_.facts());
    if (!request.ok())
      return finish(next, request.status());
    tell_progress(next);
    ask(next, *std::move(request), next.order.is_video() ? &diffusion_node::on_video : &diffusion_node::on_images);
  }

  void ask(job& about, web::request what, step on_reply) {
    about.exchange =
        link_.fetch(std::move(what), [this, &about, on_reply](web::reply& reply) { (this->*on_reply)(about, reply); });
  }

  /// For what runs later, when the job may have gone.
  std::function<void()> with(const job& about, std::function<void(job&)> task) {
    return [this, id = about.order.id(), task = std::move(task)] {
      if (auto* found = find(id))
        task(*found);
    };
  }

  job* find(std::uint64_t id) {
    const auto found = std::ranges::find(jobs_, id, [](const job& each) { return each.order.id(); });
    return found == jobs_.end() ? nullptr : &*found;
  }

  void on_images(job& about, web::reply& reply) {
    if (!reply.is_good())
      return on_failure(about, reply);
    auto files = diffusion_server::read_images(reply.body, about.order.images());
    if (!files.ok())
      return absl::IsDataLoss(files.status()) ? link_.lose(files.status()) : fail(about, files.status());
    finish(about, absl::OkStatus(), *std::move(files));
  }

  void on_video(job& about, web::reply& reply) {
    const auto video = diffusion_server::read_video(reply.body);
    // vLLM-Omni shows a job that has failed with an HTTP error.
    if (!reply.is_good() && (!video.ok() || video->status != pb::Video::FAILED))
      return on_failure(about, reply);
    if (!video.ok())
      return link_.lose(video.status());
    about.remote_path = "/v1/videos/" + video->id;
    about.order.clear_reference();
    if (about.gateway == 0)
      return finish(about, absl::CancelledError());
    if (video->status == pb::Video::FAILED)
      return link_.check(with(
          about, [this, why = video->failure](job& same) { fail(same, absl::InternalError("has failed: " + why)); }));
    if (video->status == pb::Video::COMPLETED)
      return ask(about, {.url = about.remote_path + "/content", .max_bytes = max_video_bytes},
                 &diffusion_node::on_content);
    about.breaks = 0;
    if (std::exchange(about.percent, video->percent) != video->percent)
      tell_progress(about);
    poll_later(about);
  }

  void poll_later(job& about) {
    const auto wait = std::clamp<time_point::duration>((context_->now() - *about.started) / 10, 50ms, 1s);
    link_.post_after(wait, with(about, [this](job& same) {
                       ask(same, link_.brief("GET", same.remote_path), &diffusion_node::on_video);
                     }));
  }

  void on_content(job& about, web::reply& reply) {
    if (!reply.is_good())
      return on_failure(about, reply);
    if (format_of_file(reply.body) != "mp4")
      return link_.lose(absl::DataLossError("sends a video that is no MP4 file"));
    std::vector<std::string> files;
    files.push_back(std::move(reply.body));
    finish(about, absl::OkStatus(), std::move(files));
  }

  void on_failure(job& about, const web::reply& reply) {
    auto cause = failure_of(reply);
    if (absl::IsInvalidArgument(cause))
      return fail(about, cause);
    const bool has_begun = !about.remote_path.empty();
    if (has_begun && reply.status == 404)
      cause = absl::UnavailableError("has forgotten the job");
    const bool may_go_on =
        has_begun && (!reply.outcome.ok() || reply.status >= 500 || reply.status == 429) && ++about.breaks < max_breaks;
    link_.check(with(about, [this, cause, may_go_on](job& same) { may_go_on ? poll_later(same) : fail(same, cause); }));
  }

  void tell_progress(const job& about) {
    tell_media<pb::ToGateway>(*context_, about.gateway, [&](auto& message) {
      message.mutable_progress()->set_id(about.order.id());
      message.mutable_progress()->set_percent(about.percent);
    });
  }

  /// A video whose id is not known yet cannot be deleted until it is.
  void cancel(std::uint64_t id) {
    auto* found = find(id);
    if (found == nullptr)
      return;
    found->gateway = 0;
    if (!found->order.is_video() || !found->remote_path.empty() || !found->exchange.is_running())
      finish(*found, absl::CancelledError());
  }

  void fail(job& about, const absl::Status& cause) { finish(about, {cause.code(), "the engine " + message_of(cause)}); }

  void finish(job& about, const absl::Status& outcome, std::vector<std::string> files = {}) {
    if (!about.remote_path.empty())
      link_.send(link_.brief("DELETE", about.remote_path));
    tell_media<pb::ToGateway>(*context_, about.gateway, [&](auto& message) {
      auto& news = *message.mutable_outcome();
      news.set_id(about.order.id());
      *news.mutable_error() = to_proto(outcome);
      for (auto& file : files)
        news.add_files(std::move(file));
    });
    load_.set_errors(load_.errors() + (outcome.ok() || absl::IsCancelled(outcome) ? 0 : 1));
    load_.set_finished_requests(load_.finished_requests() + 1);
    load_.set_request_seconds(load_.request_seconds() +
                              to_seconds(context_->now() - about.started.value_or(context_->now())));
    jobs_.remove_if([gone = &about](const job& each) { return &each == gone; });
  }

  std::shared_ptr<node_context> context_;
  pb::WorkerSettings settings_;
  diffusion_server server_;
  engine_link link_;
  lifecycle life_;
  load_reporter gateways_;
  pb::Load load_;
  std::list<job> jobs_;
  backlog_teller backlogs_;
};

}  // namespace

absl::StatusOr<any_node> make_diffusion_node(front_setup setup) {
  auto made = std::make_shared<diffusion_node>(std::move(setup));
  DYNAMO_RETURN_IF_ERROR(made->start());
  return made;
}

}  // namespace dynamo::external
