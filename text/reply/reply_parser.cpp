#include "text/reply/reply_parser.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "text/reply/call_reader.hpp"
#include "text/reply/markers.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_message_header_bytes = 256;

constexpr std::array think_openers{markers::think};
constexpr std::array think_closers{markers::think_end};
constexpr std::array hermes_markers{markers::tool_call, markers::tool_call_end};
constexpr std::array qwen_markers{markers::tool_call, markers::tool_call_end, markers::parameter};
constexpr std::array parameter_closers{markers::parameter_end};
constexpr std::array llama_markers{markers::python_tag};
constexpr std::array mistral_markers{markers::mistral_calls, markers::mistral_id, markers::mistral_arguments};
// DeepSeek's own templates show no tools, so its models may have been asked for the Hermes format.
constexpr std::array deepseek_markers{markers::deepseek_calls,    markers::deepseek_calls_end, markers::deepseek_call,
                                      markers::deepseek_call_end, markers::deepseek_separator, markers::tool_call,
                                      markers::tool_call_end};
constexpr std::array channel_markers{markers::start,   markers::channel, markers::constrain,
                                     markers::message, markers::end,     markers::call};

std::span<const std::string_view> call_markers(tool_format format) {
  switch (format) {
    case tool_format::hermes:
      return hermes_markers;
    case tool_format::qwen3_coder:
      return qwen_markers;
    case tool_format::llama3:
      return llama_markers;
    case tool_format::mistral:
      return mistral_markers;
    case tool_format::deepseek:
      return deepseek_markers;
    case tool_format::gpt_oss:
      break;
  }
  return channel_markers;
}

bool opens_call(std::string_view marker) {
  return marker == markers::tool_call || marker == markers::mistral_calls || marker == markers::deepseek_call;
}

bool is_blank_character(std::string_view character) {
  return markers::white_space.find(character.front()) != std::string_view::npos;
}

bool header_has(std::string_view header, std::string_view part) {
  return header.find(part) != std::string_view::npos;
}

bool may_be_message_header(std::string_view text) {
  if (text.size() > max_message_header_bytes)
    return false;
  text = markers::trim(text);
  return std::ranges::any_of(std::array<std::string_view, 3>{"<|", "to=", "assistant"}, [&](std::string_view start) {
    return text.starts_with(start) || start.starts_with(text);
  });
}

}  // namespace

reply_parser::reply_parser(const reply_format& format, std::shared_ptr<const json> tools, std::string_view prompt,
                           bool is_constrained_json)
    : format_{format.reasoning == reasoning_format::gpt_oss ? tool_format::gpt_oss : format.tools},
      has_channels_{format_ == tool_format::gpt_oss},
      shows_reasoning_{format.reasoning != reasoning_format::none},
      is_constrained_json_{is_constrained_json},
      tools_{std::move(tools)} {
  if (has_channels_) {
    stage_ = stage::header;
    held_ = markers::open_header(prompt);
    if (!held_.empty())
      start_message();
  } else if (!shows_reasoning_ || markers::trim(prompt).ends_with(markers::think_end)) {
    stage_ = stage::answer_start;
  } else if (markers::trim(prompt).ends_with(markers::think)) {
    stage_ = stage::reasoning;
  }
}

void reply_parser::push(std::string_view text, std::vector<reply_piece>& out) {
  while (!text.empty()) {
    const auto character = first_character(text);
    take(character);
    text.remove_prefix(character.size());
  }
  std::ranges::move(ready_, std::back_inserter(out));
  ready_.clear();
}

void reply_parser::finish(std::vector<reply_piece>& out) {
  for (const auto rest = std::exchange(undecided_, {}); const char& byte : rest)
    if (!is_utf8_continuation(byte))
      take_plain(first_character({&byte, rest.data() + rest.size()}));
  // gpt-oss ends a call with a stop token, which never comes here.
  if (stage_ == stage::call && has_channels_)
    end_call();
  else if (stage_ == stage::call || (stage_ == stage::header && (header_has(held_, "to=") || !held_.starts_with("<|"))))
    abandon_call();
  if (stage_ != stage::reasoning && !follows_call_)
    release_gap();
  held_.clear();
  gap_.clear();
  push({}, out);
}

bool reply_parser::needs_token(std::string_view special_token) const {
  if (shows_reasoning_ && !has_channels_ && (special_token == markers::think || special_token == markers::think_end))
    return true;
  return (tools_ || has_channels_) && std::ranges::count(call_markers(format_), special_token) > 0;
}

std::span<const std::string_view> reply_parser::awaited_markers() const {
  if (stage_ == stage::document || (stage_ == stage::call && progress_.is_in_string))
    return {};
  if (has_channels_)
    return channel_markers;
  if (stage_ == stage::start)
    return think_openers;
  if (stage_ == stage::reasoning)
    return think_closers;
  if (!tools_)
    return {};
  return is_in_parameter_ ? parameter_closers : call_markers(format_);
}

void reply_parser::take(std::string_view character) {
  undecided_ += character;
  while (!undecided_.empty()) {
    const auto awaited = awaited_markers();
    const auto found = std::ranges::find_if(awaited, [&](auto marker) { return marker.starts_with(undecided_); });
    if (found != awaited.end()) {
      if (found->size() == undecided_.size()) {
        undecided_.clear();
        take_marker(*found);
      }
      return;
    }
    const auto first = first_character(undecided_);
    if (stage_ == stage::start && !is_blank_character(first)) {
      stage_ = stage::answer_start;
      continue;
    }
    take_plain(first);
    undecided_.erase(0, first.size());
  }
}

