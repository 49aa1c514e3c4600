#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>

#include "actors/gateway/frontend/frontend_set.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

inline pb::GatewaySettings gateway_settings() {
  pb::GatewaySettings options;
  options.set_host("127.0.0.1");
  options.set_overload_status(429);
  options.set_max_body_bytes(4 << 20);
  options.set_max_json_depth(64);
  options.set_max_choices(8);
  options.set_max_pin_ttl_ms(3'600'000);
  options.set_idle_timeout_ms(60'000);
  options.set_admin_key_env("DYNAMO_TEST_ADMIN_KEY");
  return options;
}

inline void add_node(pb::GraphSpec& spec, const std::string& after, const std::string& name, pb::Role role) {
  auto& node = *spec.add_nodes();
  node.set_name(name);
  node.set_kind(name);
  node.set_role(role);
  if (after.empty())
    return;
  auto& edge = *spec.add_edges();
  edge.set_from(after);
  edge.set_to(name);
}

/// Adds a model whose tokens are bytes and whose key is "key of NAME", with a decode node behind `router`.
inline void add_model(pb::GraphSpec& spec, const std::string& name, const std::string& node,
                      const std::string& router = "router") {
  auto& model = *spec.add_models();
  model.set_name(name);
  model.set_key("key of " + name);
  add_node(spec, router, node, pb::DECODE);
  spec.mutable_nodes()->rbegin()->set_model(model.key());
}

/// gateway -> router -> decode, for the model org/tiny.
inline pb::GraphSpec one_model_graph(const pb::GatewaySettings& options = gateway_settings()) {
  pb::GraphSpec spec;
  add_node(spec, "", "gateway", pb::GATEWAY);
  *spec.mutable_nodes(0)->mutable_gateway() = options;
  add_node(spec, "gateway", "router", pb::ROUTER);
  add_model(spec, "org/tiny", "decode");
  return spec;
}

/// A ready replica. A worker has the model org/tiny.
inline pb::Replica replica_of(replica_id id, const std::string& node, pb::Role role) {
  pb::Replica replica;
  replica.set_id(id);
  replica.set_node(node);
  replica.set_role(role);
  replica.set_state(pb::Replica::READY);
  replica.set_model(role == pb::PREFILL || role == pb::DECODE ? "key of org/tiny" : "");
  return replica;
}

/// Those of the graph's first node.
inline std::shared_ptr<const frontend_set> frontends_of(const pb::GraphSpec& spec, dispatcher& graph,
                                                        const frontend_set* previous = nullptr) {
  return std::make_shared<const frontend_set>(must(model_catalog::load(spec, spec.nodes(0), nullptr)), graph, previous);
}

/// One token for each byte, as `tokenizer::bytes` has them.
inline pb::SequenceUpdate tokens_of(std::string_view bytes, pb::Finish finish = pb::UNFINISHED) {
  pb::SequenceUpdate update;
  for (const unsigned char byte : bytes)
    update.add_tokens()->set_id(byte);
  update.set_finish(finish);
  return update;
}

inline pb::SequenceUpdate failure_of(absl::StatusCode code, const std::string& message) {
  auto update = tokens_of("", pb::FAILED);
  update.mutable_error()->set_code(static_cast<int>(code));
  update.mutable_error()->set_message(message);
  return update;
}

/// A graph that says what the test tells it to. Sequences are numbered in the order of their submission.
class scripted_dispatcher final : public dispatcher {
public:
  /// Every later sequence gets these updates before `submit` returns.
  void answer_with(std::vector<pb::SequenceUpdate> updates) {
    change([&] { script_ = std::move(updates); });
  }

  /// Every later `submit` returns this.
  void refuse_with(const absl::Status& refusal) {
    change([&] { refusal_ = refusal; });
  }

  /// Also works after a cancellation, like an update that was under way.
  void send(std::size_t number, const pb::SequenceUpdate& update) { await(number).on_update(update); }

  const pb::Sequence& sequence(std::size_t number) { return await(number).sequence; }
  const std::vector<std::shared_ptr<const std::string>>& image_files(std::size_t number) {
    return await(number).image_files;
  }
  const pb::Sequence& last_sequence() { return sequence(submitted() - 1); }

  /// Lets go of the observers, in the order in which they came.
  void forget_all() {
    change([&] {
      while (!entries_.empty())
        entries_.pop_front();
    });
  }

  std::size_t submitted() {
    const std::scoped_lock lock{mutex_};
    return entries_.size();
  }
  bool is_cancelled(std::size_t number) { return holds(cancelled_, sequence(number).id()); }
  bool is_paused(std::size_t number) { return holds(paused_, sequence(number).id()); }

  bool gets_cancelled(std::size_t number) {
    return eventually([&, id = sequence(number).id()] { return cancelled_.contains(id); });
  }
  bool gets_resumed(std::size_t number) {
    return eventually([&, id = sequence(number).id()] { return !paused_.contains(id); });
  }

  absl::Status submit(std::vector<submission> choices) override {
    std::vector<pb::SequenceUpdate> updates;
    absl::Status refusal;
    change([&] {
      refusal = refusal_;
      if (!refusal.ok())
        return;
      entries_.insert(entries_.end(), choices.begin(), choices.end());
      updates = script_;
    });
    for (const auto& choice : choices)
      for (const auto& update : updates)
        choice.on_update(update);
    return refusal;
  }
  void cancel(sequence_id id) override {
    change([&] { cancelled_.insert(id); });
  }
  void set_paused(sequence_id id, bool paused) override {
    change([&] { paused ? void(paused_.insert(id)) : void(paused_.erase(id)); });
  }
  absl::Status can_serve(const std::string& model) const override {
    return unserved.contains(model) ? absl::UnavailableError("no worker has the " + model) : absl::OkStatus();
  }
  void at_media_desk(std::function<void(media_desk&)> /*task*/) override {
    FAIL("a text model has asked for the media desk");
  }

  gateway_capacity capacity() const override { return {.max_sequences = 16}; }
  std::vector<planner_note> decisions() const override { return {}; }
  pb::Topology topology() const override { return replicas; }

  std::set<std::string> unserved;  ///< Keys of models.
  pb::Topology replicas;

private:
  void change(const std::function<void()>& action) {
    const std::scoped_lock lock{mutex_};
    action();
    changed_.notify_all();
  }

  bool eventually(const std::function<bool()>& condition) {
    std::unique_lock lock{mutex_};
    return changed_.wait_for(lock, std::chrono::seconds{30}, condition);
  }

  bool holds(const std::set<sequence_id>& ids, sequence_id id) {
    const std::scoped_lock lock{mutex_};
    return ids.contains(id);
  }

  const submission& await(std::size_t number) {
    REQUIRE(eventually([&] { return number < entries_.size(); }));
    const std::scoped_lock lock{mutex_};
    return entries_[number];
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<pb::SequenceUpdate> script_;
  absl::Status refusal_;
  std::deque<submission> entries_;
  std::set<sequence_id> cancelled_;
  std::set<sequence_id> paused_;
};

}  // namespace dynamo::test
