#include "actors/host/running/test_process.hpp"

namespace dynamo::test {

class witness::logic final : public node<pb::ToWorker> {
public:
  explicit logic(std::shared_ptr<witness> owner) : owner_{std::move(owner)} {}
  logic(const logic&) = delete;
  logic& operator=(const logic&) = delete;

  ~logic() override {
    if (owner_->on_destroy)
      owner_->on_destroy();
    owner_->destroyed = true;
  }

  void on_topology() override {
    {
      const std::lock_guard lock{owner_->mutex_};
      const auto& now = owner_->context_->members();
      const auto before = std::exchange(owner_->members_, now);
      note_those_missing(before, now, '-');
      note_those_missing(now, before, '+');
    }
    if (owner_->on_topology)
      owner_->on_topology(*owner_->context_);
  }

  void receive(pb::ToWorker& message) override {
    const std::lock_guard lock{owner_->mutex_};
    auto& story = owner_->stories_[message.header().from()];
    if (!story.empty() && story.back().sign == 0 && story.back().last + 1 == message.cancel())
      ++story.back().last;
    else
      story.push_back({.first = message.cancel(), .last = message.cancel()});
  }

private:
  /// Only of the replicas that tests follow, so that a crowd costs no memory here.
  void note_those_missing(const topology& from, const topology& in, char sign) {
    for (replica_id id = 1; id < 10; ++id)
      if (from.has(id) && !in.has(id))
        owner_->stories_[id].push_back({.sign = sign});
  }

  std::shared_ptr<witness> owner_;
};

std::string witness::story(replica_id of) const {
  const std::lock_guard lock{mutex_};
  std::string text;
  if (const auto found = stories_.find(of); found != stories_.end())
    for (const auto& each : found->second)
      text += each.sign != 0 ? std::string(1, each.sign) : fmt::format("[{}..{}]", each.first, each.last);
  return text;
}

bool witness::comes_to(replica_id of, const std::string& wanted) const {
  if (eventually([&] { return story(of) == wanted; }))
    return true;
  MESSAGE("the story is ", story(of));
  return false;
}

topology witness::members() const {
  const std::lock_guard lock{mutex_};
  return members_;
}

std::vector<pb::ToSupervisor> witness::events() const {
  const std::lock_guard lock{mutex_};
  return events_;
}

void witness::run(std::function<void(node_context&)> work) const {
  context_->post([context = context_.get(), work = std::move(work)] { work(*context); });
}

void witness::send(replica_id to, std::uint64_t first, std::uint64_t last) const {
  run([=](node_context& context) {
    for (auto number = first; number <= last; ++number)
      send_number(context, to, number);
  });
}

void send_number(node_context& context, replica_id to, std::uint64_t number) {
  tell<pb::ToWorker>(context, to, [&](auto& message) { message.set_cancel(number); });
}

test_process::test_process(const pb::Network& network) : host{must(actor_host::create(network))} {
  REQUIRE(host->listen() == absl::OkStatus());
  entry = host->describe();
}

std::shared_ptr<witness> test_process::start(replica_id id) {
  auto seen = std::make_shared<witness>();
  const auto make = [&](std::shared_ptr<node_context> context) -> absl::StatusOr<any_node> {
    seen->context_ = std::move(context);
    return std::make_shared<witness::logic>(seen);
  };
  const auto keep = [weak = std::weak_ptr{seen}](pb::ToSupervisor event) {
    const auto alive = weak.lock();
    const std::lock_guard lock{alive->mutex_};
    alive->events_.push_back(std::move(event));
  };
  REQUIRE(host->start(id, make, keep) == absl::OkStatus());
  auto& record = *entry.add_replicas();
  record.set_id(id);
  record.set_node("decode");
  record.set_role(pb::DECODE);
  return seen;
}

void test_process::list(const std::vector<pb::Process>& others) const {
  pb::Directory directory;
  directory.mutable_processes()->Assign(others.begin(), others.end());
  *directory.add_processes() = entry;
  host->update(directory);
}

void test_process::settle() const {
  const auto answered = std::make_shared<std::promise<void>>();
  host->probe([answered] { answered->set_value(); });
  REQUIRE(answered->get_future().wait_for(std::chrono::minutes{1}) == std::future_status::ready);
}

pb::Process at_port(pb::Process process, std::uint16_t port) {
  process.set_port(port);
  return process;
}

}  // namespace dynamo::test
