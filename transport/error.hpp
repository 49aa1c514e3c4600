#pragma once

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// Adds advice on when to try again, which survives `to_proto`.
absl::Status with_retry_after(absl::Status status, std::uint32_t seconds);

/// 0 if the status has no such advice.
std::uint32_t retry_after_seconds(const absl::Status& status);

/// Marks `error` as the fault of one field of a request, which survives `to_proto` too.
absl::Status blame(std::string_view field, absl::Status error);

/// A kInvalidArgument that blames `field`, with the message "`field` <complaint>".
absl::Status bad_field(std::string_view field, std::string_view complaint);

/// Empty if the error blames no field.
std::string field_of(const absl::Status& status);

pb::Error to_proto(const absl::Status& status);
absl::Status from_proto(const pb::Error& error);

/// The last update of a sequence that cannot go on.
inline pb::SequenceUpdate failed_update(sequence_id id, const absl::Status& status) {
  pb::SequenceUpdate update;
  update.set_id(id);
  update.set_finish(pb::FAILED);
  *update.mutable_error() = to_proto(status);
  return update;
}

}  // namespace dynamo
