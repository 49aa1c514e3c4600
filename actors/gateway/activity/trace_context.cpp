#include "actors/gateway/activity/trace_context.hpp"

#include <algorithm>

namespace dynamo {

std::optional<trace_context> trace_context::parse(std::string_view traceparent, std::string_view tracestate) {
  constexpr std::string_view shape = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  constexpr std::string_view digits = "0123456789abcdef";
  constexpr std::size_t max_state_bytes = 512;
  const auto fits = [&](char wanted, char found) {
    return wanted == '-' ? found == '-' : digits.find(found) != std::string_view::npos;
  };
  if (!std::ranges::equal(shape, traceparent.substr(0, shape.size()), fits) || traceparent.starts_with("ff"))
    return std::nullopt;
  // Later versions may add fields.
  if (traceparent.size() > shape.size() && (traceparent.starts_with("00") || traceparent[shape.size()] != '-'))
    return std::nullopt;
  trace_context result{.trace_id = std::string{traceparent.substr(3, 32)},
                       .parent_id = std::string{traceparent.substr(36, 16)},
                       .state = std::string{tracestate.size() <= max_state_bytes ? tracestate : ""},
                       .is_sampled = digits.find(traceparent[shape.size() - 1]) % 2 == 1};
  for (const auto* id : {&result.trace_id, &result.parent_id})
    if (id->find_first_not_of('0') == std::string::npos)
      return std::nullopt;
  return result;
}

}  // namespace dynamo
