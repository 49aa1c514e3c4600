#include "graph/sim/trace.hpp"

#include <algorithm>
#include <span>

#include "base/scramble.hpp"

namespace dynamo::sim {

void make_prompt(const trace& load, std::size_t index, std::uint32_t copy, token_id* tokens) {
  const auto& request = load.requests[index];
  const std::span prompt{tokens, request.input_tokens};
  std::ranges::fill(prompt, 0);
  // Block hashes are chained, so a run need only begin with its name.
  const auto name_run = [&](std::size_t first, std::uint64_t name) {
    name = scramble(name + scramble(copy));
    for (auto place = first; place < std::min(first + sizeof name, prompt.size()); ++place, name >>= 8U)
      prompt[place] = static_cast<token_id>(name & 0xFFU);
  };
  for (std::size_t piece = 0; piece < request.pieces.size(); ++piece)
    name_run(piece * load.piece_tokens, scramble(request.pieces[piece]));
  name_run(request.pieces.size() * load.piece_tokens, ~index);
}

}  // namespace dynamo::sim
