#include "actors/worker_status.hpp"

#include <algorithm>
#include <bit>

#include "engine/kv/known_hashes.hpp"
#include "transport/image_marks.hpp"

namespace dynamo {

static_assert(std::endian::native == std::endian::little && sizeof(block_hash) == 16);

block_chain hash_blocks(const pb::Sequence& sequence, const pb::KvFormat& format) {
  std::vector<token_id> joined;
  std::span<const token_id> tokens{sequence.prompt().data(), static_cast<std::size_t>(sequence.prompt_size())};
  if (!sequence.output().empty()) {
    joined.assign(tokens.begin(), tokens.end());
    joined.insert(joined.end(), sequence.output().begin(), sequence.output().end());
    tokens = joined;
  }
  const std::size_t size = format.block_size();
  const auto root = root_hash(format.weights(), sequence.cache_salt());
  auto chain = known_hashes(sequence, root, size);
  chain.reserve(tokens.size() / size);
  auto hash = chain.empty() ? root : chain.back();
  const auto images = mark_images(sequence);
  for (std::size_t first = chain.size() * size; first + size < tokens.size(); first += size)
    chain.push_back(hash = hash_block(hash, tokens.subspan(first, size), static_cast<int>(first), images));
  return chain;
}

std::string pack_hashes(std::span<const block_hash> hashes) {
  return {reinterpret_cast<const char*>(hashes.data()), hashes.size_bytes()};
}

block_chain unpack_hashes(std::string_view bytes) {
  block_chain hashes(bytes.size() / sizeof(block_hash));
  std::copy_n(bytes.begin(), hashes.size() * sizeof(block_hash), reinterpret_cast<char*>(hashes.data()));
  return hashes;
}

pb::BlockEvent to_proto(const block_run& run, pb::Tier tier) {
  pb::BlockEvent event;
  event.set_stored(run.stored);
  event.set_hashes(pack_hashes(run.hashes));
  event.set_tier(tier);
  return event;
}

block_run from_proto(const pb::BlockEvent& event) {
  return {.stored = event.stored(), .hashes = unpack_hashes(event.hashes())};
}

pb::Backlog to_proto(const backlog& on_hand) {
  pb::Backlog result;
  result.set_sequences(on_hand.sequences);
  result.set_blocks(on_hand.blocks);
  result.set_leaving(on_hand.leaving);
  result.set_streams(static_cast<std::uint32_t>(on_hand.work.streams));
  result.set_stream_context(static_cast<std::uint64_t>(on_hand.work.stream_context));
  result.set_prompt_tokens(static_cast<std::uint64_t>(on_hand.work.prompt_tokens));
  result.set_prompt_context(static_cast<std::uint64_t>(on_hand.work.prompt_context));
  return result;
}

backlog from_proto(const pb::Backlog& on_hand) {
  return {.sequences = static_cast<int>(on_hand.sequences()),
          .blocks = static_cast<int>(on_hand.blocks()),
          .work = {.streams = static_cast<double>(on_hand.streams()),
                   .stream_context = static_cast<double>(on_hand.stream_context()),
                   .prompt_tokens = static_cast<double>(on_hand.prompt_tokens()),
                   .prompt_context = static_cast<double>(on_hand.prompt_context())},
          .leaving = on_hand.leaving()};
}

pb::StepCosts to_proto(const step_costs& costs) {
  pb::StepCosts result;
  result.set_step(costs.step);
  result.set_stream(costs.stream);
  result.set_stream_context(costs.stream_context);
  result.set_prompt_token(costs.prompt_token);
  result.set_prompt_context(costs.prompt_context);
  return result;
}

}  // namespace dynamo
