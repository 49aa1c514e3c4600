#include "actors/worker_status.hpp"

#include <algorithm>
#include <bit>

namespace dynamo {

static_assert(std::endian::native == std::endian::little && sizeof(block_hash) == 16);

pb::BlockEvent to_proto(const block_run& run) {
  pb::BlockEvent event;
  event.set_stored(run.stored);
  event.mutable_hashes()->assign(reinterpret_cast<const char*>(run.hashes.data()),
                                 run.hashes.size() * sizeof(block_hash));
  return event;
}

block_run from_proto(const pb::BlockEvent& event) {
  block_run run{.stored = event.stored()};
  run.hashes.resize(event.hashes().size() / sizeof(block_hash));
  std::copy_n(event.hashes().data(), run.hashes.size() * sizeof(block_hash),
              reinterpret_cast<char*>(run.hashes.data()));
  return run;
}

pb::Backlog to_proto(const backlog& on_hand) {
  pb::Backlog result;
  result.set_sequences(on_hand.sequences);
  result.set_blocks(on_hand.blocks);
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
                   .prompt_context = static_cast<double>(on_hand.prompt_context())}};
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
