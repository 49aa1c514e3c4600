#include "engine/ranks/leader.hpp"

#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/ranks/plan_parts.hpp"
#include "engine/ranks/raw_arrays.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

/// Orders to the followers that they answer. Once a rank is lost, every call fails.
class rank_calls {
public:
  using callback = std::function<void(int rank, absl::StatusOr<pb::FromRank>)>;
  static constexpr int all_followers = -1;

  explicit rank_calls(std::shared_ptr<rank_group> group) : group_{std::move(group)}, thread_{[this] { listen(); }} {}
  rank_calls(const rank_calls&) = delete;
  rank_calls& operator=(const rank_calls&) = delete;
  ~rank_calls() { close(); }

  rank_group& group() const { return *group_; }

  /// After this no callback is waiting.
  void close() {
    group_->abort();
    if (thread_.joinable())
      thread_.join();
  }

  /// `done` is called once for each rank that was asked, on any thread.
  void call(int rank, pb::ToRank order, const callback& done) {
    const auto asked = rank == all_followers ? index_range{1, group_->shard().ranks() - 1} : index_range{rank, 1};
    std::unique_lock lock{mutex_};
    const auto lost = lost_;
    order.set_call(++last_call_);
    for (int each = asked.first; lost.ok() && each < asked.end(); ++each)
      waiting_[{order.call(), each}] = done;
    lock.unlock();
    for (int each = asked.first; !lost.ok() && each < asked.end(); ++each)
      done(each, lost);
    if (rank == all_followers)
      group_->send_to_followers(order);
    else
      group_->send(rank, order);
  }

private:
  void listen() {
    pb::FromRank answer;
    auto from = group_->receive(answer);
    for (; from.ok(); from = group_->receive(answer)) {
      std::unique_lock lock{mutex_};
      const auto entry = waiting_.extract({answer.call(), *from});
      lock.unlock();
      if (const auto status = from_proto(answer.error()); entry && !status.ok())
        entry.mapped()(*from, make_error(status.code(), "rank {}: {}", *from, message_of(status)));
      else if (entry)
        entry.mapped()(*from, std::move(answer));
    }
    group_->abort();
    std::unique_lock lock{mutex_};
    lost_ = from.status();
    const auto failed = std::exchange(waiting_, {});
    lock.unlock();
    for (const auto& [key, done] : failed)
      done(key.second, from.status());
  }

  std::shared_ptr<rank_group> group_;
  std::mutex mutex_;
  std::uint64_t last_call_ = 0;
  std::map<std::pair<std::uint64_t, int>, callback> waiting_;
  absl::Status lost_;
  std::thread thread_;
};

class follower_transport final : public bulk_transport {
public:
  follower_transport(std::shared_ptr<rank_calls> calls, int rank) : calls_{std::move(calls)}, rank_{rank} {}

  // A rank that is frozen is killed by its supervisor, which ends the wait.
  absl::StatusOr<pb::MemoryHandle> add_reader(replica_id reader) override {
    pb::ToRank order;
    order.set_add_reader(reader);
    const auto answer = std::make_shared<std::promise<absl::StatusOr<pb::FromRank>>>();
    auto awaited = answer->get_future();
    calls_->call(rank_, std::move(order), [answer](int /*rank*/, auto given) { answer->set_value(std::move(given)); });
    DYNAMO_ASSIGN_OR_RETURN(const auto given, awaited.get());
    return given.memory();
  }

  void remove_reader(replica_id reader) override {
    tell([&](pb::ToRank& order) { order.set_remove_reader(reader); });
  }

  void add_peer(replica_id peer, const pb::MemoryHandle& memory) override {
    tell([&](pb::ToRank& order) {
      order.mutable_add_peer()->set_id(peer);
      *order.mutable_add_peer()->mutable_memory() = memory;
    });
  }

  void remove_peer(replica_id peer) override {
    tell([&](pb::ToRank& order) { order.set_remove_peer(peer); });
  }

  void read(replica_id peer, std::vector<bulk_copy> copies, completion done) override {
    pb::ToRank order;
    order.mutable_read()->set_peer(peer);
    order.mutable_read()->set_copies(as_raw(copies));
    calls_->call(rank_, std::move(order),
                 [done = std::move(done)](int /*rank*/, const auto& answer) { done(answer.status()); });
  }

