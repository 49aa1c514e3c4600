#include "graph/sim/trace_file.hpp"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/ascii.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>

#include "actors/gateway/trace_format.hpp"
#include "base/checksum.hpp"
#include "base/json.hpp"
#include "base/unique_fd.hpp"
#include "graph/file/wording.hpp"
#include "graph/sim/trace_images.hpp"
#include "graph/sim/trace_text.hpp"

namespace dynamo::sim {
namespace {

using graph_file::quote;

constexpr std::uint32_t mooncake_piece_tokens = 512;
constexpr std::size_t max_models = 4096;
constexpr std::size_t max_title_lines = 10;

enum field : std::uint8_t {
  time,
  input,
  output,
  ids,
  piece,
  strict_priority,
  priority,
  model,
  images,
  version,
  field_count
};

/// As JSON lines spell them, and as Azure's header does.
constexpr std::array<std::string_view, field_count> field_names{
    "timestamp",       "input_length", "output_length", "hash_ids", "block_size",
    "strict_priority", "priority",     "model",         "images",   "trace_version"};
constexpr std::array<std::string_view, 3> azure_names{"TIMESTAMP", "ContextTokens", "GeneratedTokens"};

/// Case, spaces and punctuation aside.
bool is_named(std::string_view written, std::string_view name) {
  const auto letters = [](std::string_view text) {
    std::string kept;
    for (const unsigned char c : text)
      if (absl::ascii_isalnum(c))
        kept += absl::ascii_tolower(c);
    return kept;
  };
  return letters(written) == letters(name);
}

/// One line of either format.
struct row {
  std::array<std::optional<std::string>, field_count> text;
  std::vector<std::uint64_t> pieces;
};

/// Takes the events of nlohmann's parser. A document would round the ids that are beyond 64 bits.
class row_builder {
public:
  /// `first` is what the text is the value of, or `field_count` for a whole line.
  row_builder(row& into, field first) : row_{into}, field_{first}, depth_{first == field_count ? 0 : 1} {}

  bool null() { return depth_ == 1 || add("null", false); }
  bool boolean(bool value) { return add(value ? "true" : "false", false); }
  bool number_integer(std::int64_t value) { return add(std::to_string(value), true); }
  bool number_unsigned(std::uint64_t value) { return is_in_ids() ? add_id(value) : add(std::to_string(value), true); }
  bool number_float(double value, const std::string& text) {
    const bool is_whole = value >= 0 && value < 0x1p53 && value == std::floor(value);
    return is_whole && is_in_ids() ? add_id(static_cast<std::uint64_t>(value)) : add(text, true);
  }
  bool string(const std::string& value) { return add(value, true); }
  static bool binary(const json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return (depth_ == 0 || add("{...}", false)) && open(); }
  bool start_array(std::size_t /*size*/) { return ((depth_ == 1 && field_ == ids) || add("[...]", false)) && open(); }
  bool end_object() { return --depth_ >= 0; }
  bool end_array() { return --depth_ >= 0; }
  static bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const json::exception& /*cause*/) {
    return false;
  }

  bool key(const std::string& name) {
    if (depth_ == 1)
      field_ = static_cast<field>(std::ranges::find(field_names, name) - field_names.begin());
    return true;
  }

private:
  bool open() { return ++depth_ <= default_json_depth; }
  bool is_in_ids() const { return depth_ == 2 && field_ == ids; }

  bool add_id(std::uint64_t id) {
    row_.pieces.push_back(id);
    return true;
  }

  bool add(const std::string& text, bool may_be_id) {
    if (is_in_ids() && may_be_id)
      return add_id(checksum(std::as_bytes(std::span{text})));
    if (depth_ == 1 && field_ != field_count)
      row_.text[field_] = text;
    return depth_ > 0 && field_ != ids;
  }

