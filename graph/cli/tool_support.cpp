#include "graph/cli/tool_support.hpp"

#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/unique_fd.hpp"
#include "engine/hub/hub.hpp"
#include "graph/cli/console.hpp"
#include "graph/file/validate.hpp"
#include "graph/file/values.hpp"
#include "graph/sim/synthetic.hpp"
#include "graph/sim/trace_file.hpp"
#include "graph/sim/trace_images.hpp"

namespace dynamo::cli {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using graph_file::quote;

constexpr std::array synthetic_flags{"--requests",   "--isl",    "--osl",          "--spread",
                                     "--burstiness", "--prefix", "--prefixes",     "--turns",
                                     "--turn-gap",   "--images", "--image-tokens", "--image-pool"};

absl::StatusOr<sim::trace> make_load(flag_reader& flags, sim::synthetic_load load) {
  if (!flags.has("--rate") && std::ranges::none_of(synthetic_flags, [&](const auto* flag) { return flags.has(flag); }))
    return invalid("expected a load: --trace FILE, or a synthetic one such as --rate 20 --isl 2000 --osl 200");
  flags.count("--requests", 1, sim::max_trace_requests, load.requests);
  flags.count("--isl", 1, sim::max_trace_tokens, load.input_tokens);
  flags.count("--osl", 1, sim::max_trace_tokens, load.output_tokens);
  flags.number("--spread", 0, 10, load.spread);
  flags.number("--burstiness", 0, 10, load.burstiness);
  flags.count("--prefix", 0, sim::max_trace_tokens, load.prefix_tokens);
  flags.count("--prefixes", 1, sim::max_trace_requests, load.prefixes);
  flags.count("--turns", 1, 10'000, load.turns);
  flags.seconds("--turn-gap", "0s", "24h", load.turn_seconds);
  if ((flags.has("--image-tokens") || flags.has("--image-pool")) && !flags.has("--images"))
    return invalid("--image-tokens and --image-pool need --images N");
  flags.count("--images", 0, sim::max_request_images, load.images);
  flags.count("--image-tokens", 1, 65'536, load.image_tokens);
  flags.count("--image-pool", 1, sim::max_trace_requests, load.image_pool);
  DYNAMO_RETURN_IF_ERROR(flags.status());
  return sim::synthesize(load);
}

absl::StatusOr<sim::trace> read_named_trace(flag_reader& flags, const std::string& file, double rate) {
  for (const auto* flag : synthetic_flags)
    flags.exclude(flag, "--trace", "it describes a synthetic load");
  DYNAMO_RETURN_IF_ERROR(flags.status());
  if (file.empty())
    return invalid("the value of --trace is empty");
  DYNAMO_ASSIGN_OR_RETURN(auto load, sim::read_trace(file == "-" ? "/dev/stdin" : graph_file::expand_home(file)));
  if (flags.has("--rate"))
    DYNAMO_RETURN_IF_ERROR(sim::set_rate(load, rate));
  return load;
}

/// 0 if it can be written, or else why not. It leaves no file behind, and does not wait for a pipe's reader.
int writing_error(const fs::path& path) {
  if (const unique_fd made{::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)}) {
    ::unlink(path.c_str());
    return 0;
  }
  if (errno != EEXIST)
    return errno;
  if (std::error_code ignored; fs::is_directory(path, ignored))
    return EISDIR;
  return ::faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) == 0 ? 0 : errno;
}

}  // namespace

void flag_reader::count(const std::string& flag, std::uint32_t least, std::uint32_t most, std::uint32_t& value) {
  if (const auto* text = given_.find(flag)) {
    const auto read = graph_file::count(least, most)({flag, *text});
    status_.Update(read.status());
    value = read.ok() ? read->count() : value;
  }
}

void flag_reader::number(const std::string& flag, double least, double most, double& value) {
  if (const auto* text = given_.find(flag)) {
    const bool is_valid = absl::SimpleAtod(*text, &value) && value >= least && value <= most;
    if (!is_valid)
      status_.Update(invalid("{} must be a number from {} to {}, not {}", flag, least, most, quote(*text)));
  }
}

void flag_reader::seconds(const std::string& flag, std::string_view least, std::string_view most, double& value) {
  if (const auto* text = given_.find(flag)) {
    const auto read = graph_file::duration(least, most)({flag, *text});
    status_.Update(read.status());
    value = read.ok() ? static_cast<double>(read->number) / 1000 : value;
  }
}

void flag_reader::seed(std::uint64_t& value) {
  if (const auto* text = given_.find("--seed"); text != nullptr && !absl::SimpleAtoi(*text, &value))
    status_.Update(invalid("--seed must be a whole number from 0 to 2^64 - 1, not {}", quote(*text)));
}

void flag_reader::exclude(const std::string& flag, const std::string& other, std::string_view reason) {
  if (has(flag) && has(other))
    status_.Update(invalid("{} does not go with {}: {}", flag, other, reason));
}

