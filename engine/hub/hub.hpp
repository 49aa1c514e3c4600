#pragma once

#include <filesystem>
#include <string>

#include "base/status.hpp"

namespace dynamo {

struct model_source {
  std::filesystem::path folder;
  /// The commit of a hub model. Empty for a folder that the user named.
  std::string revision;
};

enum class model_parts {
  /// Just config.json.
  config_only,
  /// Configuration, tokenizer, chat templates, and settings for images and pooling, without weights.
  text_only,
  everything,
};

/// Finds the model `name`, which is a folder or a hub name with an optional "@revision". What the Hugging Face cache
/// lacks of `parts` is downloaded, with progress on stderr; a cache that lacks nothing is used without any network
/// call. Threads and processes may ask for the same model at once.
absl::StatusOr<model_source> resolve_model(const std::string& name, model_parts parts);

namespace hub {
struct settings;
}

/// The same, with `options` in place of the environment's.
absl::StatusOr<model_source> resolve_model(const std::string& name, model_parts parts, const hub::settings& options);

/// Whether `resolve_model` would ask the hub for what this host lacks of `name`.
bool can_download(const std::string& name, const hub::settings& options);

}  // namespace dynamo
