#include "actors/weights/weights_node.hpp"

#include <optional>
#include <thread>
#include <utility>

#include "actors/weights/held_context.hpp"
#include "actors/weights/weights_search.hpp"
#include "actors/weights/weights_stream.hpp"
#include "base/log.hpp"
#include "base/units.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::milliseconds tick_period{50};

std::string_view describe(pb::Replica::Weights source) {
  if (source == pb::Replica::FROM_SNAPSHOT)
    return "a snapshot";
  return source == pb::Replica::FROM_PEER ? "a peer" : "storage";
}

class weights_node final : public node<pb::ToWorker> {
public:
  weights_node(std::shared_ptr<node_context> context, model_store store, weights_settings settings)
      : context_{std::move(context)},
        workers_context_{std::make_shared<held_context>(context_)},
        settings_{std::move(settings)},
        began_{context_->now()},
        store_{std::make_unique<model_store>(std::move(store))} {}
  weights_node(const weights_node&) = delete;
  weights_node& operator=(const weights_node&) = delete;
  ~weights_node() override { workers_context_->discard(); }

  absl::Status start(pb::Replica& record) {
    auto weights = store_->restore();
    if (!weights && settings_.seeks) {
      const auto wanted = store_->wanted();
      search_.emplace(context_->id(), settings_.model, wanted, began_);
      record.set_model(settings_.model);
      record.set_weights_key(wanted.SerializeAsString());
      return absl::OkStatus();
    }
    if (!weights) {
      DYNAMO_ASSIGN_OR_RETURN(weights, store_->load({}));
    }
    DYNAMO_RETURN_IF_ERROR(build(*std::move(weights)));
    record = adopt();
    return absl::OkStatus();
  }

  void on_topology() override {
    const auto& members = context_->members();
    if (reader_ && find_weights_partner(members, reader_->peer()) == nullptr)
      reader_->fail(absl::UnavailableError("it has left the graph"));
    if (source_)
      source_->on_topology();
    look();
    if (!worker_ || !members.has(context_->id()))
      return;
    if (!std::exchange(serving_, true))
      workers_context_->release();
    worker_->on_topology();
  }

  void receive(pb::ToWorker& message) override {
    const auto from = message.header().from();
    if (message.has_weights_ask()) {
      if (source_)
        source_->on_ask(from, message.weights_ask());
    } else if (message.has_weights_done()) {
      if (source_)
        source_->on_done(from);
    } else if (message.has_weights_offer()) {
      if (reader_ && reader_->peer() == from)
        reader_->on_offer(message.weights_offer());
    } else if (serving_) {
      worker_->receive(message);
    }
  }

private:
  void look() {
    if (!search_ || working_)
      return;
    auto next = search_->next(context_->members(), context_->now());
    if (next.what == weights_search::step::kind::ask) {
      ask(next.peer, std::move(next.key));
    } else if (next.what == weights_search::step::kind::load) {
      if (next.passed_over)
        log(spdlog::level::info,
            "takes no weights from its peers, since theirs are from other files or for another CPU");
      work([this](const std::stop_token& stop) { return store_->load(stop); });
    } else if (!std::exchange(tick_due_, true)) {
      context_->post_after(tick_period, [this] {
        tick_due_ = false;
        look();
      });
    }
  }

  void ask(replica_id peer, pb::WeightsKey key) {
    reader_ = std::make_shared<weights_reader>(peer, settings_.host, settings_.timeout);
    work([this, peer, reader = reader_, key = std::move(key)](const std::stop_token& stop) {
      // Not before it is this replica's turn, and not at all if another on this host has brought the weights.
      const auto fetch = [&](snapshot_draft& draft) {
        context_->post([this, peer, bytes = key.SerializeAsString()] {
          tell<pb::ToWorker>(*context_, peer, [&](auto& message) { message.set_weights_ask(bytes); });
        });
        auto status = reader->fetch(draft, stop);
        context_->post([this, peer] {
          tell<pb::ToWorker>(*context_, peer, [](auto& message) { message.set_weights_done(true); });
        });
        return status;
      };
      return store_->receive(key, fetch, stop);
    });
  }

