#include "engine/ranks/follower.hpp"

#include <array>
#include <utility>

#include "engine/ranks/plan_parts.hpp"
#include "engine/ranks/raw_arrays.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

class follower {
public:
  follower(rank_group& group, std::unique_ptr<executor> device, std::unique_ptr<bulk_transport> transport)
      : group_{group}, device_{std::move(device)}, transport_{std::move(transport)} {}

  absl::Status run() {
    for (pb::ToRank order;;) {
      DYNAMO_RETURN_IF_ERROR(group_.receive(order).status());
      DYNAMO_RETURN_IF_ERROR(obey(order));
    }
  }

private:
  void answer(std::uint64_t call, const absl::Status& status, pb::FromRank body = {}) {
    body.set_call(call);
    *body.mutable_error() = to_proto(status);
    group_.send(0, body);
  }

  absl::Status obey(const pb::ToRank& order) {
    switch (order.body_case()) {
      case pb::ToRank::kStep:
        return launch(order);
      case pb::ToRank::kAddReader: {
        const auto handle = transport_->add_reader(order.add_reader());
        pb::FromRank body;
        *body.mutable_memory() = handle.value_or(pb::MemoryHandle{});
        answer(order.call(), handle.status(), std::move(body));
        break;
      }
      case pb::ToRank::kRemoveReader:
        transport_->remove_reader(order.remove_reader());
        break;
      case pb::ToRank::kAddPeer:
        transport_->add_peer(order.add_peer().id(), order.add_peer().memory());
        break;
      case pb::ToRank::kRemovePeer:
        transport_->remove_peer(order.remove_peer());
        break;
      case pb::ToRank::kRead:
        transport_->read(order.read().peer(), from_raw<bulk_copy>(order.read().copies()),
                         [this, call = order.call()](const absl::Status& status) { answer(call, status); });
        break;
      case pb::ToRank::kAbortReads:
        transport_->abort_reads(order.abort_reads());
        break;
      case pb::ToRank::kLeast:
      case pb::ToRank::BODY_NOT_SET:
        return absl::InternalError("the ranks are out of step");
    }
    return absl::OkStatus();
  }

  absl::Status launch(const pb::ToRank& order) {
    auto& plan = plans_[steps_++ % plans_.size()];
    if (!from_bytes(order.step(), plan))
      return absl::InternalError("a step from the first rank is malformed");
    device_->launch(plan, [this, call = order.call()](const absl::StatusOr<std::vector<sample_result>>& results) {
      pb::FromRank body;
      if (results.ok() && group_.shard().member() == 0)
        body.set_results(as_raw(*results));
      answer(call, results.status(), std::move(body));
    });
    return absl::OkStatus();
  }

  rank_group& group_;
  std::array<batch_plan, 2> plans_;
  std::size_t steps_ = 0;
  std::unique_ptr<executor> device_;
  std::unique_ptr<bulk_transport> transport_;
};

}  // namespace

absl::Status follow_leader(rank_group& group, std::unique_ptr<executor> device,
                           std::unique_ptr<bulk_transport> transport) {
  follower self{group, std::move(device), std::move(transport)};
  auto status = self.run();
  group.abort();
  return status;
}

}  // namespace dynamo