  row& row_;
  field field_;
  int depth_;
};

absl::Status parse_into(row& into, std::string_view text, field first = field_count) {
  if (row_builder builder{into, first}; json::sax_parse(text, &builder))
    return absl::OkStatus();
  const auto document = parse_json(text);
  if (first == ids || (document.ok() && document->is_object()))
    return invalid("hash_ids must be a list of numbers or strings");
  return invalid(R"({}each line must be one JSON object, such as {{"timestamp": 0, "input_length": 900, )"
                 R"("output_length": 50, "hash_ids": [1, 2]}})",
                 document.ok() ? "" : message_of(document.status()) + "; ");
}

class trace_reader {
public:
  explicit trace_reader(int fd) : lines_{fd} {}

  /// An error is about `line()`.
  absl::Status read() {
    for (;;) {
      const auto next = lines_.next();
      line_ = lines_.number();
      DYNAMO_RETURN_IF_ERROR(next.status());
      if (!*next)
        return check_header_followed();
      const auto text = trimmed(**next);
      // Windows PowerShell starts a file with #TYPE.
      if (text.empty() || text.starts_with('#'))
        continue;
      if (!header_.empty()) {
        DYNAMO_RETURN_IF_ERROR(read_csv(**next));
      } else if (text.starts_with('{') || text.starts_with('[') || !trace_.requests.empty()) {
        DYNAMO_RETURN_IF_ERROR(check_header_followed());
        DYNAMO_RETURN_IF_ERROR(read_json(text));
      } else {
        DYNAMO_RETURN_IF_ERROR(read_header(**next));
      }
    }
  }

  std::size_t line() const { return line_; }

  trace finish() {
    trace_.piece_tokens = stated_piece_tokens_.value_or(likely_piece_tokens());
    for (auto& request : trace_.requests) {
      request.arrival = (request.arrival - earliest_) / 1e9;
      const std::size_t needed = (request.input_tokens - 1) / trace_.piece_tokens + 1;
      request.pieces.resize(std::min(request.pieces.size(), needed));
    }
    if (!std::ranges::is_sorted(trace_.requests, {}, &trace_request::arrival))
      std::ranges::stable_sort(trace_.requests, {}, &trace_request::arrival);
    return std::move(trace_);
  }

private:
  absl::Status read_json(std::string_view text) {
    row fields;
    const auto status = parse_into(fields, text);
    if (status.ok())
      return add(std::move(fields), text);
    // A gateway is still writing it, or has died.
    return !lines_.has_line_break() && is_recording_ && may_be_recorded(text) ? absl::OkStatus() : status;
  }

  /// A line that names no column may be a title above the header.
  absl::Status read_header(std::string_view text) {
    for (const char separator : {',', ';', '\t', '|'}) {
      std::vector<std::string> cells;
      split_cells(text, separator, false, cells);
      if (cells.size() > header_.size()) {
        header_ = std::move(cells);
        separator_ = separator;
      }
    }
    const auto column_named = [&](std::string_view name) {
      const auto found = std::ranges::find_if(header_, [&](const auto& cell) { return is_named(cell, name); });
      return found == header_.end() ? std::nullopt : std::optional<std::size_t>{found - header_.begin()};
    };
    for (std::size_t kind = 0; kind < field_count; ++kind)
      columns_[kind] = column_named(field_names[kind]);
    // Mooncake's names bring its milliseconds with them.
    unit_seconds_ = columns_[input] ? 1e-3 : 1;
    for (const auto kind : {time, input, output})
      columns_[kind] = columns_[kind] ? columns_[kind] : column_named(azure_names[kind]);
    if (!columns_[time] && !columns_[input] && !columns_[output]) {
      header_.clear();
      title_ = title_.value_or(std::pair{line_, quote(text)});
      return line_ - title_->first < max_title_lines ? absl::OkStatus() : check_header_followed();
    }
    title_.reset();
    for (const auto kind : {time, input, output}) {
      if (!columns_[kind])
        return invalid("the header {} has no column {}", quote(text), azure_names[kind]);
    }
    return absl::OkStatus();
  }

