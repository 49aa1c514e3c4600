/// The files of configs/, which are found relative to the program. See cmake/shipped_graphs.cmake.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace dynamo::cli {

/// Sorted, and without ".yaml". Empty if the program was copied away from them.
std::vector<std::string> shipped_graph_names();

std::optional<std::filesystem::path> find_shipped_graph(const std::string& name);

}  // namespace dynamo::cli
