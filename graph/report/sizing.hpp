/// The answer of `size`, for people and for programs.
#pragma once

#include <string>
#include <vector>

#include "graph/size/trial.hpp"

namespace dynamo::report {

struct sizing_answer {
  const sizing::problem& given;
  sizing::survey found;
  std::vector<sizing::trial> trials;  ///< The winner is first.
  std::string trace_file;             ///< These two are as the user would name them.
  std::string graph_file;
};

/// The winner's graph, with comments that say what it was made for.
std::string as_graph(const sizing_answer& answer);

std::string as_text(const sizing_answer& answer);

/// One line.
std::string as_json(const sizing_answer& answer);

std::string as_html(const sizing_answer& answer);

}  // namespace dynamo::report