void reply_parser::take_plain(std::string_view character) {
  switch (stage_) {
    case stage::reasoning:
      if (!is_blank_character(character)) {
        emit(reply_piece::kind::reasoning, std::exchange(gap_, {}));
        emit(reply_piece::kind::reasoning, character);
      } else if (has_reasoning_) {
        gap_ += character;
      }
      break;
    case stage::header:
      held_ += character;
      if (!may_be_message_header(held_))
        abandon_call();
      break;
    case stage::call:
      take_call(character);
      break;
    case stage::document:
      emit(reply_piece::kind::content, character);
      break;
    default:
      take_text(character);
  }
}

void reply_parser::take_marker(std::string_view marker) {
  if (has_channels_) {
    take_channel_marker(marker);
  } else if (marker == markers::think || marker == markers::think_end) {
    gap_.clear();
    stage_ = marker == markers::think ? stage::reasoning : stage::answer_start;
    has_reasoning_ = marker == markers::think_end;
  } else if (stage_ == stage::call) {
    take_call_marker(marker);
  } else {
    take_text_marker(marker);
  }
}

void reply_parser::take_text(std::string_view character) {
  const bool is_at_start = stage_ != stage::text;
  const bool is_llama = tools_ && format_ == tool_format::llama3;
  if (is_blank_character(character) && is_at_start && has_reasoning_)
    return;
  if ((is_blank_character(character) && !has_channels_ && (tools_ || stage_ == stage::start)) ||
      (is_llama && follows_call_ && character == ";")) {
    gap_ += character;
  } else if (is_llama && character == "{" && !(is_constrained_json_ && is_at_start)) {
    // Only the tag sets a call apart from JSON in the middle of an answer.
    if (is_at_start || follows_call_ || opener_ == markers::python_tag) {
      start_call({});
      take_call(character);
    } else {
      release_gap();
      emit(reply_piece::kind::content, character);
    }
  } else {
    release_gap();
    emit(reply_piece::kind::content, character);
    stage_ = is_at_start && is_constrained_json_ ? stage::document : stage::text;
  }
}

void reply_parser::take_text_marker(std::string_view marker) {
  stage_ = stage::text;
  if (opens_call(marker)) {
    start_call(marker);
  } else if (marker == markers::python_tag || marker == markers::deepseek_calls) {
    gap_ += marker;
    opener_ = marker;
    follows_call_ = false;
  } else if (marker != markers::deepseek_calls_end || !follows_call_) {
    release_gap();
    emit(reply_piece::kind::content, marker);
  }
}

void reply_parser::take_call(std::string_view character) {
  held_ += character;
  if (is_in_parameter_)
    return;
  const bool was_open = progress_.depth > 0;
  progress_.take(character.front());
  const bool has_no_closer = format_ == tool_format::llama3 || format_ == tool_format::mistral;
  if (has_no_closer && was_open && progress_.depth == 0)
    end_call();
}

void reply_parser::take_call_marker(std::string_view marker) {
  if (opens_call(marker) || marker == markers::python_tag) {
    abandon_call();
    take_text_marker(marker);
    return;
  }
  held_ += marker;
  is_in_parameter_ = marker == markers::parameter;
  if (marker == markers::tool_call_end || marker == markers::deepseek_call_end)
    end_call();
}

void reply_parser::take_channel_marker(std::string_view marker) {
  const bool ends_message = marker == markers::end || marker == markers::call;
  if (stage_ == stage::call)
    end_call();
  if (stage_ == stage::header && ends_message)
    abandon_call();
  if (stage_ == stage::reasoning)
    gap_.clear();
  stage_ = stage::header;
  if (!ends_message)
    held_ += marker;
  if (marker == markers::message)
    start_message();
}

void reply_parser::start_message() {
  if (header_has(held_, "to=")) {
    progress_ = {};
    stage_ = stage::call;
    return;
  }
  if (header_has(held_, "analysis")) {
    stage_ = shows_reasoning_ ? stage::reasoning : stage::text;
    gap_ = shows_reasoning_ && has_reasoning_ ? "\n" : "";
  } else {
    stage_ = is_constrained_json_ ? stage::document : stage::text;
  }
  held_.clear();
}

void reply_parser::start_call(std::string_view opener) {
  held_ = opener;
  progress_ = {};
  stage_ = stage::call;
}

void reply_parser::end_call() {
  auto calls = tools_ ? read_calls(format_, held_, *tools_) : std::vector<written_call>{};
  if (calls.empty()) {
    abandon_call();
    return;
  }
  for (auto& call : calls) {
    ready_.push_back({reply_piece::kind::call_start, std::move(call.name)});
    ready_.push_back({reply_piece::kind::arguments, std::move(call.arguments)});
  }
  held_.clear();
  gap_.clear();
  opener_ = {};
  follows_call_ = true;
  stage_ = stage::text;
}

void reply_parser::abandon_call() {
  release_gap();
  emit(reply_piece::kind::content, std::exchange(held_, {}));
  is_in_parameter_ = false;
  stage_ = stage::text;
}

void reply_parser::release_gap() {
  if (follows_call_ && !has_content_)
    gap_ = std::string{markers::trim(gap_)};
  emit(reply_piece::kind::content, gap_);
  gap_.clear();
  opener_ = {};
  follows_call_ = false;
}

void reply_parser::emit(reply_piece::kind what, std::string_view text) {
  if (text.empty())
    return;
  (what == reply_piece::kind::content ? has_content_ : has_reasoning_) = true;
  if (ready_.empty() || ready_.back().what != what)
    ready_.push_back({what, {}});
  ready_.back().text += text;
}

}  // namespace dynamo
