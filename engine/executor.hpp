#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "engine/batch_plan.hpp"
#include "engine/timing/work.hpp"
#include "kernels/kv_layout.hpp"

namespace dynamo {

/// This worker's share of the host's cores.
struct cpu_share {
  int threads = 1;
  std::vector<int> cores;  ///< The compute threads stay on these; empty leaves them free.
  bool may_spin = true;    ///< False if the cores are shared with other workers: idle threads sleep at once.
};

struct gpu_share {
  int index = 0;
  int sharers = 1;            ///< The ranks that the graph puts on it.
  bool fills_memory = false;  ///< Its share of the memory takes the place of `kv_cache_bytes`.
};

struct executor_options {
  std::uint64_t kv_cache_bytes = 0;  ///< The pool gets as many whole blocks as fit. Fewer than one is an error.
  std::string kv_dtype = "f16";
  int block_size = 16;
  int max_step_tokens = 512;
  int max_step_sequences = 64;  ///< Also bounds the samples of a step.
  cpu_share cpu;
  std::optional<gpu_share> gpu;  ///< Without one, a native model runs on the CPU.
  bool quantizes = false;        ///< The weights, to int8.
};

/// How many blocks of that size the pool gets.
absl::StatusOr<int> count_blocks(const executor_options& options, std::uint64_t block_bytes);

struct executor_info {
  std::string weights_fingerprint;  ///< Equal for copies of a model; differs if its weights or its arithmetic do.
  int context_length = 0;
  int vocab_size = 0;
  bool echoes = false;      ///< The output is the prompt, so it ends with it and stop tokens do not apply.
  int default_output = 0;   ///< For an engine that never stops of itself: the length of an output with no limit.
  std::string device;       ///< For the log, such as "cpu (AVX2, 2 threads)".
  int embedding_width = 0;  ///< The floats that stand for one token of an image. 0 if the model takes no images.
  kv_layout kv;
  std::optional<int> gpu;       ///< Where the pool lies, if not in host memory.
  int steps_in_flight = 1;      ///< With 2, a step may be launched before the one that it follows has ended.
  bool checks_guesses = false;  ///< A token is the same alone or as one of a run, so several can be drawn in a step.
  std::vector<timed_step>
      calibration;  ///< Steps that it has timed before serving, so that its costs are known at once.
};

/// The result of an engine that has no more to say, and no stop token to say so with.
inline constexpr token_id no_more_tokens = -1;

/// A model and a KV pool on one device. It runs plans and knows nothing of requests.
class executor {
public:
  /// One result for each sample of the plan. An error means that the device is lost.
  using completion = std::function<void(absl::StatusOr<std::vector<sample_result>>)>;

  /// Waits for the steps in flight.
  virtual ~executor() = default;

  virtual const executor_info& info() const = 0;

  /// The address range of this rank's part of the pool, for registering with a transport. A block that no step in
  /// flight uses may be read or overwritten at any time, and its unused slots may hold any bits.
  virtual std::span<std::byte> kv_memory() = 0;

  /// Returns at once, and calls `done`, on any thread, when the step's fence has passed. Steps end in order,
  /// and `plan` stays untouched until then.
  virtual void launch(const batch_plan& plan, completion done) = 0;
};

}  // namespace dynamo
