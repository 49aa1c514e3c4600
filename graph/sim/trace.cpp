#include "graph/sim/trace.hpp"

#include <algorithm>
#include <span>
#include <string>

#include "base/scramble.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo::sim {
namespace {

/// The other tokens are below it.
constexpr token_id image_token = 255;

}  // namespace

void make_prompt(const trace& load, std::size_t index, std::uint32_t copy, pb::Sequence& sequence) {
  const auto& request = load.requests[index];
  sequence.mutable_prompt()->Resize(static_cast<int>(request.input_tokens), 0);
  const std::span prompt{sequence.mutable_prompt()->mutable_data(), request.input_tokens};
  for (const auto& image : request.images) {
    std::ranges::fill(prompt.subspan(image.at, image.tokens), image_token);
    auto& added = *sequence.add_images();
    added.set_key(std::to_string(scramble(image.id + scramble(copy)) + image.tokens));
    added.set_tokens(image.tokens);
    sequence.set_image_token(image_token);
  }
  // Block hashes are chained, so a run need only begin with its name.
  const auto name_run = [&](std::size_t first, std::size_t end, std::uint64_t name) {
    name = scramble(name + scramble(copy));
    for (auto place = first; place < std::min(end, prompt.size()) && name != 0; ++place) {
      if (prompt[place] != image_token) {
        prompt[place] = static_cast<token_id>(name % image_token);
        name /= image_token;
      }
    }
  };
  for (std::size_t piece = 0; piece < request.pieces.size(); ++piece)
    name_run(piece * load.piece_tokens, (piece + 1) * load.piece_tokens, scramble(request.pieces[piece]));
  name_run(request.pieces.size() * load.piece_tokens, prompt.size(), ~index);
}

}  // namespace dynamo::sim
