#include "graph/profile/tower_timing.hpp"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <array>
#include <future>
#include <memory>
#include <utility>

#include "actors/gateway/frontend/image_prompt.hpp"
#include "transport/error.hpp"

namespace dynamo::profiling {
namespace {

/// A PNG file of one grey pixel. The tower's time depends on the size that it is scaled to, and not on what it shows.
constexpr auto grey_pixel =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg==";
constexpr int most_image_tokens = 64;
constexpr token_id image_token = 1;

absl::StatusOr<double> encode_once(dispatcher& graph, pb::Sequence sequence, std::shared_ptr<const std::string> file) {
  sequence.set_id(random_id());
  sequence.set_cache_salt(std::to_string(sequence.id()));
  const auto outcome = std::make_shared<std::promise<absl::StatusOr<double>>>();
  const auto note = [outcome](const pb::SequenceUpdate& update) {
    if (update.finish() == pb::FAILED)
      outcome->set_value(from_proto(update.error()));
    else if (update.finish() != pb::UNFINISHED)
      outcome->set_value(update.prefill().encoding().ms() / 1000);
  };
  DYNAMO_RETURN_IF_ERROR(graph.submit({{std::move(sequence), note, {std::move(file)}}}));
  return outcome->get_future().get();
}

}  // namespace

absl::StatusOr<double> time_tower(dispatcher& graph, const std::string& model,
                                  const media::image_processor& processor) {
  const auto file = std::make_shared<std::string>();
  absl::Base64Unescape(grey_pixel, file.get());
  DYNAMO_ASSIGN_OR_RETURN(const auto plan, processor.plan({1, 1}, most_image_tokens, 0));
  pb::Sequence sequence;
  sequence.set_model(model);
  sequence.mutable_prompt()->Resize(plan.tokens, image_token);
  sequence.add_prompt(image_token + 1);
  sequence.set_image_token(image_token);
  *sequence.add_images() = describe_image(*file, plan);
  sequence.mutable_sampling()->set_top_p(1);
  sequence.mutable_sampling()->set_repetition_penalty(1);
  sequence.mutable_stop()->set_max_tokens(1);
  std::array<double, 5> rounds{};
  for (auto& seconds : rounds) {
    DYNAMO_ASSIGN_OR_RETURN(seconds, encode_once(graph, sequence, file));
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2] / plan.tokens;
}

}  // namespace dynamo::profiling
