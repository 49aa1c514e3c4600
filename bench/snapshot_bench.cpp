// Times saving and mapping a snapshot of the size of a small model's weights, and a tokenizer with and without one.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "base/files.hpp"
#include "base/snapshot.hpp"
#include "measure.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo::bench {
namespace {

constexpr std::size_t payload_bytes = 300'000'000;

/// Prints the median CPU time of five calls.
absl::Status report(std::string_view what, absl::FunctionRef<absl::Status()> call) {
  std::vector<double> times;
  for (int round = 0; round < 5; ++round) {
    const auto start = thread_seconds();
    DYNAMO_RETURN_IF_ERROR(call());
    times.push_back(thread_seconds() - start);
  }
  std::ranges::sort(times);
  fmt::print("  {}: {:.1f} ms\n", what, times[times.size() / 2] * 1e3);
  return absl::OkStatus();
}

absl::Status measure_container(const snapshot_store& store) {
  snapshot_id id{.kind = "bench"};
  const auto fill = [](snapshot_draft& draft) -> absl::Status {
    DYNAMO_ASSIGN_OR_RETURN(const auto payload, draft.reserve("", payload_bytes));
    std::ranges::fill(payload, std::byte{1});
    return absl::OkStatus();
  };
  fmt::print("{} MB\n", payload_bytes / 1'000'000);
  DYNAMO_RETURN_IF_ERROR(report("fill and publish", [&] {
    std::filesystem::remove(store.file_of(id));
    return store.open_or_build(id, fill).status();
  }));
  return report("map and verify", [&] { return store.open(id).status(); });
}

absl::Status measure_tokenizer(const snapshot_store& store, const std::filesystem::path& folder,
                               std::string_view text) {
  DYNAMO_ASSIGN_OR_RETURN(const auto saved, tokenizer::load(folder, store));
  fmt::print("{}: {} tokens\n", folder.string(), saved->vocab_size());
  DYNAMO_RETURN_IF_ERROR(report("compile", [&] { return tokenizer::load(folder).status(); }));
  DYNAMO_RETURN_IF_ERROR(report("restore", [&] { return tokenizer::load(folder, store).status(); }));
  return report(fmt::format("encode {} bytes", text.size()), [&] { return saved->encode(text, false).status(); });
}

absl::Status run(const snapshot_store& store, std::span<char*> arguments) {
  if (arguments.size() < 2)
    return invalid("usage: snapshot_bench TEXT_FILE MODEL_FOLDER...");
  DYNAMO_ASSIGN_OR_RETURN(const auto text, read_text_file(arguments[0], std::size_t{16} << 20U));
  DYNAMO_RETURN_IF_ERROR(measure_container(store));
  for (const auto* folder : arguments.subspan(1))
    DYNAMO_RETURN_IF_ERROR(measure_tokenizer(store, folder, text));
  return absl::OkStatus();
}

}  // namespace
}  // namespace dynamo::bench

int main(int argc, char** argv) {
  const auto folder = std::filesystem::temp_directory_path() / fmt::format("dynamo-snapshot-bench-{}", ::getpid());
  const auto status = dynamo::bench::run({true, folder}, {argv + 1, argv + argc});
  std::filesystem::remove_all(folder);
  if (!status.ok())
    fmt::print(stderr, "{}\n", dynamo::message_of(status));
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