  void abort_reads(replica_id peer) override {
    tell([&](pb::ToRank& order) { order.set_abort_reads(peer); });
  }

private:
  void tell(absl::FunctionRef<void(pb::ToRank&)> fill) const {
    pb::ToRank order;
    fill(order);
    calls_->group().send(rank_, order);
  }

  std::shared_ptr<rank_calls> calls_;
  int rank_;
};

class group_executor final : public executor {
public:
  group_executor(std::shared_ptr<rank_calls> calls, std::unique_ptr<executor> own)
      : calls_{std::move(calls)}, info_{own->info()}, own_{std::move(own)} {}

  ~group_executor() override { calls_->close(); }

  const executor_info& info() const override { return info_; }
  executor_info& info() { return info_; }
  std::span<std::byte> kv_memory() override { return own_->kv_memory(); }

  void launch(const batch_plan& plan, completion done) override {
    const auto step = std::make_shared<pending_step>();
    step->groups = groups_of_samples(plan, info_.kv);
    step->results.resize(info_.kv.spread.data);
    step->unheard = info_.kv.spread.ranks();
    step->done = std::move(done);
    {
      const std::lock_guard lock{mutex_};
      steps_.push_back(step);
    }
    pb::ToRank order;
    order.set_step(to_bytes(plan));
    calls_->call(rank_calls::all_followers, std::move(order), [this, step](int rank, const auto& answer) {
      if (answer.ok())
        hear(*step, rank, from_raw<sample_result>(answer->results()));
      else
        hear(*step, rank, answer.status());
    });
    own_->launch(plan, [this, step](auto results) { hear(*step, 0, std::move(results)); });
  }

private:
  struct pending_step {
    std::vector<int> groups;                          // Of each sample.
    std::vector<std::vector<sample_result>> results;  // Of each group.
    int unheard = 0;
    absl::Status status;
    completion done;
  };

  void hear(pending_step& step, int rank, absl::StatusOr<std::vector<sample_result>> results) {
    const std::lock_guard lock{mutex_};
    step.status.Update(results.status());
    const bool has_failed = !results.ok();
    if (const int tensor = info_.kv.spread.tensor; !has_failed && rank % tensor == 0)
      step.results[rank / tensor] = *std::move(results);
    --step.unheard;
    if (has_failed)
      calls_->group().abort();  // The others may be waiting for the one that has failed.
    while (!steps_.empty() && steps_.front()->unheard == 0) {
      const auto over = std::move(steps_.front());
      steps_.pop_front();
      over->done(outcome_of(*over));
    }
  }

  static absl::StatusOr<std::vector<sample_result>> outcome_of(const pending_step& step) {
    DYNAMO_RETURN_IF_ERROR(step.status);
    std::vector<sample_result> all;
    std::vector<std::size_t> taken(step.results.size());
    for (const int group : step.groups) {
      if (taken[group] == step.results[group].size())
        return absl::InternalError("the ranks are out of step");
      all.push_back(step.results[group][taken[group]++]);
    }
    return all;
  }

  std::shared_ptr<rank_calls> calls_;
  executor_info info_;
  std::recursive_mutex mutex_;  // A completion may launch.
  std::deque<std::shared_ptr<pending_step>> steps_;
  std::unique_ptr<executor> own_;  // Last, since its steps end in `hear`.
};

}  // namespace

absl::StatusOr<led_ranks> lead_ranks(std::shared_ptr<rank_group> group, std::unique_ptr<executor> own,
                                     const executor_options& options, const calibration_options& calibration) {
  const auto calls = std::make_shared<rank_calls>(std::move(group));
  auto all = std::make_unique<group_executor>(calls, std::move(own));
  DYNAMO_ASSIGN_OR_RETURN(all->info().calibration, calibrate(*all, options, calibration));
  led_ranks led{std::move(all)};
  for (int rank = 1; rank < calls->group().shard().ranks(); ++rank)
    led.followers.push_back(std::make_unique<follower_transport>(calls, rank));
  return led;
}

}  // namespace dynamo
