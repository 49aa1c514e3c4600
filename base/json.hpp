#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.hpp"

namespace dynamo {

/// Objects keep their order, which chat templates show. Finding a key is linear in the size of the object.
using json = nlohmann::ordered_json;

inline constexpr int default_json_depth = 64;

/// Parses untrusted text in time linear in its size. Errors say where the text goes wrong and do not quote it.
absl::StatusOr<json> parse_json(std::string_view text, int max_depth = default_json_depth);

/// The same for MessagePack, whose maps must have text for keys.
absl::StatusOr<json> parse_msgpack(std::string_view bytes);

/// These read what a peer has sent, whatever its shape. The first is null if there is no such member or element.
const json& member_of(const json& object, const char* name);
const json& element_of(const json& array, std::size_t index);
std::string text_or_empty(const json& value);
std::optional<std::int64_t> integer_of(const json& value);

/// Reads a file that holds one JSON object. Errors name the file; a missing one is kNotFound.
absl::StatusOr<json> read_json_object(const std::filesystem::path& path);

/// Compact text, with U+FFFD in place of bytes that are not UTF-8.
std::string dump_json(const json& value);

}  // namespace dynamo
