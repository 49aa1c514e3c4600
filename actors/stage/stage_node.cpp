#include "actors/stage/stage_node.hpp"

#include <algorithm>
#include <utility>

#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {

stage_node::stage_node(std::shared_ptr<node_context> context, inspector inspect, std::filesystem::path model_folder)
    : context_{std::move(context)}, inspect_{std::move(inspect)}, model_folder_{std::move(model_folder)} {}

void stage_node::receive(pb::ToRouter& message) {
  if (message.has_job()) {
    if (const auto status = process(*message.mutable_job()->mutable_sequence()); !status.ok()) {
      fail_job(*context_, message.job(), status);
      return;
    }
  }
  pass_along(*context_, std::move(message));
}

absl::Status stage_node::process(pb::Sequence& sequence) {
  auto& text = *sequence.mutable_text();
  auto prompt = text.prompt();
  const auto asked_tokens = static_cast<int>(sequence.stop().max_tokens());
  int max_tokens = asked_tokens;
  DYNAMO_RETURN_IF_ERROR(inspect_(sequence.request_id(), prompt, max_tokens));
  sequence.mutable_stop()->set_max_tokens(std::clamp(max_tokens, 1, asked_tokens));
  if (prompt == text.prompt())
    return absl::OkStatus();

  if (!tokenizer_) {
    DYNAMO_ASSIGN_OR_RETURN(tokenizer_, model_folder_.empty() ? tokenizer::bytes() : tokenizer::load(model_folder_));
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto tokens, tokenizer_->encode(prompt, text.add_special_tokens()));
  sequence.mutable_prompt()->Assign(tokens.begin(), tokens.end());
  text.set_prompt(std::move(prompt));
  return absl::OkStatus();
}

}  // namespace dynamo
