/// What the tools have in common: reading their flags, graph and load, and writing files and progress.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/cli/tools.hpp"
#include "graph/sim/trace.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo::cli {

/// Each call sets `value` if its flag is given. The first mistake is kept for `status`.
class flag_reader {
public:
  explicit flag_reader(const arguments& given) : given_{given} {}

  bool has(const std::string& flag) const { return given_.find(flag) != nullptr; }

  void count(const std::string& flag, std::uint32_t least, std::uint32_t most, std::uint32_t& value);
  void number(const std::string& flag, double least, double most, double& value);
  /// The flag and the bounds are written with a unit, as in a graph file.
  void seconds(const std::string& flag, std::string_view least, std::string_view most, double& value);
  void seed(std::uint64_t& value);

  /// It is a mistake to give both.
  void exclude(const std::string& flag, const std::string& other, std::string_view reason);

  const absl::Status& status() const { return status_; }

private:
  const arguments& given_;
  absl::Status status_;
};

/// The graph of a tool that `takes_graph`, validated and with its models' folders. No weights are fetched.
absl::StatusOr<pb::GraphSpec> read_graph_for_simulation(const arguments& given);

/// --trace, --seed, and the flags that make up or reshape a load.
std::vector<tool::flag> load_flags();
absl::StatusOr<sim::trace> read_load(const arguments& given);

/// The file that `flag` names, if it is given. Fails if that cannot be written, or is an operand or the --trace.
absl::StatusOr<std::optional<std::filesystem::path>> choose_output_file(const arguments& given,
                                                                        const std::string& flag);
absl::Status write_output_file(const std::filesystem::path& path, std::string_view content);

/// Keeps simulated actors out of the log, unless DYNAMO_LOG asks for them.
void silence_log();

/// On standard error, once a job has proved long: a line that rewrites itself on a terminal, or else one now and then.
class progress_line {
public:
  progress_line();
  progress_line(const progress_line&) = delete;
  progress_line& operator=(const progress_line&) = delete;
  ~progress_line();

  /// Cheap enough to call for every request.
  void show(std::string_view activity, double share);

private:
  bool is_terminal_;
  bool is_showing_ = false;
  std::chrono::steady_clock::time_point start_;
  std::chrono::steady_clock::time_point next_;
};

}  // namespace dynamo::cli
