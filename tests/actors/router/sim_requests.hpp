/// Sim workers, and requests for them.
#pragma once

#include <utility>
#include <vector>

#include "../virtual_graph.hpp"

namespace dynamo::test {

inline std::vector<replica_id> add_sims(virtual_graph& graph, int count, int blocks = 1000) {
  std::vector<replica_id> workers(count);
  for (auto& id : workers)
    id = graph.add_worker(pb::DECODE, virtual_graph::sim_of(blocks));
  return workers;
}

/// Letters, which a sim worker with no model takes. Prompts with the same `topic` share `shared` tokens.
inline std::vector<token_id> question(int topic, int shared, int own = 0, int variant = 0) {
  std::vector<token_id> tokens(shared, topic);
  tokens.resize(shared + own, 128 + variant);
  return tokens;
}

inline const outcome& ask(virtual_graph& graph, pb::Sequence sequence, replica_id gateway = virtual_graph::gateway_id) {
  sequence.set_explain_routing(true);
  const auto& result = graph.submit(std::move(sequence), gateway);
  graph.run_until([&] { return result.finish != pb::UNFINISHED; });
  graph.run_for({});
  return result;
}

}  // namespace dynamo::test
