#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/types.hpp"
#include "base/unique_fd.hpp"

namespace dynamo::test {

/// A bulk transport in a process of its own. This process must have no other thread when it makes one.
class peer_process {
public:
  struct holdings {
    std::ptrdiff_t descriptors = 0;
    std::ptrdiff_t shared_mappings = 0;
    std::int64_t heap_bytes = 0;
  };

  /// `transports` is the value of UCX_TLS. If it is empty, reads are direct.
  explicit peer_process(const std::string& transports);
  peer_process(const peer_process&) = delete;
  peer_process& operator=(const peer_process&) = delete;
  ~peer_process() { kill(); }

  /// Lets this process read from `source`.
  void meet(const peer_process& source) const;
  /// Removes `other` both as a reader and as a source.
  void forget(const peer_process& other) const;

  /// Whether a read worked and brought the right bytes.
  bool read(const peer_process& source) const;
  /// Reads again and again. The first read has been sent when this returns.
  void keep_reading(const peer_process& source) const;
  void abort_reads(const peer_process& source) const;

  void freeze() const;
  void thaw() const;
  void kill();

  /// Waits until none of its threads runs any more. False if that does not happen.
  bool comes_to_rest() const;
  holdings holds() const;

private:
  std::string ask(char verb, replica_id peer, const std::string& argument = "") const;

  replica_id id_ = random_id();
  pid_t pid_ = 0;
  unique_fd socket_;
};

}  // namespace dynamo::test
