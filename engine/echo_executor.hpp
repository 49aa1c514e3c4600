#pragma once

#include <memory>

#include "base/status.hpp"
#include "engine/executor.hpp"

namespace dynamo {

/// An engine with no model, whose output is the prompt. It stores each token in its KV slot and reads the answer back
/// from there, so a fault in paging, caching or transfer shows as a wrong answer. A slot takes 1 KiB.
absl::StatusOr<std::unique_ptr<executor>> make_echo_executor(const executor_options& options);

}  // namespace dynamo
