#include "actors/gateway/frontend/frontend.hpp"

#include <algorithm>
#include <set>

#include "actors/gateway/frontend/image_prompt.hpp"
#include "actors/gateway/frontend/model_catalog.hpp"
#include "actors/gateway/frontend/prompt_cache.hpp"
#include "actors/gateway/frontend/reply_shape.hpp"
#include "actors/gateway/frontend/request_checks.hpp"
#include "actors/gateway/frontend/running_request.hpp"
#include "actors/gateway/frontend/text_model.hpp"
#include "actors/gateway/metrics/gateway_meters.hpp"
#include "actors/worker_status.hpp"
#include "base/scramble.hpp"
#include "base/units.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_counted_tokens = std::size_t{1} << 21U;
constexpr std::size_t max_passed_bytes = std::size_t{64} << 20U;
constexpr std::size_t max_spelled_bytes = std::size_t{16} << 20U;

absl::Status with_share_of_images(const absl::Status& error, std::uint64_t image_tokens) {
  if (!absl::IsOutOfRange(error))
    return error;
  return blame(field_of(error),
               make_error(error.code(),
                          "{}; images take {} of the prompt's tokens, which `detail` and the gateway's "
                          "max_image_tokens can lower",
                          message_of(error), image_tokens));
}

}  // namespace

/// What the choices of a request have in common.
struct frontend::draft {
  pb::Sequence pattern;
  stop_matcher stops;
  std::uint64_t seed = 0;
  std::optional<reply_parser> parser;
};

struct frontend::encoded_prompt {
  std::vector<token_id> tokens;
  std::string text;
  bool add_special_tokens = false;
};

frontend::frontend(const model_catalog& catalog, const catalog_entry& entry, request_meters meters,
                   std::shared_ptr<speculator> next_turns, std::weak_ptr<image_loader> images, dispatcher& graph)
    : key_{entry.model.key()},
      name_{entry.model.name()},
      model_{entry.text},
      format_{format_for(entry.model, model_->chat.ok() ? model_->chat->format() : reply_format{})},
      max_choices_{catalog.settings.max_choices()},
      max_pin_ms_{catalog.settings.max_pin_ttl_ms()},
      image_settings_{image_settings_of(catalog.settings)},
      has_stages_{catalog.has_stages},
      splits_reasoning_{format_for(entry.model, {.reasoning = reasoning_format::think}).reasoning !=
                        reasoning_format::none},
      earlier_turns_{std::make_shared<prompt_cache>(catalog.settings.prompt_cache_bytes())},
      meters_{std::move(meters)},
      speculator_{std::move(next_turns)},
      image_loader_{std::move(images)},
      recorder_{catalog.recorder},
      graph_{graph} {
  for (const auto& node : catalog.spec.nodes()) {
    if (node.model() != key_)
      continue;
    worker_nodes_.push_back(node.name());
    passes_chats_ =
        passes_chats_ || (node.worker().engine() == pb::OPENAI && !node.worker().external().takes_rendered_chats());
    if (const auto size = node.worker().block_size(); size > 0 && (block_size_ == 0 || size < block_size_))
      block_size_ = size;
  }
}

absl::StatusOr<request_handle> frontend::submit(const text_request& what, event_sink sink) const {
  const auto running = std::make_shared<running_request>(graph_, std::move(sink), meters_, what.origin);
  auto status = begin(what, running);
  if (status.ok())
    return request_handle{running};
  running->refuse(status);
  return status;
}

