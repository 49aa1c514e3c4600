#include "actors/gateway/frontend/text_request.hpp"

#include <absl/strings/cord.h>

#include "text/utf8.hpp"

namespace dynamo {
namespace {

constexpr const char* field_payload = "dynamo/field";

}  // namespace

absl::Status blame(std::string_view field, absl::Status error) {
  error.SetPayload(field_payload, absl::Cord{std::string{field}});
  return error;
}

absl::Status bad_field(std::string_view field, std::string_view complaint) {
  return blame(field, invalid("`{}` {}", field, complaint));
}

std::string field_of(const absl::Status& status) {
  return std::string{status.GetPayload(field_payload).value_or(absl::Cord{})};
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t max_bytes = 200;
  return fmt::format("'{}{}'", repair_utf8(text.substr(0, max_bytes)), text.size() > max_bytes ? "..." : "");
}

}  // namespace dynamo
