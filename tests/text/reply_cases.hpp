#pragma once

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/files.hpp"
#include "support/environment.hpp"
#include "text/chat_template.hpp"
#include "text/reply/reply_parser.hpp"

namespace dynamo::test {

inline std::shared_ptr<const json> reply_tools() {
  static const auto tools = std::make_shared<const json>(must(parse_json(R"([
    {"type": "function", "function": {"name": "find", "description": "Finds.", "strict": true, "parameters": {
      "type": "object", "required": ["text"], "properties": {
        "text": {"type": "string"}, "code": {"anyOf": [{"type": "string", "pattern": "^[0-9é.]{2,5}$"}, {"type": "null"}]},
        "count": {"type": "integer"}, "exact": {"type": "boolean"}, "unit": {"$ref": "#/$defs/unit"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/unit"}}},
      "$defs": {"unit": {"type": "string", "enum": ["1", "km"]}}}}},
    {"type": "function", "function": {"name": "now", "description": "Tells the time.",
      "parameters": {"type": "object", "properties": {}}}}])")));
  return tools;
}

struct parsed_reply {
  bool operator==(const parsed_reply&) const = default;

  std::string content;
  std::string reasoning;
  /// Each call's name and arguments, one after another.
  std::string calls;
};

inline parsed_reply parse_reply(reply_parser parser, const std::vector<std::string_view>& chunks) {
  std::vector<reply_piece> pieces;
  for (const auto chunk : chunks)
    parser.push(chunk, pieces);
  parser.finish(pieces);
  parsed_reply reply;
  for (const auto& [what, text] : pieces)
    (what == reply_piece::kind::content     ? reply.content
     : what == reply_piece::kind::reasoning ? reply.reasoning
                                            : reply.calls) += text;
  return reply;
}

}  // namespace dynamo::test