absl::Status frontend::begin(const text_request& what, const std::shared_ptr<running_request>& running) const {
  DYNAMO_ASSIGN_OR_RETURN(auto common, draft_of(what, running->id()));
  const auto* chat = std::get_if<chat_prompt>(&what.input);
  if (chat == nullptr) {
    DYNAMO_RETURN_IF_ERROR(constrain(what.rules, nullptr, {}, "", common.pattern));
    for (const auto& raw : std::get<std::vector<raw_prompt>>(what.input)) {
      DYNAMO_ASSIGN_OR_RETURN(const auto prompt, encode_raw(raw, what.echo));
      DYNAMO_RETURN_IF_ERROR(add_choices(what, common, prompt, *running));
    }
    return start(*running);
  }

  DYNAMO_RETURN_IF_ERROR(model_->chat.status());
  DYNAMO_RETURN_IF_ERROR(check_tools(chat->tools.get(), what.rules));
  DYNAMO_ASSIGN_OR_RETURN(auto rendered, model_->chat->render(*chat, image_settings_.max_images()));
  // Also if there are images, so that none is fetched for a text that is too long by itself.
  DYNAMO_ASSIGN_OR_RETURN(auto tokens, encode_chat(rendered, common.pattern));
  common.pattern.set_image_token(model_->is_external ? nameless_token : model_->image_token_id);
  if (model_->is_external && (passes_chats_ || !rendered.images.empty())) {
    if (model_->has_own_template)
      return bad_field(
          "messages",
          "has images, which the engine takes only with its own chat template, and the graph names another");
    common.pattern.set_conversation(conversation_for_engine(*chat, what.rules));
    if (common.pattern.conversation().size() * what.n > max_passed_bytes)
      return bad_field("messages", "and the rest of the chat, times `n`, are larger than the limit of " +
                                       format_bytes(max_passed_bytes));
    // The engine parses the reply, and its dialect writes that out again in this format.
    const auto reasoning = splits_reasoning_ ? reasoning_format::think : reasoning_format::none;
    common.parser = parser_for(what.rules, chat->tools, {.reasoning = reasoning}, "");
  } else {
    DYNAMO_RETURN_IF_ERROR(constrain(what.rules, chat->tools.get(), format_, rendered.text, common.pattern));
    common.parser = parser_for(what.rules, chat->tools, format_, rendered.text);
  }
  if (what.speculative_prefill && passes_chats_)
    return bad_field("nvext.agent_hints.speculative_prefill", "is not supported by the openai engine");
  if (!rendered.images.empty()) {
    DYNAMO_RETURN_IF_ERROR(token_budget(*model_, what, tokens.size()).status());
    return load_images(what, std::move(common), std::move(rendered), running);
  }
  DYNAMO_RETURN_IF_ERROR(add_choices(what, common, {std::move(tokens), std::move(rendered.text)}, *running));
  if (what.speculative_prefill)
    running->speculate({model_, *chat, common.pattern, std::max(block_size_, 1U)}, speculator_);
  return start(*running);
}

absl::StatusOr<frontend::draft> frontend::draft_of(const text_request& what, const std::string& id) const {
  const auto* raw = std::get_if<std::vector<raw_prompt>>(&what.input);
  const auto prompts = raw == nullptr ? 1 : raw->size();
  if (prompts == 0)
    return bad_field("prompt", "must not be empty");
  DYNAMO_RETURN_IF_ERROR(check_at_least("n", what.n, 1));
  if (std::cmp_greater(what.n, max_choices_ / prompts))
    return bad_field(
        prompts > max_choices_ ? "prompt" : "n",
        fmt::format("asks for more than the limit of {} choices in one request (the gateway's max_choices)",
                    max_choices_));
  DYNAMO_ASSIGN_OR_RETURN(auto pattern, pattern_of(*model_, what));
  DYNAMO_ASSIGN_OR_RETURN(auto stops, stop_matcher_of(what));
  pattern.set_model(key_);
  pattern.set_request_id(id);
  *pattern.mutable_hints() = what.hints;
  pattern.mutable_hints()->set_pin_ms(
      what.pin_is_optional && model_->is_external ? 0 : std::min(what.hints.pin_ms(), max_pin_ms_));
  if (meters_.gateway->recent.is_watched(std::chrono::steady_clock::now()))
    pattern.set_explain_routing(true);
  // Scrambled twice, so that choice 1 under seed 5 is not choice 0 under seed 6.
  return draft{std::move(pattern), std::move(stops), scramble(what.seed ? *what.seed : random_id())};
}

absl::StatusOr<std::vector<token_id>> frontend::encode_chat(const rendered_chat& chat, pb::Sequence& pattern) const {
  const auto& text = chat.text;
  if (text.size() <= prompt_cache::least_part_bytes || model_->images || !chat.images.empty())
    return encode_prompt(*model_, text, /*is_chat=*/true);
  const auto format = graph_.kv_format(key_);
  const auto root = root_hash(format.weights(), pattern.cache_salt());
  const auto block_size = format.block_size() > 0 ? format.block_size() : std::max(block_size_, 1U);
  auto found = earlier_turns_->encode(*model_->vocabulary, text, most_tokens_to_count(*model_), root, block_size);
  if (!found.ok())
    return check_encoded(*model_, found.status(), /*is_chat=*/true);
  auto& known = *pattern.mutable_known_hashes();
  known.set_root(root.low);
  known.set_block_size(block_size);
  known.set_hashes(pack_hashes(found->hashes));
  return check_encoded(*model_, std::move(found->tokens), /*is_chat=*/true);
}

