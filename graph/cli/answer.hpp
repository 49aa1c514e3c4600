#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "dynamo/dynamo.hpp"

namespace dynamo::cli {

/// How one request went. With neither `finish` nor `error`, it was cancelled.
struct answer {
  std::string text;
  token_usage usage;
  std::optional<finish_reason> finish;
  std::optional<std::string> error;
  std::chrono::milliseconds elapsed{};
};

}  // namespace dynamo::cli
