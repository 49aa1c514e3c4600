#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "engine/executor.hpp"

namespace dynamo {

/// Turns texts into embeddings with a model of the BERT family. One thread at a time calls `embed`.
class text_encoder {
public:
  /// An error names what is not supported.
  static absl::StatusOr<std::unique_ptr<text_encoder>> load(const std::filesystem::path& folder, const cpu_share& cpu,
                                                            std::optional<int> gpu);

  text_encoder() = default;
  text_encoder(const text_encoder&) = delete;
  text_encoder& operator=(const text_encoder&) = delete;
  virtual ~text_encoder() = default;

  virtual int width() const = 0;
  /// Of one input, with its special tokens.
  virtual int max_tokens() const = 0;
  virtual int vocab_size() const = 0;
  /// For the log.
  virtual std::string device() const = 0;

  /// Blocks, and returns `width` floats for each input, whatever it is batched with. An input has its special tokens.
  /// One that is empty, too long or outside the vocabulary is an invalid argument. Any other error is a lost device.
  virtual absl::StatusOr<std::vector<float>> embed(std::span<const std::vector<token_id>> inputs) = 0;
};

}  // namespace dynamo
