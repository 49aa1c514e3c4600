#include "engine/ranks/rank_group.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "engine/gpu/cuda_module.hpp"

namespace dynamo {
namespace {

/// The ranks that one communicator has: `members` of them, `stride` apart.
class circle {
public:
  circle(int rank, int members, int stride)
      : member_{rank / stride % members}, members_{members}, first_{rank - member_ * stride}, stride_{stride} {}

  /// What goes on this rank's card.
  absl::StatusOr<std::string> open(const executor_options& options, const std::string& host) {
    if (members_ == 1)
      return "";
    if (options.gpu) {
      DYNAMO_ASSIGN_OR_RETURN(cuda_, module_for(options.gpu->index));
      return member_ == 0 ? cuda_->make_communicator_id() : "";
    }
    DYNAMO_ASSIGN_OR_RETURN(mesh_, rank_mesh::open(member_, members_, host, options.cpu.may_spin));
    return mesh_->address();
  }

  absl::StatusOr<std::unique_ptr<communicator>> close(backend& device, const pb::Roster& roster,
                                                      const std::string& (pb::RankCard::*field)() const) {
    if (members_ == 1)
      return nullptr;
    std::vector<std::string> addresses(members_);
    for (int member = 0; member < members_; ++member)
      addresses[member] = (roster.cards(first_ + member * stride_).*field)();
    if (cuda_ != nullptr)
      return cuda_->join(static_cast<gpu_backend&>(device), addresses.front(), member_, members_);
    mesh_->meet(std::move(addresses));
    return make_mesh_communicator(std::move(mesh_), member_, members_);
  }

private:
  int member_;
  int members_;
  int first_;
  int stride_;
  const cuda_module* cuda_ = nullptr;
  std::unique_ptr<rank_mesh> mesh_;
};

}  // namespace

absl::StatusOr<rank_communicators> rank_group::join(backend& device, const executor_options& options,
                                                    const std::string& arithmetic) {
  is_on_gpu_ = options.gpu.has_value();
  // On a CPU the cores are the steps'. A GPU should not wait for its next step while a thread wakes.
  DYNAMO_ASSIGN_OR_RETURN(orders_,
                          rank_mesh::open(shard_.rank, shard_.ranks(), host_, is_on_gpu_ && options.cpu.may_spin));
  circle tensor{shard_.rank, shard_.tensor, 1};
  circle data{shard_.rank, shard_.data, shard_.tensor};
  pb::RankCard card;
  card.set_rank(shard_.rank);
  card.set_pid(::getpid());
  card.set_arithmetic(arithmetic);
  card.set_orders(orders_->address());
  DYNAMO_ASSIGN_OR_RETURN(*card.mutable_tensor(), tensor.open(options, host_));
  DYNAMO_ASSIGN_OR_RETURN(*card.mutable_data(), data.open(options, host_));

  DYNAMO_ASSIGN_OR_RETURN(const auto roster, exchange_(std::move(card)));
  if (roster.cards_size() != shard_.ranks())
    return absl::InternalError("the roster does not list every rank");
  std::vector<std::string> addresses;
  for (const auto& other : roster.cards()) {
    if (other.arithmetic() != arithmetic)
      return make_error(absl::StatusCode::kFailedPrecondition,
                        "ranks {} and {} differ in their weights or their kind of device: {}, and {}", shard_.rank,
                        other.rank(), arithmetic, other.arithmetic());
    addresses.push_back(other.orders());
    pids_.push_back(other.pid());
  }
  orders_->meet(std::move(addresses));
  rank_communicators made;
  DYNAMO_ASSIGN_OR_RETURN(made.tensor, tensor.close(device, roster, &pb::RankCard::tensor));
  DYNAMO_ASSIGN_OR_RETURN(made.data, data.close(device, roster, &pb::RankCard::data));
  communicators_ = {made.tensor, made.data};
  return made;
}

absl::StatusOr<std::uint64_t> rank_group::least(std::uint64_t offer) {
  pb::FromRank answer;
  pb::ToRank verdict;
  if (shard_.rank > 0) {
    answer.set_offer(offer);
    send(0, answer);
    DYNAMO_RETURN_IF_ERROR(receive(verdict).status());
    return verdict.least();
  }
  for (int heard = 1; heard < shard_.ranks(); ++heard) {
    DYNAMO_RETURN_IF_ERROR(receive(answer).status());
    offer = std::min<std::uint64_t>(offer, answer.offer());
  }
  verdict.set_least(offer);
  send_to_followers(verdict);
  return offer;
}

std::string rank_group::describe_collectives() const {
  return is_on_gpu_ ? "NCCL" : fmt::format("UCX ({})", orders_->lane(shard_.rank == 0 ? shard_.ranks() - 1 : 0));
}

void rank_group::send(int rank, const google::protobuf::MessageLite& message) {
  orders_->send(rank, std::make_shared<std::string>(message.SerializeAsString()));
}

void rank_group::send_to_followers(const pb::ToRank& order) {
  const auto bytes = std::make_shared<const std::string>(order.SerializeAsString());
  for (int rank = 1; rank < shard_.ranks(); ++rank)
    orders_->send(rank, bytes);
}

absl::StatusOr<int> rank_group::receive(google::protobuf::MessageLite& message) {
  DYNAMO_ASSIGN_OR_RETURN(const auto next, orders_->receive(rank_mesh::anyone));
  if (!message.ParseFromString(next.bytes))
    return absl::InternalError("a message from another rank is malformed");
  return next.from;
}

void rank_group::abort() {
  if (orders_)
    orders_->abort();
  for (const auto& each : communicators_)
    if (const auto live = each.lock())
      live->abort();
}

}  // namespace dynamo
