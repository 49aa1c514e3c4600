#pragma once

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

inline pb::Error to_proto(const absl::Status& status) {
  pb::Error error;
  error.set_code(status.raw_code());
  error.set_message(message_of(status));
  return error;
}

inline absl::Status from_proto(const pb::Error& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

/// The last update of a sequence that cannot go on.
inline pb::SequenceUpdate failed_update(sequence_id id, const absl::Status& status) {
  pb::SequenceUpdate update;
  update.set_id(id);
  update.set_finish(pb::FAILED);
  *update.mutable_error() = to_proto(status);
  return update;
}

}  // namespace dynamo
