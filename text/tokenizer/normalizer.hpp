#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "text/tokenizer/fragment.hpp"
#include "text/tokenizer/tokenizer_file.hpp"

namespace dynamo::tokenizing {

/// The "normalizer" of tokenizer.json: rewrites text before it is split.
class normalizer {
public:
  /// Rewrites a fragment that is not empty. The result is a part of it, or all that the step wrote to `storage`.
  using step = std::function<absl::StatusOr<fragment>(fragment input, std::string& storage)>;

  static absl::StatusOr<normalizer> read(const section& settings);

  /// The result points into `input` or into `storage`.
  absl::StatusOr<fragment> apply(fragment input, std::string& storage) const;

private:
  std::vector<step> steps_;
};

}  // namespace dynamo::tokenizing
