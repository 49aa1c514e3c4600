// The first byte picks a format, the second the parser's other settings, and the third how to cut the rest, which is
// a model's output.
#include <nlohmann/json.hpp>
#include <random>
#include <vector>

#include "support.hpp"
#include "text/reply/reply_parser.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace {

using piece_kind = reply_piece::kind;
using joined_pieces = std::vector<std::pair<piece_kind, std::string>>;

constexpr auto fuzzed_tools = R"([
  {"type": "function", "function": {"name": "now"}},
  {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {
    "text": {"type": "string"}, "code": {"type": ["string", "null"]}, "count": {"type": "integer"},
    "exact": {"type": "boolean"}, "tags": {"type": "array"}, "unit": {"$ref": "#/$defs/unit"}},
    "$defs": {"unit": {"enum": ["1", "km"]}}}}}])";

/// `chunk_size` gives the least number of bytes for the next push.
joined_pieces parse_in_chunks(reply_parser parser, std::string_view text, auto chunk_size) {
  std::vector<reply_piece> pieces;
  while (!text.empty()) {
    auto size = std::min<std::size_t>(chunk_size(), text.size());
    while (size < text.size() && is_utf8_continuation(text[size]))
      ++size;
    parser.push(text.substr(0, size), pieces);
    text.remove_prefix(size);
  }
  parser.finish(pieces);
  joined_pieces joined;
  for (const auto& [what, part] : pieces) {
    DYNAMO_ASSERT(is_utf8(part));
    if (joined.empty() || joined.back().first != what || what == piece_kind::call_start)
      joined.emplace_back(what, "");
    joined.back().second += part;
  }
  return joined;
}

void check_calls(const joined_pieces& pieces) {
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].first != piece_kind::call_start)
      continue;
    DYNAMO_ASSERT(i + 1 < pieces.size() && pieces[i + 1].first == piece_kind::arguments);
    DYNAMO_ASSERT(json::parse(pieces[i + 1].second, nullptr, false).is_object());
  }
}

void fuzz_reply(std::string_view input) {
  static const auto tools = std::make_shared<const json>(parse_json(fuzzed_tools).value());
  if (input.size() < 3)
    return;
  const auto byte = [&](std::size_t at) -> unsigned { return static_cast<unsigned char>(input[at]); };
  const reply_format format{.tools = static_cast<tool_format>(byte(0) % 6),
                            .reasoning = static_cast<reasoning_format>(byte(0) / 6 % 3)};
  const std::vector<std::string_view> prompts{"", "<think>\n", "</think>", "<|channel|>final<|message|>"};
  const reply_parser parser{format, (byte(1) & 4U) == 0 ? tools : nullptr, prompts[byte(1) % 4], (byte(1) & 8U) != 0};
  const auto text = repair_utf8(input.substr(3));

  const auto whole = parse_in_chunks(parser, text, [&] { return text.size(); });
  check_calls(whole);
  std::minstd_rand random{byte(2)};
  DYNAMO_ASSERT(parse_in_chunks(parser, text, [&] { return random() % 24; }) == whole);
  DYNAMO_ASSERT(parse_in_chunks(parser, text, [] { return 1; }) == whole);
}

}  // namespace
}  // namespace dynamo

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dynamo::fuzz_reply(dynamo::fuzz::text_of(data, size));
  return 0;
}
