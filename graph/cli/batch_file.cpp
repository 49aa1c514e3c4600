#include "graph/cli/batch_file.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "base/json.hpp"
#include "graph/cli/console.hpp"
#include "graph/file/wording.hpp"
#include "text/utf8.hpp"

namespace dynamo::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t max_batch_bytes = std::size_t{1} << 30;

absl::StatusOr<batch_entry> parse_entry(std::string_view line) {
  constexpr std::string_view form = R"(each line must be one JSON object, such as {"text": "Hello"})";
  if (!is_utf8(line))
    return invalid("the line is not UTF-8; save the file as UTF-8");
  const auto entry = parse_json(line);
  if (!entry.ok())
    return invalid("{}; {}", message_of(entry.status()), form);
  if (!entry->is_object())
    return invalid("{}", form);
  const auto text = entry->find("text");
  if (text == entry->end()) {
    for (const auto& [key, ignored] : entry->get_ref<const json::object_t&>()) {
      if (graph_file::nearest(key, {"text"}) || graph_file::is_among(key, {"prompt", "content", "input"}))
        return invalid("the entry has {} but no 'text'; rename it", graph_file::quote(key));
    }
    return invalid("the entry has no 'text'; {}", form);
  }
  if (!text->is_string())
    return invalid("'text' must be a string, not {}", text->type_name());
  return batch_entry{text->get<std::string>(), std::string{line}};
}

/// The members of a valid JSON object, as they are written. Parsing them would round a number that a double cannot
/// hold.
std::vector<std::string_view> members_of(std::string_view object) {
  std::vector<std::string_view> members;
  std::size_t start = object.find('{') + 1;
  bool quoted = false;
  for (std::size_t at = start, depth = 1; depth > 0; ++at) {
    const char c = object[at];
    if (c == '\\')
      ++at;
    else if (c == '"')
      quoted = !quoted;
    else if (!quoted && (c == '{' || c == '['))
      ++depth;
    else if (!quoted && (c == '}' || c == ']'))
      --depth;
    if (depth == 0 || (depth == 1 && !quoted && c == ',')) {
      members.push_back(object.substr(start, at - start));
      start = at + 1;
    }
  }
  return members;
}

/// "output.1.jsonl", or the next number that is free.
fs::path free_name_beside(const fs::path& path) {
  std::error_code ignored;
  for (int number = 1;; ++number) {
    auto name = fs::path{path}.replace_extension(fmt::format(".{}{}", number, path.extension().string()));
    if (!fs::exists(fs::symlink_status(name, ignored)))
      return name;
  }
}

}  // namespace

absl::StatusOr<std::vector<batch_entry>> read_batch(const fs::path& file) {
  DYNAMO_ASSIGN_OR_RETURN(auto text, read_text_file(file, max_batch_bytes));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);
  std::vector<batch_entry> entries;
  std::size_t number = 0;
  for (const auto line : absl::StrSplit(text, '\n')) {
    ++number;
    if (absl::StripAsciiWhitespace(line).empty())
      continue;
    auto entry = parse_entry({line.data(), line.size()});
    if (!entry.ok())
      return invalid("{}:{}: {}", file.string(), number, message_of(entry.status()));
    entries.push_back(*std::move(entry));
  }
  if (entries.empty())
    return invalid("{}:1: the file has no entries", file.string());
  return entries;
}

std::string result_line(const batch_entry& entry, const answer& result) {
  std::string kept = "{";
  for (const auto member : members_of(entry.source)) {
    // An earlier output may be run again, and must not keep half of its old result.
    const auto key = parse_json(fmt::format("{{{}}}", member)).value().begin().key();
    if (!graph_file::is_among(key, {"response", "tokens_in", "tokens_out", "elapsed_ms", "finish_reason", "error"}))
      kept.append(member).append(",");
  }
  json line;
  if (result.finish) {
    line["response"] = result.text;
    line["tokens_in"] = result.usage.prompt_tokens;
    line["tokens_out"] = result.usage.completion_tokens;
    line["elapsed_ms"] = result.elapsed.count();
    line["finish_reason"] = *result.finish == finish_reason::stop ? "stop" : "length";
  } else {
    line["error"] = result.error.value_or("interrupted");
  }
  return kept + dump_json(line).substr(1) + "\n";
}

absl::StatusOr<fs::path> choose_output(const fs::path& input, const std::optional<fs::path>& wanted) {
  std::error_code ignored;
  if (!wanted && (!fs::is_regular_file(input, ignored) || input == "/dev/stdin"))
    return invalid("{} is not a file in a folder, so name the output with --output", input.string());
  auto output = wanted.value_or(input.parent_path() / "output.jsonl");
  if (fs::equivalent(input, output, ignored))
    return invalid("the output would overwrite the input {}; name another file with --output", input.string());
  if (fs::is_directory(output, ignored))
    return invalid("{} is a folder; name a file with --output", output.string());
  const auto state = fs::symlink_status(output, ignored);
  const auto needed = fs::exists(state) && !fs::is_regular_file(state) ? output : output.parent_path() / ".";
  if (::faccessat(AT_FDCWD, needed.c_str(), W_OK, AT_EACCESS) != 0) {
    const auto cause = std::generic_category().message(errno);
    return invalid("cannot write {}: {}; name another file with --output", output.string(), cause);
  }
  return output;
}

absl::StatusOr<batch_output> batch_output::create(const fs::path& path) {
  batch_output output;
  output.path_ = path;
  const auto what = "cannot write " + path.string();
  std::error_code ignored;
  if (fs::is_regular_file(fs::symlink_status(path, ignored)) && !fs::is_empty(path, ignored)) {
    output.earlier_ = free_name_beside(path);
    if (::rename(path.c_str(), output.earlier_->c_str()) != 0)
      return system_error(what, errno);
  }
  output.file_.reset(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!output.file_)
    return system_error(what, errno);
  return output;
}

absl::Status batch_output::add(std::size_t index, std::string line) {
  waiting_.emplace(index, std::move(line));
  while (const auto next = waiting_.extract(written_)) {
    DYNAMO_RETURN_IF_ERROR(write_all(file_.get(), next.mapped(), path_.string()));
    ++written_;
  }
  return absl::OkStatus();
}

}  // namespace dynamo::cli
