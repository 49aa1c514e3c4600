#include "transport/error.hpp"

#include <absl/strings/cord.h>
#include <absl/strings/numbers.h>

#include <string>

namespace dynamo {
namespace {

constexpr auto retry_after_key = "dynamo/retry_after";
constexpr auto field_key = "dynamo/field";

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

absl::Status blame(std::string_view field, absl::Status error) {
  if (!field.empty())
    error.SetPayload(field_key, absl::Cord{std::string{field}});
  return error;
}

absl::Status bad_field(std::string_view field, std::string_view complaint) {
  return blame(field, invalid("`{}` {}", field, complaint));
}

std::string field_of(const absl::Status& status) {
  return std::string{status.GetPayload(field_key).value_or(absl::Cord{})};
}

pb::Error to_proto(const absl::Status& status) {
  pb::Error error;
  error.set_code(status.raw_code());
  error.set_message(message_of(status));
  error.set_retry_after_seconds(retry_after_seconds(status));
  error.set_field(field_of(status));
  return error;
}

absl::Status from_proto(const pb::Error& error) {
  const absl::Status status{static_cast<absl::StatusCode>(error.code()), error.message()};
  return blame(error.field(), with_retry_after(status, error.retry_after_seconds()));
}

}  // namespace dynamo
