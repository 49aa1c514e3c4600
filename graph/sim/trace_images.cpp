#include "graph/sim/trace_images.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/json.hpp"

namespace dynamo::sim {

absl::StatusOr<std::vector<trace_image>> read_images(std::string_view line, std::uint32_t input_tokens) {
  DYNAMO_ASSIGN_OR_RETURN(const auto root, parse_json(line));
  const auto& list = root.at("images");
  const auto is_image = [](const json& entry) {
    return std::ranges::all_of(std::array{"id", "tokens", "at"},
                               [&](const char* key) { return entry.contains(key) && entry[key].is_number_unsigned(); });
  };
  if (!list.is_array() || list.size() > max_request_images || !std::all_of(list.begin(), list.end(), is_image))
    return invalid(R"(images must be a list of up to {} objects such as {{"id": 7, "tokens": 64, "at": 10}})",
                   max_request_images);
  std::vector<trace_image> images;
  std::uint64_t end = 0;
  for (const auto& entry : list) {
    const auto at = entry["at"].get<std::uint64_t>();
    const auto tokens = entry["tokens"].get<std::uint64_t>();
    if (tokens == 0 || at < end || at > input_tokens || tokens > input_tokens - at)
      return invalid("image {} must have a token or more, after the image before it and within the prompt's {}",
                     images.size() + 1, input_tokens);
    end = at + tokens;
    images.push_back(
        {entry["id"].get<std::uint64_t>(), static_cast<std::uint32_t>(tokens), static_cast<std::uint32_t>(at)});
  }
  return images;
}

}  // namespace dynamo::sim
