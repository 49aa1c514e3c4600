#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "kernels/nonlinearity.hpp"

namespace dynamo {

enum class bert_family : std::uint8_t { bert, distilbert, roberta };

/// How the rows of an input's tokens become one.
enum class pooling_mode : std::uint8_t { first, max, mean, sum_over_root, weighted_mean, last };

struct text_encoder_config {
  bert_family family = bert_family::bert;
  int vocab_size = 0;
  int positions = 0;    ///< The rows of their table.
  int token_types = 0;  ///< Likewise. Only the first is used.
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  float norm_epsilon = 1e-12F;
  nonlinearity activation = nonlinearity::gelu_erf;
  token_id padding = -1;  ///< RoBERTa's is also a position, and those of other tokens are counted from the next.

  int max_tokens = 0;
  std::vector<pooling_mode> pooling{pooling_mode::mean};  ///< Their results stand side by side.
  bool normalizes = false;

  int head_size() const { return hidden_size / heads; }
  int width() const { return hidden_size * static_cast<int>(pooling.size()); }
};

/// Reads config.json, and those files of sentence-transformers that the folder has.
absl::StatusOr<text_encoder_config> load_text_encoder_config(const std::filesystem::path& folder);

}  // namespace dynamo
