#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "transport/rank_mesh.hpp"

namespace dynamo {
namespace {

/// Up to here, one round in which all send everything beats two rounds of parts.
constexpr std::size_t most_floats_in_one_round = 1 << 15;

class mesh_communicator final : public communicator {
public:
  mesh_communicator(std::unique_ptr<rank_mesh> mesh, int own, int count)
      : communicator{own, count}, mesh_{std::move(mesh)} {}

  absl::Status all_reduce(number_array numbers, std::size_t count) override {
    if (members() == 2 || count * (members() - 1) <= most_floats_in_one_round) {
      const std::span all{static_cast<float*>(numbers.data), count};
      send_to_others(all);
      return receive_sum(all);
    }
    std::vector<std::size_t> counts(members(), count / members());
    counts.back() += count % members();
    DYNAMO_RETURN_IF_ERROR(reduce_scatter(numbers, counts));
    return all_gather(numbers, counts);
  }

  absl::Status all_gather(number_array numbers, std::span<const std::size_t> counts) override {
    send_to_others(part_of(numbers, counts, member()));
    for (int other = 0; other < members(); ++other)
      if (other != member())
        DYNAMO_RETURN_IF_ERROR(receive(other, part_of(numbers, counts, other)));
    return absl::OkStatus();
  }

  absl::Status reduce_scatter(number_array numbers, std::span<const std::size_t> counts) override {
    for (int other = 0; other < members(); ++other)
      if (other != member())
        mesh_->send(other, copy_of(part_of(numbers, counts, other)));
    return receive_sum(part_of(numbers, counts, member()));
  }

  void abort() override { mesh_->abort(); }

private:
  static std::span<float> part_of(number_array numbers, std::span<const std::size_t> counts, int index) {
    return {static_cast<float*>(numbers.data) + std::reduce(counts.begin(), counts.begin() + index), counts[index]};
  }

  static std::shared_ptr<const std::string> copy_of(std::span<const float> values) {
    return std::make_shared<std::string>(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  }

  void send_to_others(std::span<const float> values) {
    const auto bytes = copy_of(values);
    for (int other = 0; other < members(); ++other)
      if (other != member())
        mesh_->send(other, bytes);
  }

  absl::Status receive(int from, std::span<float> into) {
    DYNAMO_ASSIGN_OR_RETURN(const auto message, mesh_->receive(from));
    if (message.bytes.size() != into.size_bytes())
      return absl::InternalError("the ranks are out of step");
    if (!into.empty())
      std::memcpy(into.data(), message.bytes.data(), into.size_bytes());
    return absl::OkStatus();
  }

  absl::Status receive_sum(std::span<float> own) {
    sums_.assign(own.size(), 0);
    theirs_.resize(own.size());
    for (int other = 0; other < members(); ++other) {
      if (other != member())
        DYNAMO_RETURN_IF_ERROR(receive(other, theirs_));
      std::ranges::transform(sums_, other == member() ? own : std::span{theirs_}, sums_.begin(), std::plus{});
    }
    std::ranges::copy(sums_, own.begin());
    return absl::OkStatus();
  }

  std::unique_ptr<rank_mesh> mesh_;
  std::vector<float> sums_;
  std::vector<float> theirs_;
};

}  // namespace

std::unique_ptr<communicator> make_mesh_communicator(std::unique_ptr<rank_mesh> mesh, int member, int members) {
  return std::make_unique<mesh_communicator>(std::move(mesh), member, members);
}

}  // namespace dynamo