  /// Gets the weights and builds the worker on a thread, while the actor goes on.
  void work(std::function<absl::StatusOr<held_weights>(const std::stop_token&)> get) {
    working_ = true;
    thread_ = std::jthread{[this, get = std::move(get)](const std::stop_token& stop) {
      bool got = false;
      absl::Status status;
      try {
        auto weights = get(stop);
        got = weights.ok();
        status = got ? build(*std::move(weights)) : weights.status();
      } catch (const std::exception& thrown) {
        status = absl::InternalError(thrown.what());
      }
      context_->post([this, got, status] { finish_work(got, status); });
    }};
  }

  void finish_work(bool got_weights, const absl::Status& status) {
    working_ = false;
    const bool busy = reader_ && reader_->found_busy();
    const auto peer = reader_ ? std::exchange(reader_, nullptr)->peer() : 0;
    if (status.ok()) {
      settings_.announce(adopt(peer));
    } else if (got_weights || (peer == 0 && !has_source())) {
      search_.reset();
      context_->report_failure(status);
    } else if (search_) {
      if (!busy)
        log(spdlog::level::warn,
            peer == 0 ? "cannot load its weights" : fmt::format("cannot get its weights from worker {}", peer), status);
      search_->on_failed(peer, busy, context_->now());
      look();
    }
  }

  /// One may have appeared while a download was failing.
  bool has_source() {
    return search_ && search_->next(context_->members(), context_->now()).what == weights_search::step::kind::ask;
  }

  absl::Status build(held_weights weights) {
    DYNAMO_ASSIGN_OR_RETURN(built_, settings_.build(weights, workers_context_));
    weights_ = std::move(weights);
    store_.reset();
    return absl::OkStatus();
  }

  pb::Replica adopt(replica_id peer = 0) {
    search_.reset();
    worker_ = std::move(built_.logic);
    built_.record.set_weights(weights_.source);
    if (settings_.gives) {
      built_.record.set_weights_key(weights_.key.SerializeAsString());
      source_.emplace(*context_, weights_.model->image(), built_.record.weights_key(), settings_.host);
    }
    const bool streamed = peer != 0 && weights_.source == pb::Replica::FROM_PEER;
    log(spdlog::level::info,
        fmt::format("has loaded {} of weights from {}{} in {:.0f}ms",
                    format_bytes(weights_.model->image().payload.size()), describe(weights_.source),
                    streamed ? fmt::format(", worker {},", peer) : "", to_milliseconds(context_->now() - began_)));
    return std::move(built_.record);
  }

  void log(spdlog::level::level_enum level, std::string_view news, const absl::Status& cause = {}) const {
    const auto line = fmt::format("{} {} {}", settings_.name, context_->id(), news);
    if (cause.ok())
      log_event(level, line, std::span<const log_field>{});
    else
      log_event(level, line, {{"cause", message_of(cause)}});
  }

  const std::shared_ptr<node_context> context_;
  const std::shared_ptr<held_context> workers_context_;
  const weights_settings settings_;
  const time_point began_;

  // These three belong to the thread while it works.
  std::unique_ptr<model_store> store_;
  held_weights weights_;
  built_worker built_;

  std::optional<weights_search> search_;
  std::shared_ptr<weights_reader> reader_;
  std::optional<weights_source> source_;
  std::shared_ptr<node<pb::ToWorker>> worker_;
  bool working_ = false;
  bool tick_due_ = false;
  bool serving_ = false;
  std::jthread thread_;  // Last, so that it ends before anything that it uses.
};

}  // namespace

absl::StatusOr<std::shared_ptr<node<pb::ToWorker>>> start_with_weights(std::shared_ptr<node_context> context,
                                                                       model_store store, weights_settings settings,
                                                                       pb::Replica& record) {
  auto made = std::make_shared<weights_node>(std::move(context), std::move(store), std::move(settings));
  DYNAMO_RETURN_IF_ERROR(made->start(record));
  return made;
}

}  // namespace dynamo
