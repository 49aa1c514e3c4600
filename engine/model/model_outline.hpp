#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"

namespace dynamo {

/// The little that must be known of a model that another engine runs, whatever its architecture. 0 is unknown.
struct model_outline {
  std::int64_t context_length = 0;
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::vector<token_id> eos_tokens;
};

/// From config.json, and from generation_config.json if that is there.
absl::StatusOr<model_outline> load_model_outline(const std::filesystem::path& folder);

}  // namespace dynamo
