#pragma once

#include <algorithm>
#include <string_view>

/// What models write around their calls and their reasoning.
namespace dynamo::markers {

inline constexpr std::string_view think = "<think>";
inline constexpr std::string_view think_end = "</think>";

inline constexpr std::string_view tool_call = "<tool_call>";
inline constexpr std::string_view tool_call_end = "</tool_call>";

inline constexpr std::string_view function = "<function=";
inline constexpr std::string_view function_end = "</function>";
inline constexpr std::string_view parameter = "<parameter=";
inline constexpr std::string_view parameter_end = "</parameter>";

inline constexpr std::string_view python_tag = "<|python_tag|>";

inline constexpr std::string_view mistral_calls = "[TOOL_CALLS]";
inline constexpr std::string_view mistral_id = "[CALL_ID]";
inline constexpr std::string_view mistral_arguments = "[ARGS]";

inline constexpr std::string_view deepseek_calls = "<｜tool▁calls▁begin｜>";
inline constexpr std::string_view deepseek_calls_end = "<｜tool▁calls▁end｜>";
inline constexpr std::string_view deepseek_call = "<｜tool▁call▁begin｜>";
inline constexpr std::string_view deepseek_call_end = "<｜tool▁call▁end｜>";
inline constexpr std::string_view deepseek_separator = "<｜tool▁sep｜>";

inline constexpr std::string_view start = "<|start|>";
inline constexpr std::string_view channel = "<|channel|>";
inline constexpr std::string_view constrain = "<|constrain|>";
inline constexpr std::string_view message = "<|message|>";
inline constexpr std::string_view end = "<|end|>";
inline constexpr std::string_view call = "<|call|>";
inline constexpr std::string_view recipient = "to=functions.";

inline constexpr std::string_view white_space = " \t\r\n";

inline std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(white_space), text.size()));
  return text.substr(0, text.find_last_not_of(white_space) + 1);
}

/// The header of the gpt-oss message that `prompt` leaves open, or nothing.
inline std::string_view open_header(std::string_view prompt) {
  return prompt.ends_with(message) ? prompt.substr(std::min(prompt.rfind(channel), prompt.size())) : "";
}

}  // namespace dynamo::markers
