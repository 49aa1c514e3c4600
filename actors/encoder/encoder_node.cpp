#include "actors/encoder/encoder_node.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "actors/encoder/embedding_messages.hpp"
#include "actors/encoder/encode_service.hpp"
#include "actors/lifecycle.hpp"
#include "actors/load_reporter.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

/// Well within the shortest `kv_lease`.
constexpr std::chrono::milliseconds tick_period{100};

pb::StepCosts costs_of(const pb::EncoderLoad& load) {
  pb::StepCosts costs;
  if (load.encoded_tokens() > 0) {
    costs.set_prompt_token(load.encode_seconds() / static_cast<double>(load.encoded_tokens()));
    costs.set_has_steps(true);
    costs.set_has_prompts(true);
  }
  return costs;
}

/// Each want is leased: if its worker falls silent it is dropped, and the worker learns that what it read does not
/// count.
class encoder_node final : public node<pb::ToWorker> {
public:
  encoder_node(std::shared_ptr<node_context> context, const pb::WorkerSettings& settings,
               std::unique_ptr<hosted_tower> tower, std::unique_ptr<bulk_transport> transport)
      : context_{std::move(context)},
        lease_{settings.kv_lease_ms()},
        life_{*context_},
        gateways_{*context_},
        service_{*context_, settings, std::move(tower),
                 [this](std::function<void()> task) {
                   context_->post([this, task = std::move(task)] {
                     task();
                     advance();
                   });
                 }},
        transport_{std::move(transport)} {}

  void describe(pb::Replica& record) const {
    auto& format = *record.mutable_kv_format();
    format.set_weights(service_.info().weights_fingerprint);
    format.set_dtype("f32");
    format.set_layout("embeddings");
    service_.queue().describe(*record.mutable_load()->mutable_encoder());
  }

  void on_topology() override {
    const auto& members = context_->members();
    const auto has_left = [&](replica_id id) { return !members.has(id); };
    for (auto next = leases_.begin(); next != leases_.end();)
      if (const auto id = next++->first; has_left(id.first))
        close(id, absl::AbortedError("the worker has left"));
    for (const auto reader : readers_)
      if (has_left(reader))
        transport_->remove_reader(reader);
    std::erase_if(readers_, has_left);
    std::erase_if(cleared_by_, has_left);
    std::erase_if(told_tokens_, [&](const auto& entry) { return has_left(entry.first); });
    service_.on_topology();
    gateways_.on_topology();
    life_.on_topology();
    advance();
  }

  void receive(pb::ToWorker& message) override {
    const auto from = message.header().from();
    if (message.has_image_file())
      service_.on_file(from, *message.mutable_image_file());
    else if (message.has_cleared())
      cleared_by_.insert(from);
    else if (pb::EmbeddingMessage body; message.has_embeddings() && body.ParseFromString(message.embeddings()))
      serve(from, body);
    advance();
  }

private:
  struct lease {
    time_point opened;
    time_point expires;
  };

  void serve(replica_id worker, const pb::EmbeddingMessage& message) {
    const auto now = context_->now();
    if (message.has_want()) {
      const auto& wanted = message.want();
      const want_id id{worker, wanted.id()};
      leases_[id] = {now, now + lease_};
      load_.set_requests(load_.requests() + 1);
      arrivals_[wanted.router()].add_arrived(wanted.sequence());
      if (is_leaving())
        close(id, absl::UnavailableError("the last encoder is draining"));
      else
        service_.want(worker, wanted);
    } else if (const want_id id{worker, message.done()}; message.has_done() && leases_.contains(id)) {
      close(id, service_.queue().is_ready(id) ? absl::OkStatus() : absl::CancelledError("it is not wanted"));
    }
    for (const auto number : message.renew().ids())
      if (const auto found = leases_.find({worker, number}); found != leases_.end())
        found->second.expires = now + lease_;
  }

  /// No gateway needs it any more, so it only finishes what it has.
  bool is_leaving() const {
    return life_.draining() &&
           std::ranges::all_of(context_->members().with_role(pb::GATEWAY),
                               [this](const pb::Replica* gateway) { return cleared_by_.contains(gateway->id()); });
  }

  void close(const want_id& id, const absl::Status& outcome) {
    const auto entry = leases_.extract(id);
    if (!entry)
      return;
    service_.queue().drop(id);
    load_.set_finished_requests(load_.finished_requests() + 1);
    load_.set_request_seconds(load_.request_seconds() + to_seconds(context_->now() - entry.mapped().opened));
    load_.set_errors(load_.errors() + (absl::IsInvalidArgument(outcome) ? 1 : 0));
    tell_of_embeddings(*context_, id.first, [&](auto& message) {
      message.mutable_closed()->set_id(id.second);
      *message.mutable_closed()->mutable_error() = to_proto(outcome);
    });
  }

