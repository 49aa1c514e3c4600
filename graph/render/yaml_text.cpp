#include "graph/render/yaml_text.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "graph/file/wording.hpp"
#include "text/utf8.hpp"

// yaml-cpp's emitter leaves such strings as "on" and "8000" bare, which Kubernetes then takes for other types.
namespace dynamo::render {
namespace {

bool may_stand_bare(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '/' || c == '_' || c == '-';
  };
  return !text.empty() && (absl::ascii_isalpha(static_cast<unsigned char>(text.front())) || text.front() == '/') &&
         std::ranges::all_of(text, is_plain) &&
         !graph_file::is_among(absl::AsciiStrToLower(text),
                               {"y", "n", "yes", "no", "on", "off", "true", "false", "null"});
}

bool may_be_block(const std::string& text) {
  return text.ends_with('\n') && !text.ends_with("\n\n") &&
         absl::ascii_isgraph(static_cast<unsigned char>(text.front())) &&
         std::ranges::all_of(text, [](unsigned char c) { return c == '\n' || absl::ascii_isprint(c); });
}

std::string scalar_text(const std::string& text) {
  if (may_stand_bare(text))
    return text;
  std::string out = "\"";
  const auto repaired = repair_utf8(text);
  for (std::string_view rest = repaired; !rest.empty();) {
    const std::uint32_t code = take_code_point(rest);
    if (code == '"' || code == '\\')
      out += {'\\', static_cast<char>(code)};
    else if (code == '\n')
      out += "\\n";
    else if (code >= ' ' && code <= '~')
      out += static_cast<char>(code);
    else
      out += code > 0xFFFF ? fmt::format("\\U{:08x}", code) : fmt::format("\\u{:04x}", code);
  }
  return out + '"';
}

/// `lead` is what the value's first line starts with: a key and its colon, or a dash.
void write_value(const json& value, std::string lead, const std::string& indent, std::string& out) {
  if (value.is_structured() && !value.empty()) {
    if (lead.ends_with(':'))
      out += std::exchange(lead, indent) + '\n';
    else if (!lead.empty())
      lead += ' ';
    for (const auto& item : value.items())
      if (!item.value().is_null())
        write_value(item.value(),
                    std::exchange(lead, indent) + (value.is_array() ? "-" : scalar_text(item.key()) + ":"),
                    indent + "  ", out);
  } else if (const auto* text = value.get_ptr<const std::string*>(); text != nullptr && may_be_block(*text)) {
    out += lead + " |\n";
    for (std::size_t start = 0; start < text->size(); start = text->find('\n', start) + 1)
      out += indent + text->substr(start, text->find('\n', start) + 1 - start);
  } else {
    out += lead + ' ' + (text != nullptr ? scalar_text(*text) : value.dump()) + '\n';
  }
}

}  // namespace

std::string yaml_text(const json& document) {
  std::string out;
  write_value(document, "", "", out);
  return out;
}

}  // namespace dynamo::render
