#include "graph/file/yaml.hpp"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <sstream>

#include "base/units.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_depth = 16;
constexpr std::size_t max_expanded_bytes = std::size_t{8} << 20;

/// Empty documents are harmless, but the parser finds an endless row of them in some broken files.
constexpr int max_empty_documents = 4;

/// An exception is the only way to stop the parser from one of its callbacks.
struct refusal : std::runtime_error {
  refusal(int at_line, const std::string& cause) : std::runtime_error{cause}, line{at_line} {}
  int line;
};

std::size_t bytes_of(const yaml_value& value) {
  auto bytes = sizeof value + value.key.size() + value.text.size();
  for (const auto& child : value.children)
    bytes += bytes_of(child);
  return bytes;
}

/// Builds the tree from the parser's events, because the library's own tree allows duplicate keys, ignores merge keys
/// and lets aliases form cycles.
class tree_builder final : public YAML::EventHandler {
public:
  void OnDocumentStart(const YAML::Mark& /*mark*/) override { anchors_.clear(); }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(start(yaml_type::null, mark, ""), anchor); }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    auto value = start(yaml_type::scalar, mark, tag);
    value.text = text;
    add(std::move(value), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    line_ = mark.line + 1;
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end())
      throw refusal{line_, "an alias refers to a value that contains it"};
    auto value = copy(found->second);
    value.line = line_;
    add(std::move(value), YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(start(yaml_type::list, mark, tag), anchor);
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(start(yaml_type::map, mark, tag), anchor);
  }

  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

  /// Where the last value began.
  int line() const { return line_; }

  /// Where the innermost unfinished list or map began.
  int open_line() const { return open_.empty() ? line_ : open_.back().value.line; }

  yaml_value take() { return std::move(root_); }

private:
  struct container {
    yaml_value value;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<yaml_value> key;  // Awaits its value.
    std::map<std::string, int> key_lines;
    std::vector<yaml_value> merged;
  };

  yaml_value start(yaml_type type, const YAML::Mark& mark, std::string_view tag) {
    line_ = mark.line + 1;
    constexpr std::string_view standard = "tag:yaml.org,2002:";
    const bool is_known = tag.starts_with(standard)
                              ? is_among(tag.substr(standard.size()), {"str", "int", "bool", "seq", "map", "merge"})
                              : is_among(tag, {"", "?", "!"});
    if (!is_known)
      throw refusal{line_, fmt::format("the YAML tag {} has no meaning here", quote(tag))};
    spend(sizeof(yaml_value));
    return {.type = type, .line = line_};
  }

  void spend(std::size_t bytes) {
    spent_bytes_ += bytes;
    if (spent_bytes_ > max_expanded_bytes)
      throw refusal{line_, fmt::format("the values and aliases expand to more than the limit of {}",
                                       format_bytes(max_expanded_bytes))};
  }

  yaml_value copy(const yaml_value& value) {
    spend(bytes_of(value));
    return value;
  }

  void open(yaml_value value, YAML::anchor_t anchor) {
    if (open_.size() == max_depth)
      throw refusal{line_, fmt::format("values are nested deeper than the limit of {} levels", max_depth)};
    open_.push_back({.value = std::move(value), .anchor = anchor});
  }

  void close() {
    auto top = std::move(open_.back());
    open_.pop_back();
    // A map's own keys win over merged ones, and an earlier merge over a later one.
    for (auto& source : top.merged) {
      if (source.type != yaml_type::map)
        throw refusal{source.line, "the merge key << takes a map or a list of maps"};
      for (auto& child : source.children) {
        if (top.key_lines.emplace(child.key, child.line).second)
          top.value.children.push_back(std::move(child));
      }
    }
    add(std::move(top.value), top.anchor);
  }

  void add(yaml_value value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor)
      anchors_[anchor] = copy(value);
    if (open_.empty())
      add_document(std::move(value));
    else if (open_.back().value.type == yaml_type::list)
      open_.back().value.children.push_back(std::move(value));
    else
      add_to_map(open_.back(), std::move(value));
  }

  void add_document(yaml_value value) {
    if (value.type == yaml_type::null) {
      if (++empty_documents_ > max_empty_documents)
        throw refusal{line_, "not valid YAML: a value is missing"};
    } else if (root_.type == yaml_type::null) {
      root_ = std::move(value);
    } else {
      throw refusal{value.line, "a second YAML document starts here, and a graph file holds only one"};
    }
  }

  static void add_to_map(container& map, yaml_value value) {
    if (!map.key) {
      if (value.type == yaml_type::null)
        throw refusal{value.line, "a key is missing"};
      if (value.type != yaml_type::scalar)
        throw refusal{value.line, "a key must be plain text; put quotes around a value that starts with { or ["};
      if (const auto [first, is_new] = map.key_lines.emplace(value.text, value.line); !is_new)
        throw refusal{value.line, fmt::format("duplicate key {}, first on line {}", quote(value.text), first->second)};
      map.key = std::move(value);
      return;
    }
    value.key = std::move(map.key->text);
    value.line = map.key->line;
    map.key.reset();
    if (value.key != "<<")
      map.value.children.push_back(std::move(value));
    else if (value.type == yaml_type::list)
      map.merged = std::move(value.children);
    else
      map.merged.push_back(std::move(value));
  }

  std::vector<container> open_;
  std::map<YAML::anchor_t, yaml_value> anchors_;
  yaml_value root_;
  std::size_t spent_bytes_ = 0;
  int empty_documents_ = 0;
  int line_ = 1;
};

