#include "actors/stage/stage_node.hpp"

#include <algorithm>
#include <utility>

#include "text/image_token.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {
namespace {

/// The lengths of the runs of `token`. An image's positions follow from those, so their sum is not enough.
template <class Tokens>
std::vector<std::size_t> runs_of(const Tokens& prompt, token_id token) {
  std::vector<std::size_t> runs;
  for (bool in_run = false; const auto each : prompt) {
    if (!std::exchange(in_run, each == token) && each == token)
      runs.push_back(0);
    if (in_run)
      ++runs.back();
  }
  return runs;
}

absl::StatusOr<std::vector<token_id>> encode_again(const tokenizer& vocabulary, const pb::Sequence& sequence,
                                                   const std::string& prompt) {
  const auto token = sequence.image_token();
  if (token == 0 && sequence.images().empty())
    return vocabulary.encode(prompt, sequence.text().add_special_tokens());
  const auto spelling = vocabulary.token_bytes(token);
  if (spelling.empty())
    return absl::InternalError("a stage's tokenizer lacks the model's image token");
  DYNAMO_ASSIGN_OR_RETURN(auto tokens, image_token{spelling}.encode(vocabulary, prompt));
  if (!sequence.images().empty() && runs_of(tokens, token) != runs_of(sequence.prompt(), token))
    return invalid("a stage has rewritten the prompt so that its '{}' tokens no longer match its images", spelling);
  return tokens;
}

}  // namespace

stage_node::stage_node(std::shared_ptr<node_context> context, inspector inspect,
                       std::map<std::string, std::filesystem::path> model_folders, std::chrono::milliseconds timeout,
                       runner run, snapshot_store snapshots)
    : context_{std::move(context)},
      life_{*context_},
      watchdog_{*context_, timeout, "stage_timeout"},
      inspect_{std::move(inspect)},
      model_folders_{std::move(model_folders)},
      snapshots_{std::move(snapshots)},
      run_{std::move(run)} {}

void stage_node::on_topology() {
  // Their gateways have sent them again, or are gone.
  std::erase_if(waiting_, [this](const pb::ToRouter& each) { return !context_->members().has(each.job().gateway()); });
  const auto& members = context_->members();
  const auto before = std::exchange(before_, members);
  for (const auto role : {pb::STAGE, pb::ROUTER})
    for (const auto* next : before.with_role(role))
      if (!members.has(next->id()))
        for (const auto* gateway : members.with_role(pb::GATEWAY))
          tell<pb::ToGateway>(*context_, gateway->id(), [&](auto& message) { message.set_cut_off(next->id()); });
  life_.on_topology();
}

void stage_node::receive(pb::ToRouter& message) {
  if (message.has_job()) {
    waiting_.push_back(std::move(message));
    start_next();
  } else if (message.has_cleared()) {
    life_.on_cleared(message.header().from());
  } else if (message.has_cancel()) {
    const auto id = message.cancel();
    if (id == current_id_)
      current_cancelled_ = true;
    else if (std::erase_if(waiting_, [id](const pb::ToRouter& each) { return each.job().sequence().id() == id; }) == 0)
      pass_along(*context_, std::move(message));
  }
}

void stage_node::start_next() {
  if (current_id_ != 0 || waiting_.empty())
    return;
  const auto awaited =
      std::ranges::find_if(waiting_, [](const pb::ToRouter& each) { return !each.job().sequence().hints().idle(); });
  const auto next = awaited != waiting_.end() ? awaited : waiting_.begin();
  current_id_ = next->job().sequence().id();
  current_cancelled_ = false;
  watchdog_.on_launch();
  run_([this, message = std::move(*next)]() mutable {
    auto verdict = process(*message.mutable_job()->mutable_sequence());
    context_->post([this, processed = std::move(message), verdict = std::move(verdict)]() mutable {
      finish(std::move(processed), verdict);
    });
  });
  waiting_.erase(next);
}

void stage_node::finish(pb::ToRouter message, const absl::Status& verdict) {
  watchdog_.on_completion();
  // While a reload rolls this node, another replica may know a model that this one does not.
  if (absl::IsUnavailable(verdict))
    tell<pb::ToGateway>(*context_, message.job().gateway(),
                        [&](auto& news) { news.mutable_lost()->set_id(current_id_); });
  else if (!verdict.ok())
    fail_job(*context_, message.job().gateway(), current_id_, verdict);
  else if (!current_cancelled_)
    pass_along(*context_, std::move(message));
  current_id_ = 0;
  start_next();
}

absl::StatusOr<const tokenizer*> stage_node::tokenizer_of(const std::string& model) {
  const auto folder = model_folders_.find(model);
  if (folder == model_folders_.end())
    return absl::UnavailableError("a stage does not know the model yet");
  auto& loaded = tokenizers_[model];
  if (!loaded) {
    DYNAMO_ASSIGN_OR_RETURN(loaded,
                            folder->second.empty() ? tokenizer::bytes() : tokenizer::load(folder->second, snapshots_));
  }
  return loaded.get();
}

absl::Status stage_node::process(pb::Sequence& sequence) {
  if (!sequence.has_text())  // It was admitted before a reload brought the first stage.
    return absl::OkStatus();
  auto& text = *sequence.mutable_text();
  auto prompt = text.prompt();
  const auto asked_tokens = static_cast<int>(sequence.stop().max_tokens());
  int max_tokens = asked_tokens;
  DYNAMO_RETURN_IF_ERROR(inspect_(sequence.request_id(), prompt, max_tokens));
  sequence.mutable_stop()->set_max_tokens(std::clamp(max_tokens, 1, asked_tokens));
  if (max_tokens < asked_tokens)
    sequence.mutable_stop()->clear_is_open_ended();
  if (prompt == text.prompt())
    return absl::OkStatus();
  if (!sequence.conversation().empty())
    return absl::PermissionDeniedError(
        "a stage has changed the prompt, but the engine renders this chat itself and would not see that");

  DYNAMO_ASSIGN_OR_RETURN(const auto* vocabulary, tokenizer_of(sequence.model()));
  DYNAMO_ASSIGN_OR_RETURN(const auto tokens, encode_again(*vocabulary, sequence, prompt));
  sequence.clear_known_hashes();
  sequence.mutable_prompt()->Assign(tokens.begin(), tokens.end());
  text.set_prompt(std::move(prompt));
  return absl::OkStatus();
}

}  // namespace dynamo
