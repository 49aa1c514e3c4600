#pragma once

#include <cstddef>
#include <span>

#include "base/status.hpp"

namespace dynamo {

/// Numbers in the memory of the device that a communicator belongs to.
struct number_array {
  void* data = nullptr;
  bool is_bf16 = false;  ///< Or else float32. Only on a GPU.
};

/// The collective operations of some ranks, each with one device. All of them make the same calls in the same order,
/// and the operations work in place. Between CPUs a call returns when it is done. Between GPUs it is queued on the
/// stream of the device's back end. After an error the ranks are lost.
class communicator {
public:
  communicator(int member, int members) : member_{member}, members_{members} {}
  communicator(const communicator&) = delete;
  communicator& operator=(const communicator&) = delete;
  virtual ~communicator() = default;

  int member() const { return member_; }
  int members() const { return members_; }

  /// Every member ends with the same sums.
  virtual absl::Status all_reduce(number_array numbers, std::size_t count) = 0;

  /// The members' parts, of `counts` numbers, lie end to end. Each brings its own, and ends with all.
  virtual absl::Status all_gather(number_array numbers, std::span<const std::size_t> counts) = 0;

  /// Each brings all parts, and ends with the sums in its own.
  virtual absl::Status reduce_scatter(number_array numbers, std::span<const std::size_t> counts) = 0;

  /// Ends any operation that waits for another member, and fails later ones. Any thread may call this.
  virtual void abort() = 0;

private:
  int member_;
  int members_;
};

}  // namespace dynamo
