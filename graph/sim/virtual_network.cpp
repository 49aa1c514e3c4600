#include "graph/sim/virtual_network.hpp"

#include <utility>

#include "transport/error.hpp"

namespace dynamo::sim {

class virtual_network::endpoint final : public node_context {
public:
  endpoint(virtual_network& network, replica_id id) : network_{network}, id_{id} {}

  replica_id id() const override { return id_; }
  time_point now() const override { return network_.clock_.now(); }
  sequence_id fresh_id() override { return ++network_.last_id_; }
  const topology& members() const override { return members_; }

  void send(replica_id to, pb::ToGateway message) override { enqueue(to, message); }
  void send(replica_id to, pb::ToRouter message) override { enqueue(to, message); }
  void send(replica_id to, pb::ToWorker message) override { enqueue(to, message); }

  void post(std::function<void()> task) override {
    if (!ended_)
      network_.queued_.push_back({this, std::move(task)});
  }

  void post_after(time_point::duration delay, std::function<void()> task) override {
    network_.clock_.after(delay, std::move(task), &ended_);
  }

  void report_ready() override {
    report([](auto& event) { event.set_ready(true); });
  }

  void report_drained() override {
    report([](auto& event) { event.set_drained(true); });
  }

  void report_failure(const absl::Status& cause) override {
    report([&](auto& event) { *event.mutable_failed() = to_proto(cause); });
  }

  void start(any_node logic) { logic_ = std::move(logic); }

  void end() {
    ended_ = true;
    logic_ = {};
    members_ = {};
  }

  void see(const topology& members) {
    members_ = members;
    std::visit([](const auto& logic) { logic->on_topology(); }, logic_);
  }

  void take(const std::function<void()>& task) const {
    if (!ended_)
      task();
  }

  template <class Message>
  void take(Message& message)
    requires std::derived_from<Message, google::protobuf::MessageLite>
  {
    if (!ended_)
      std::get<std::shared_ptr<node<Message>>>(logic_)->receive(message);
  }

private:
  template <class Message>
  void enqueue(replica_id to, Message& message) {
    const auto found = network_.live_.find(to);
    if (found == network_.live_.end())
      return;
    message.mutable_header()->set_from(id_);
    auto& added = network_.queued_.emplace_back();
    added.to = found->second;
    added.content.emplace<Message>().Swap(&message);
  }

  template <class Fill>
  void report(Fill fill) const {
    pb::ToSupervisor event;
    fill(event);
    network_.to_supervisor_(id_, event);
  }

  virtual_network& network_;
  replica_id id_;
  topology members_;
  any_node logic_;
  bool ended_ = false;
};

virtual_network::virtual_network(virtual_clock& clock, event_sink to_supervisor)
    : clock_{clock}, to_supervisor_{std::move(to_supervisor)} {}

virtual_network::~virtual_network() {
  // A replica's logic and its context hold each other.
  for (const auto& each : endpoints_)
    each->end();
}

std::shared_ptr<node_context> virtual_network::open(replica_id id) {
  auto added = endpoints_.emplace_back(std::make_shared<endpoint>(*this, id));
  opened_[id] = added.get();
  return added;
}

void virtual_network::start(replica_id id, any_node logic) {
  opened_.at(id)->start(std::move(logic));
}

void virtual_network::end(replica_id id) {
  live_.erase(id);
  if (const auto entry = opened_.extract(id))
    entry.mapped()->end();
}

void virtual_network::publish(const topology& members) {
  std::vector<endpoint*> listed;
  for (const auto& replica : members.proto().replicas())
    if (const auto found = opened_.find(replica.id()); found != opened_.end())
      listed.push_back(live_[replica.id()] = found->second);
  for (auto* each : listed)
    each->see(members);
}

void virtual_network::deliver() {
  while (!queued_.empty()) {
    std::swap(queued_, running_);
    for (auto& next : running_)
      std::visit([&](auto& content) { next.to->take(content); }, next.content);
    running_.clear();
  }
}

}  // namespace dynamo::sim
