#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/status.hpp"

namespace dynamo {

struct device_copy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::size_t bytes = 0;
};

/// A peer's range on a GPU, at an address of ours.
struct device_mapping {
  std::shared_ptr<std::byte> memory;
  std::string path;  ///< For the log, such as "CUDA IPC".
};

/// What a transport needs of a GPU on which its first range lies. It has a stream and pinned memory of its own, so its
/// copies run beside the steps. After `describe`, it is for one thread.
class device_link {
public:
  enum class direction : std::uint8_t { to_device, to_host, on_devices };

  virtual ~device_link() = default;

  /// Makes the GPU the calling thread's.
  virtual absl::Status bind() = 0;

  /// What `map` takes, in any process, to reach our range.
  virtual const std::string& describe() const = 0;

  /// An error says why the peer's memory is out of reach.
  virtual absl::StatusOr<device_mapping> map(const std::string& described) = 0;

  /// Returns when they are done. Host memory need not be pinned.
  virtual absl::Status copy(direction way, std::span<const device_copy> copies) = 0;
};

}  // namespace dynamo