  absl::Status check_header_followed() {
    if (!title_)
      return absl::OkStatus();
    line_ = title_->first;
    return invalid("{} is neither a JSON object nor a header such as TIMESTAMP,ContextTokens,GeneratedTokens",
                   title_->second);
  }

  absl::Status read_csv(std::string_view text) {
    cells_.clear();
    for (std::size_t bytes = 0; split_cells(text, separator_, bytes > 0, cells_);) {
      bytes += text.size() + 1;
      DYNAMO_ASSIGN_OR_RETURN(const auto more, lines_.next());
      if (!more || bytes > max_line_bytes)
        return invalid("a quote opens and never closes");
      text = *more;
    }
    // Spreadsheets save empty rows, and files that were joined repeat the header.
    if (cells_ == header_ || std::ranges::all_of(cells_, &std::string::empty))
      return absl::OkStatus();
    while (cells_.size() > header_.size() && cells_.back().empty())
      cells_.pop_back();
    if (cells_.size() > header_.size())
      return invalid("the line has {} cells, and the header {}", cells_.size(), header_.size());
    row fields;
    for (std::size_t kind = 0; kind < field_count; ++kind) {
      if (columns_[kind] && *columns_[kind] < cells_.size() && !cells_[*columns_[kind]].empty())
        fields.text[kind] = trimmed(cells_[*columns_[kind]]);
    }
    if (fields.text[ids])
      DYNAMO_RETURN_IF_ERROR(parse_into(fields, *fields.text[ids], ids));
    return add(std::move(fields));
  }

  std::string name_of(field kind) const {
    return columns_[kind] ? graph_file::printable(trimmed(header_[*columns_[kind]])) : std::string{field_names[kind]};
  }

  absl::StatusOr<std::uint32_t> whole(const row& fields, field kind, std::uint32_t least, std::uint32_t most) const {
    const auto& text = *fields.text[kind];
    // 1,000 and 1.000 are a thousand in some countries and one in others.
    const bool is_ambiguous = text.size() > 4 && text.size() < 8 && text.find_first_of(".,") == text.size() - 4;
    const auto number = parse_decimal(text);
    if (!number || is_ambiguous || *number < least || *number > most || *number != std::floor(*number))
      return invalid("{} must be a whole number from {} to {}, not {}", name_of(kind), least, most, quote(text));
    return static_cast<std::uint32_t>(*number);
  }

  /// `json_line` is empty for CSV.
  absl::Status add(row fields, std::string_view json_line = {}) {
    if (const auto& stated = fields.text[version]; stated && parse_decimal(*stated) != recording_version)
      return invalid("trace_version is {}, and this program reads version {}", quote(*stated), recording_version);
    for (const auto kind : {time, input, output}) {
      if (!fields.text[kind])
        return invalid("{} is missing", name_of(kind));
    }
    trace_request request{.pieces = {fields.pieces.begin(), fields.pieces.end()}};
    DYNAMO_ASSIGN_OR_RETURN(request.arrival, times_.read(*fields.text[time], unit_seconds_));
    earliest_ = std::min(earliest_, request.arrival);
    latest_ = std::max(latest_, request.arrival);
    if (!std::isfinite(request.arrival) || latest_ - earliest_ > max_trace_days * 86400e9)
      return invalid("the timestamp {} makes the trace longer than the limit of {} days", quote(*fields.text[time]),
                     max_trace_days);
    DYNAMO_ASSIGN_OR_RETURN(const auto input_tokens, whole(fields, input, 0, max_trace_tokens));
    DYNAMO_ASSIGN_OR_RETURN(const auto output_tokens, whole(fields, output, 0, max_trace_tokens));
    request.input_tokens = std::max(input_tokens, 1U);
    request.output_tokens = std::max(output_tokens, 1U);
    DYNAMO_RETURN_IF_ERROR(read_piece_size(fields));
    if (fields.text[version])
      DYNAMO_RETURN_IF_ERROR(read_recorded(fields, request));
    if (fields.text[version] && fields.text[images] && !json_line.empty()) {
      DYNAMO_ASSIGN_OR_RETURN(request.images, read_images(json_line, request.input_tokens));
    }
    pieces_ += request.pieces.size() + request.images.size();
    if (trace_.requests.size() == max_trace_requests || pieces_ > max_trace_pieces)
      return invalid("a trace may hold {} requests and {} hash_ids; use a part of this one", max_trace_requests,
                     max_trace_pieces);
    trace_.requests.push_back(std::move(request));
    return absl::OkStatus();
  }