absl::StatusOr<frontend::encoded_prompt> frontend::encode_raw(const raw_prompt& raw, bool echoes) const {
  if (const auto* text = std::get_if<std::string>(&raw)) {
    if (text->empty())
      return bad_field("prompt", "must not be empty");
    DYNAMO_ASSIGN_OR_RETURN(auto tokens, encode_prompt(*model_, *text, /*is_chat=*/false));
    return encoded_prompt{std::move(tokens), *text, true};
  }
  if (model_->is_external && !model_->has_files)
    return bad_field("prompt", "must be text, since the graph names no model whose tokenizer could read ids");
  DYNAMO_ASSIGN_OR_RETURN(auto tokens, check_prompt_ids(*model_, std::get<std::vector<std::int64_t>>(raw)));
  auto text = echoes || has_stages_ ? model_->vocabulary->decode(tokens, false) : "";
  return encoded_prompt{std::move(tokens), std::move(text), false};
}

absl::Status frontend::load_images(text_request what, draft common, rendered_chat chat,
                                   const std::shared_ptr<running_request>& running) const {
  const auto loader = image_loader_.lock();
  if (!loader)
    return absl::UnavailableError("the server is shutting down");
  what.input = chat_prompt{};  // Lets go of the request's body, which no limit of the loader's counts.
  what.rules = {};
  std::vector<image_source> sources;
  sources.reserve(chat.images.size());
  for (auto& image : chat.images)
    sources.push_back({image.field, std::exchange(image.url, {})});
  auto go_on = [self = shared_from_this(), running, request = std::move(what), shared = std::move(common),
                marked = std::move(chat)](const absl::StatusOr<std::vector<loaded_image>>& loaded) mutable {
    try {
      auto prompt = !loaded.ok()                ? loaded.status()
                    : self->model_->is_external ? image_prompt::attach(marked.text, *loaded)
                                                : image_prompt::expand(*self->model_->images, self->image_settings_,
                                                                       marked.text, marked.images, *loaded);
      const auto image_tokens = prompt.ok() ? prompt->image_tokens : 0;
      const auto status =
          prompt.ok() ? self->start_with_images(request, shared, *std::move(prompt), *running) : prompt.status();
      if (!status.ok())
        running->fail(with_share_of_images(status, image_tokens));
    } catch (const std::bad_alloc&) {
      running->fail(absl::ResourceExhaustedError("there is no memory for the prompt; try again shortly"));
    }
  };
  DYNAMO_ASSIGN_OR_RETURN(auto ticket, loader->load(std::move(sources), image_settings_, std::move(go_on)));
  running->await(std::move(ticket));
  return absl::OkStatus();
}

absl::Status frontend::start_with_images(const text_request& what, draft& common, image_prompt chat,
                                         running_request& running) const {
  DYNAMO_ASSIGN_OR_RETURN(auto tokens, encode_prompt(*model_, chat.text, /*is_chat=*/true));
  // A tokenizer that normalizes can make the token out of other text.
  if (const auto found = std::ranges::count(tokens, common.pattern.image_token());
      std::cmp_not_equal(found, chat.image_tokens))
    return bad_field("messages",
                     fmt::format("gives {} image tokens, but its images have {}", found, chat.image_tokens));
  common.pattern.mutable_images()->Add(chat.images.begin(), chat.images.end());
  DYNAMO_RETURN_IF_ERROR(add_choices(what, common, {std::move(tokens), std::move(chat.text)}, running));
  return start(running, chat.files);
}

