#include "transport/error.hpp"

#include <absl/strings/cord.h>
#include <absl/strings/numbers.h>

#include <string>

namespace dynamo {
namespace {

constexpr auto retry_after_key = "dynamo/retry_after";

}  // namespace

absl::Status with_retry_after(absl::Status status, std::uint32_t seconds) {
  if (seconds > 0)
    status.SetPayload(retry_after_key, absl::Cord{std::to_string(seconds)});
  return status;
}

std::uint32_t retry_after_seconds(const absl::Status& status) {
  const auto payload = status.GetPayload(retry_after_key);
  std::uint32_t seconds = 0;
  return payload && absl::SimpleAtoi(std::string{*payload}, &seconds) ? seconds : 0;
}

pb::Error to_proto(const absl::Status& status) {
  pb::Error error;
  error.set_code(status.raw_code());
  error.set_message(message_of(status));
  error.set_retry_after_seconds(retry_after_seconds(status));
  return error;
}

absl::Status from_proto(const pb::Error& error) {
  return with_retry_after({static_cast<absl::StatusCode>(error.code()), error.message()}, error.retry_after_seconds());
}

}  // namespace dynamo