absl::StatusOr<pb::GraphSpec> read_graph_for_simulation(const arguments& given) {
  if (given.operands.empty() && given.find("out") == nullptr)
    return invalid("expected a graph file; see --help");
  DYNAMO_ASSIGN_OR_RETURN(const auto written, read_graph(given));
  DYNAMO_ASSIGN_OR_RETURN(const auto resolved, graph_file::validate(written));
  auto graph = resolved.spec();
  for (auto& model : *graph.mutable_models()) {
    if (model.source().empty())
      continue;
    DYNAMO_ASSIGN_OR_RETURN(const auto found, resolve_model(model.source(), model_parts::text_only));
    model.set_folder(found.folder.string());
  }
  return graph;
}

std::vector<tool::flag> load_flags() {
  return {{"--trace", "FILE", "Mooncake JSONL, Azure CSV or a gateway's recording; - is standard input"},
          {"--rate", "R", "Requests a second, on average (default: the trace's, or 10)"},
          {"--requests", "N", "Synthetic: how many (default 1000)"},
          {"--isl", "N", "Synthetic: mean prompt tokens (default 1000)"},
          {"--osl", "N", "Synthetic: mean output tokens (default 200)"},
          {"--spread", "X", "Synthetic: the lengths' deviation over their mean (default 0)"},
          {"--burstiness", "X", "Synthetic: 0 is even, 1 is Poisson (the default), more is burstier"},
          {"--prefix", "N", "Synthetic: tokens that prompts share at their start (default 0)"},
          {"--prefixes", "N", "Synthetic: how many such prefixes there are (default 1)"},
          {"--turns", "N", "Synthetic: requests in each conversation (default 1)"},
          {"--turn-gap", "TIME", "Synthetic: mean time between turns (default 30s)"},
          {"--images", "N", "Synthetic: images that each turn adds to its text (default 0)"},
          {"--image-tokens", "N", "Synthetic: the tokens of each (default 1024)"},
          {"--image-pool", "N", "Synthetic: draw them from N images (default: each is new)"},
          {"--day", "SWING", "Repeat the load for a day whose peak rate is SWING times its trough"},
          {"--day-length", "TIME", "How long that day is (default 24h)"},
          {"--seed", "N", "For all that is random (default 1)"}};
}

absl::StatusOr<sim::trace> read_load(const arguments& given) {
  flag_reader flags{given};
  sim::synthetic_load synthetic;
  double swing = 1;
  double day_seconds = 86400;
  flags.seed(synthetic.seed);
  flags.number("--rate", 1e-4, 1e7, synthetic.rate);
  flags.number("--day", 1, 1000, swing);
  flags.seconds("--day-length", "1s", "168h", day_seconds);
  if (flags.has("--day-length") && !flags.has("--day"))
    return invalid("--day-length needs --day SWING");
  const auto* file = given.find("--trace");
  auto load = file != nullptr ? read_named_trace(flags, *file, synthetic.rate) : make_load(flags, synthetic);
  return load.ok() && flags.has("--day") ? sim::shape_into_day(*load, swing, day_seconds / 3600) : std::move(load);
}

absl::StatusOr<std::optional<fs::path>> choose_output_file(const arguments& given, const std::string& flag) {
  const auto* name = given.find(flag);
  if (name == nullptr)
    return std::nullopt;
  if (name->empty() || name->starts_with('-'))
    return invalid("{} needs the name of a file, not {}", flag, quote(*name));
  auto path = graph_file::expand_home(*name);
  auto inputs = given.operands;
  if (const auto* trace = given.find("--trace"))
    inputs.push_back(*trace == "-" ? "/dev/stdin" : *trace);
  for (const auto& input : inputs) {
    if (std::error_code ignored; fs::equivalent(graph_file::expand_home(input), path, ignored))
      return invalid("{} would overwrite the input {}; name another file", flag, input);
  }
  if (const int cause = writing_error(path); cause != 0)
    return invalid("{}: cannot write {}: {}", flag, path.string(), std::generic_category().message(cause));
  return path;
}

absl::Status write_output_file(const fs::path& path, std::string_view content) {
  const unique_fd file{::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)};
  if (!file)
    return system_error("cannot write " + path.string(), errno);
  return write_all(file.get(), content, path.string());
}

void silence_log() {
  if (const char* level = std::getenv("DYNAMO_LOG"); level == nullptr || *level == '\0')
    spdlog::set_level(spdlog::level::off);
}

progress_line::progress_line()
    : is_terminal_{::isatty(STDERR_FILENO) == 1},
      start_{std::chrono::steady_clock::now()},
      next_{start_ + (is_terminal_ ? 1s : 5s)} {}

progress_line::~progress_line() {
  if (is_showing_)
    write_all(STDERR_FILENO, "\r\x1B[K", "").IgnoreError();
}

void progress_line::show(std::string_view activity, double share) {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_)
    return;
  next_ = now + (is_terminal_ ? 200ms : 10s);
  const auto line = fmt::format("{}: {:.0f}% after {} s", activity, 100 * share, (now - start_) / 1s);
  is_showing_ = is_terminal_;
  if (is_terminal_)
    write_all(STDERR_FILENO, "\r" + line + "\x1B[K", "").IgnoreError();
  else
    tell(line);
}

}  // namespace dynamo::cli
