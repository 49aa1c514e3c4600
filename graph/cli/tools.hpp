/// The commands that work on a graph or a model and then exit. Each has a file of its own.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/cli/arguments.hpp"

namespace dynamo::cli {

struct tool {
  struct flag {
    std::string name;
    std::string value;  ///< What the help calls it. Empty for a switch, which is in `arguments::values` if it is given.
    std::string help;
  };

  std::string name;
  std::string summary;
  std::string usage;
  std::string examples;
  bool takes_graph = false;        ///< With --model and --set; see `read_graph`.
  std::vector<std::string> words;  ///< What its operand may be, if that is one of a few words.
  std::vector<flag> flags;
  absl::Status (*run)(const arguments& given) = nullptr;  ///< kInvalidArgument is bad usage.
};

std::span<const tool> tools();

}  // namespace dynamo::cli
