#include "graph/cli/shipped_graphs.hpp"

#include <algorithm>

namespace dynamo::cli {
namespace {

namespace fs = std::filesystem;

/// Empty if there is none.
fs::path shipped_graphs_folder() {
  std::error_code failure;
  const auto program = fs::read_symlink("/proc/self/exe", failure);
  if (failure)
    return {};
  for (const auto* place : {"share/dynamo/configs", DYNAMO_GRAPHS_FROM_PROGRAM})
    if (auto folder = fs::canonical(program.parent_path() / place, failure); !failure)
      return folder;
  return {};
}

}  // namespace

std::vector<std::string> shipped_graph_names() {
  std::vector<std::string> found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator{shipped_graphs_folder(), ignored})
    if (entry.path().extension() == ".yaml")
      found.push_back(entry.path().stem().string());
  std::ranges::sort(found);
  return found;
}

std::optional<fs::path> find_shipped_graph(const std::string& name) {
  if (!std::ranges::binary_search(shipped_graph_names(), name))
    return std::nullopt;
  return shipped_graphs_folder() / (name + ".yaml");
}

}  // namespace dynamo::cli