  absl::Status read_piece_size(const row& fields) {
    if (!fields.text[piece])
      return absl::OkStatus();
    DYNAMO_ASSIGN_OR_RETURN(const auto tokens, whole(fields, piece, 1, max_trace_tokens));
    if (stated_piece_tokens_.value_or(tokens) != tokens)
      return invalid("block_size is {}, and {} in earlier lines", tokens, *stated_piece_tokens_);
    stated_piece_tokens_ = tokens;
    return absl::OkStatus();
  }

  /// Other traces may use these names for something else.
  absl::Status read_recorded(const row& fields, trace_request& request) {
    is_recording_ = true;
    if (fields.text[strict_priority]) {
      DYNAMO_ASSIGN_OR_RETURN(request.strict_priority, whole(fields, strict_priority, 0, UINT32_MAX));
    }
    if (const auto& text = fields.text[priority]) {
      const auto number = parse_decimal(*text);
      if (!number)
        return invalid("priority must be a number, not {}", quote(*text));
      request.priority = static_cast<float>(std::clamp(*number, -1e38L, 1e38L));
    }
    if (const auto& name = fields.text[model]) {
      const auto [known, is_new] = models_.try_emplace(*name, models_.size());
      if (models_.size() > max_models)
        return invalid("a trace may name {} models", max_models);
      if (is_new)
        trace_.models.push_back(*name);
      request.model = known->second;
    }
    return absl::OkStatus();
  }

  /// Mooncake's, unless there are too many ids for that and a smaller power of two suits every request.
  std::uint32_t likely_piece_tokens() const {
    for (auto tokens = mooncake_piece_tokens; tokens > 0; tokens /= 2) {
      const auto suits = [&](const trace_request& request) {
        const auto count = request.pieces.size();
        return count == 0 || ((count - 1) * tokens < request.input_tokens && request.input_tokens / tokens <= count);
      };
      if (std::ranges::all_of(trace_.requests, suits))
        return tokens;
    }
    return mooncake_piece_tokens;
  }

  line_reader lines_;
  std::size_t line_ = 0;
  std::vector<std::string> header_;                           // Empty for JSON.
  std::optional<std::pair<std::size_t, std::string>> title_;  // The first line, while no header has followed it.
  std::vector<std::string> cells_;
  std::array<std::optional<std::size_t>, field_count> columns_;
  char separator_ = ',';
  time_reader times_;
  double unit_seconds_ = 1e-3;
  double earliest_ = 0;  // These two, and the arrivals until `finish`, are nanoseconds after the first line's time.
  double latest_ = 0;
  std::size_t pieces_ = 0;
  std::optional<std::uint32_t> stated_piece_tokens_;
  bool is_recording_ = false;
  absl::flat_hash_map<std::string, std::uint32_t> models_;
  trace trace_;
};

}  // namespace

absl::StatusOr<trace> read_trace(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored))
    return invalid("the trace {} is a folder", path.string());
  const unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  if (!file)
    return invalid("cannot read the trace {}: {}", path.string(), std::generic_category().message(errno));
  trace_reader reader{file.get()};
  if (const auto status = reader.read(); !status.ok())
    return invalid("{}:{}: {}", path.string(), reader.line(), message_of(status));
  auto result = reader.finish();
  if (result.requests.empty())
    return invalid("the trace {} holds no requests", path.string());
  return result;
}

}  // namespace dynamo::sim
