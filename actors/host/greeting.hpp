#pragma once

#include <optional>
#include <string>

#include "actors/host/wire.hpp"
#include "transport/proto/link.pb.h"

namespace dynamo::host {

/// A hello as it is sent.
std::string frame(const pb::Hello& hello);

/// One end of an exchange of hellos. It reads no byte past the other's, since what follows is CAF's.
class greeting {
public:
  /// The dialler speaks first. The other end's hello takes its `wanted` and `link` from the dialler's.
  greeting(pb::Hello ours, bool dialled);

  /// Goes as far as `bytes` allows, and returns their hello once both have passed. Call it again when there is more to
  /// read: a hello is too short to fill a socket.
  absl::StatusOr<std::optional<pb::Hello>> advance(wire& bytes);

private:
  absl::Status write(wire& bytes);
  absl::Status read(wire& bytes);

  pb::Hello ours_;
  bool dialled_;
  std::string unsent_;
  std::string received_;
  std::optional<pb::Hello> theirs_;
};

}  // namespace dynamo::host