absl::Status frontend::add_choices(const text_request& what, draft& common, const encoded_prompt& prompt,
                                   running_request& running) const {
  auto& pattern = common.pattern;
  DYNAMO_ASSIGN_OR_RETURN(const auto max_tokens, token_budget(*model_, what, prompt.tokens.size()));
  pattern.mutable_prompt()->Assign(prompt.tokens.begin(), prompt.tokens.end());
  pattern.mutable_stop()->set_max_tokens(max_tokens);
  if (has_stages_) {
    pattern.mutable_text()->set_prompt(prompt.text);
    pattern.mutable_text()->set_add_special_tokens(prompt.add_special_tokens);
  }
  const bool echoes = what.echo && !std::holds_alternative<chat_prompt>(what.input);
  const choice_decoder decoder{model_->vocabulary, what, common.stops, common.parser, echoes ? prompt.text : ""};
  for (std::int64_t i = 0; i < what.n; ++i) {
    pattern.set_id(random_id());
    pattern.mutable_sampling()->set_seed(scramble(++common.seed));
    running.add_choice(pattern, decoder, i == 0);
  }
  return absl::OkStatus();
}

absl::Status frontend::start(running_request& running,
                             const std::vector<std::shared_ptr<const std::string>>& files) const {
  if (recorder_)
    running.record(recorder_, name_);
  return explain(running.start(files));
}

absl::Status frontend::can_serve() const {
  return explain(graph_.can_serve(key_));
}

/// Keys hold paths, so they are for the log alone.
absl::Status frontend::explain(const absl::Status& refusal) const {
  if (!absl::IsUnavailable(refusal))
    return refusal;
  const auto members = graph_.topology();
  for (const auto& node : worker_nodes_) {
    std::set<bool> serves_ours;
    for (const auto& replica : members.replicas())
      if (replica.node() == node && replica.state() == pb::Replica::READY)
        serves_ours.insert(replica.model() == key_);
    if (serves_ours == std::set{false})
      return make_error(
          refusal.code(),
          "{}: the replicas of '{}' have another model or served_name than this gateway's graph gives them",
          message_of(refusal), node);
  }
  return refusal;
}

absl::StatusOr<const text_model*> frontend::with_tokenizer() const {
  if (model_->is_external && !model_->has_files)
    return bad_field("model", "has no tokenizer here, since the graph names no files for it");
  return model_.get();
}

absl::StatusOr<std::vector<token_id>> frontend::tokenize(const std::string& text, bool add_special_tokens) const {
  DYNAMO_ASSIGN_OR_RETURN(const auto* model, with_tokenizer());
  auto tokens = model->vocabulary->encode(text, add_special_tokens, max_counted_tokens);
  if (!tokens.ok())
    return bad_field("prompt", "cannot be tokenized: " + message_of(tokens.status()));
  return tokens;
}

absl::StatusOr<std::vector<token_id>> frontend::tokenize(const chat_prompt& chat) const {
  DYNAMO_ASSIGN_OR_RETURN(const auto* model, with_tokenizer());
  DYNAMO_RETURN_IF_ERROR(model->chat.status());
  DYNAMO_RETURN_IF_ERROR(check_tools(chat.tools.get(), {}));
  DYNAMO_ASSIGN_OR_RETURN(const auto rendered, model->chat->render(chat, image_settings_.max_images()));
  if (!rendered.images.empty())
    return bad_field("messages", "has images, whose tokens are counted only when a reply is asked for");
  auto tokens = model->encode_chat(rendered.text, max_counted_tokens);
  if (!tokens.ok())
    return bad_field("messages", "cannot be tokenized: " + message_of(tokens.status()));
  return tokens;
}

absl::StatusOr<std::string> frontend::detokenize(const std::vector<std::int64_t>& ids) const {
  DYNAMO_ASSIGN_OR_RETURN(const auto* model, with_tokenizer());
  std::size_t bytes = 0;
  for (const auto id : ids) {
    if (id < 0 || std::cmp_greater_equal(id, model->vocab_size))
      return bad_field("tokens",
                       fmt::format("has the id {}, but the model's ids run from 0 to {}", id, model->vocab_size - 1));
    bytes += model->vocabulary->token_bytes(static_cast<token_id>(id)).size();
  }
  if (bytes > max_spelled_bytes)
    return bad_field("tokens", "spells more than the limit of " + format_bytes(max_spelled_bytes));
  return model->vocabulary->decode(std::vector<token_id>{ids.begin(), ids.end()}, /*skip_special=*/false);
}

absl::Status frontend::can_chat() const {
  return model_->chat.status();
}

std::shared_ptr<const media::image_processor> frontend::image_processor() const {
  return model_->images;
}

std::uint32_t frontend::context_tokens() const {
  return model_->listed_context_tokens;
}

}  // namespace dynamo
