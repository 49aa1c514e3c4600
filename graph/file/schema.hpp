#pragma once

#include <string>

namespace dynamo::graph_file {

/// A JSON Schema (draft 7) for graph files, made from `key_table` and the kinds that this program has registered. It
/// knows each kind's keys and the form of their values. Only `validate` knows the rules that span nodes.
std::string json_schema();

}  // namespace dynamo::graph_file