  absl::Status greet(replica_id worker) {
    if (readers_.contains(worker))
      return absl::OkStatus();
    DYNAMO_ASSIGN_OR_RETURN(const auto memory, transport_->add_reader(worker));
    readers_.insert(worker);
    tell_of_embeddings(*context_, worker, [&](auto& message) { *message.mutable_hello() = memory; });
    return absl::OkStatus();
  }

  void pass_on(const encode_news& news) {
    const auto worker = news.id.first;
    if (news.what == encode_news::kind::started) {
      tell_of_embeddings(*context_, worker, [&](auto& message) { message.set_started(news.id.second); });
    } else if (news.what == encode_news::kind::refused) {
      close(news.id, news.cause);
    } else if (const auto status = greet(worker); !status.ok()) {
      close(news.id, absl::InternalError(status.message()));
    } else {
      tell_of_embeddings(*context_, worker, [&](auto& message) {
        auto& offer = *message.mutable_offer();
        offer.set_id(news.id.second);
        offer.set_was_cached(news.was_cached);
        for (const auto& each : service_.queue().extents_of(news.id)) {
          auto& added = *offer.add_extents();
          added.set_offset(each.offset);
          added.set_bytes(each.bytes);
        }
      });
    }
  }

  void tick() {
    tick_due_ = false;
    std::map<replica_id, pb::EmbeddingRenew> renewals;
    for (auto next = leases_.begin(); next != leases_.end();) {
      const auto [id, held] = *next++;
      if (held.expires > context_->now()) {
        renewals[id.first].add_ids(id.second);
        continue;
      }
      spdlog::warn("worker {} has let the lease on an image's embeddings lapse", id.first);
      close(id, absl::AbortedError("the lease has lapsed"));
    }
    for (const auto& entry : renewals)
      tell_of_embeddings(*context_, entry.first, [&](auto& message) { *message.mutable_renew() = entry.second; });
    advance();
  }

  void report() {
    const auto tokens = service_.queue().queued_tokens();
    service_.queue().describe(*load_.mutable_encoder());
    auto arrivals = std::exchange(arrivals_, {});
    for (const auto role : {pb::ROUTER, pb::PLANNER}) {
      for (const auto* listener : context_->members().with_role(role)) {
        const auto id = listener->id();
        if (std::exchange(told_tokens_[id], tokens) == tokens && !arrivals.contains(id))
          continue;
        arrivals[id].mutable_backlog()->set_prompt_tokens(tokens);
        *arrivals[id].mutable_costs() = costs_of(load_.encoder());
        tell<pb::ToRouter>(*context_, id, [&](auto& message) { message.mutable_status()->Swap(&arrivals[id]); });
      }
    }
    load_.set_active_requests(leases_.size());
    gateways_.send(load_);
  }

  /// Follows every event.
  void advance() {
    service_.ask_for_files();
    service_.launch(service_.info().batch_tokens);
    report();  // First, so that a client who has its answer finds it counted.
    if (const auto news = service_.queue().take_news(); !news.empty()) {
      for (const auto& each : news)
        pass_on(each);
      advance();
      return;
    }
    if (leases_.empty() && is_leaving())
      for (const auto gateway : cleared_by_)
        life_.on_cleared(gateway);
    if (!leases_.empty() && !std::exchange(tick_due_, true))
      context_->post_after(tick_period, [this] { tick(); });
  }

  std::shared_ptr<node_context> context_;
  std::chrono::milliseconds lease_;
  lifecycle life_;
  load_reporter gateways_;
  encode_service service_;
  std::unique_ptr<bulk_transport> transport_;  // Ends before the cache that it lets others read.
  std::map<want_id, lease> leases_;
  std::set<replica_id> readers_;
  std::set<replica_id> cleared_by_;
  std::map<replica_id, pb::WorkerStatus> arrivals_;  // By router.
  std::map<replica_id, std::uint64_t> told_tokens_;
  pb::Load load_;
  bool tick_due_ = false;
};

}  // namespace

absl::StatusOr<std::shared_ptr<node<pb::ToWorker>>> make_encoder(std::shared_ptr<node_context> context,
                                                                 const pb::WorkerSettings& settings,
                                                                 encoder_hardware hardware, pb::Replica& record) {
  DYNAMO_ASSIGN_OR_RETURN(auto tower, hosted_tower::make(std::move(hardware.device), settings, hardware.holds_values));
  DYNAMO_ASSIGN_OR_RETURN(auto transport, hardware.make_transport(tower->queue.cache().memory()));
  auto made = std::make_shared<encoder_node>(std::move(context), settings, std::move(tower), std::move(transport));
  made->describe(record);
  return made;
}

}  // namespace dynamo
