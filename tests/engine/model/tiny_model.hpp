#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/types.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

struct tensor_data {
  std::string type;
  std::vector<std::uint64_t> shape;
  std::string bytes;
};

/// The bytes of a safetensors file.
std::string safetensors_file(const std::string& header, const std::string& data);

/// One of the random models of scripts/expected/logits.py and vision.py.
struct tiny_model {
  static const std::vector<tiny_model>& all();
  static const std::vector<tiny_model>& with_vision();
  static tiny_model named(const std::string& name);

  /// Applies a JSON merge patch to the configuration.
  void configure(const std::string& patch);
  void save(const scratch_folder& folder) const;

  std::string name;
  std::string config;
  int shards = 1;
  std::map<std::string, tensor_data> tensors;

  std::vector<token_id> prompt;
  std::vector<int> positions;
  std::vector<std::vector<float>> logits;  ///< What transformers computes at each of the positions.
};

}  // namespace dynamo::test
