#pragma once

#include <string>

#include "engine/model/packed_model.hpp"

namespace dynamo::bench {

/// A model of that config.json with seeded random weights, which are the same numbers for every packer.
absl::StatusOr<packed_model> make_random_model(const std::string& config_json, const matrix_packer& packer);

}  // namespace dynamo::bench