/// Splits at LF, CRLF and CR.
std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find_first_of("\r\n")));
    text.remove_prefix(lines.back().size());
    text.remove_prefix(std::min<std::size_t>(text.size(), text.starts_with("\r\n") ? 2 : 1));
  }
  return lines;
}

std::string_view indentation_of(std::string_view line) {
  return line.substr(0, line.find_first_not_of(" \t"));
}

bool is_tab_indented(std::string_view line) {
  return indentation_of(line).find('\t') != std::string_view::npos;
}

/// The text in a form that the parser reads correctly.
std::string tidied(const std::vector<std::string_view>& lines) {
  std::string text;
  for (int number = 1; const auto line : lines) {
    // The parser takes some control characters for the end of the file, or for a sign of UTF-16.
    const auto* control = std::ranges::find_if(line, [](unsigned char c) { return c < ' ' && c != '\t'; });
    if (control != line.end())
      throw refusal{number, fmt::format("the control character {} is not allowed", printable({control, 1}))};
    // It also refuses tabs on lines that hold nothing, which YAML allows.
    const auto content = line.substr(indentation_of(line).size());
    const bool is_idle = content.empty() ? is_tab_indented(line) : line.starts_with('\t') && content.starts_with('#');
    text += is_idle ? content : line;
    text += '\n';
    ++number;
  }
  // And it overlooks an unclosed quote if the text ends with a line break.
  return text + '#';
}

refusal explained(const YAML::Exception& failure, const tree_builder& builder,
                  const std::vector<std::string_view>& lines) {
  if (failure.msg == YAML::ErrorMsg::EOF_IN_SCALAR)
    return {builder.line(), "a quote is never closed"};
  if (failure.msg == YAML::ErrorMsg::END_OF_MAP_FLOW)
    return {builder.open_line(), "a { lacks its }, or a comma between its keys; put quotes around text with { in it"};
  if (failure.msg == YAML::ErrorMsg::END_OF_SEQ_FLOW)
    return {builder.open_line(), "a [ lacks its ], or a comma between its items"};
  const int line = std::max(1, std::min(failure.mark.line + 1, static_cast<int>(lines.size())));
  const auto text_of = [&](int number) { return number >= 1 && number <= std::ssize(lines) ? lines[number - 1] : ""; };
  if (is_tab_indented(text_of(line)))
    return {line, "this line is indented with a tab, and YAML takes only spaces"};
  if (text_of(line).starts_with("```"))
    return {line, "a Markdown fence is not YAML; remove this line"};
  for (const int suspect : {line - 1, line}) {
    if (text_of(suspect).find("\u00a0") != std::string_view::npos)
      return {suspect, "this line has a no-break space (U+00A0), and YAML takes only plain spaces"};
  }
  if (is_among(failure.msg, {YAML::ErrorMsg::END_OF_MAP, YAML::ErrorMsg::END_OF_SEQ, YAML::ErrorMsg::MAP_VALUE}))
    return {line, "not valid YAML; check the indentation and the colons on this line and the one before"};
  return {line, "not valid YAML: " + printable(failure.msg)};
}

/// JSON escapes a character beyond U+FFFF as two halves, which YAML does not take. In JSON every backslash escapes.
std::string join_surrogates(std::string text) {
  if (!text.starts_with('{'))
    return text;
  const auto half = [&](std::size_t at) {
    unsigned code = 0;
    if (at + 6 <= text.size() && text.compare(at, 2, "\\u") == 0)
      std::from_chars(&text[at + 2], &text[at + 6], code, 16);
    return code;
  };
  for (auto at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2))
    if (const auto high = half(at) - 0xD800, low = half(at + 6) - 0xDC00; high < 0x400 && low < 0x400)
      text.replace(at, 12, fmt::format("\\U{:08x}", 0x10000 + (high << 10U) + low));
  return text;
}

}  // namespace

absl::StatusOr<yaml_value> parse_yaml(std::string_view text, std::string_view name) {
  if (text.starts_with("\xEF\xBB\xBF"))
    text.remove_prefix(3);
  const auto lines = lines_of(text);
  const auto status_of = [&](const refusal& cause) { return invalid("{}:{}: {}", name, cause.line, cause.what()); };
  tree_builder builder;
  try {
    std::istringstream stream{join_surrogates(tidied(lines))};
    YAML::Parser parser{stream};
    while (parser.HandleNextDocument(builder)) {
    }
    return builder.take();
  } catch (const refusal& cause) {
    return status_of(cause);
  } catch (const YAML::Exception& failure) {
    return status_of(explained(failure, builder, lines));
  }
}

}  // namespace dynamo::graph_file
