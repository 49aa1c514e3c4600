#include "actors/gateway/openai/field_reader.hpp"

namespace dynamo::openai {
namespace {

/// A parsed value takes up to 50 times the bytes of its text. This many leave room for a million token ids twice over.
constexpr std::size_t max_json_values = std::size_t{1} << 21U;

/// Counts the commas and the opening brackets outside strings. Every value but the outermost follows one of them.
std::size_t count_values(std::string_view text) {
  std::size_t count = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"')
      in_string = !in_string;
    else if (in_string)
      i += text[i] == '\\' ? 1 : 0;
    else if (text[i] == ',' || text[i] == '[' || text[i] == '{')
      ++count;
  }
  return count;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const json>> parse_body(std::string_view body, int max_depth) {
  if (body.size() > max_json_values && count_values(body) > max_json_values)
    return invalid("the request body has more than the limit of {} JSON values", max_json_values);
  auto parsed_body = parse_json(body, max_depth);
  if (!parsed_body.ok())
    return invalid("the request body is {}", message_of(parsed_body.status()));
  if (!parsed_body->is_object())
    return invalid("the request body must be a JSON object");
  return std::make_shared<const json>(*std::move(parsed_body));
}

}  // namespace dynamo::openai
