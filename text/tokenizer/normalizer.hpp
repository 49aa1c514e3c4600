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

  /// The most counted characters that can become one, which may be infinite.
  double max_shrinkage() const { return max_shrinkage_; }

private:
  std::vector<step> steps_;
  double max_shrinkage_ = 1;
};

}  // namespace dynamo::tokenizing
