#include "actors/gateway/frontend/frontend.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "actors/gateway/frontend/image_prompt.hpp"
#include "actors/gateway/frontend/model_catalog.hpp"
#include "actors/gateway/frontend/running_request.hpp"
#include "actors/gateway/frontend/text_model.hpp"
#include "base/scramble.hpp"
#include "base/units.hpp"
#include "kernels/sampling.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_stop_bytes = std::size_t{16} << 10;
constexpr std::size_t max_cache_salt_bytes = 1024;

/// Dividing logits by less would overflow, and the outcome is the greedy one anyway.
constexpr double min_temperature = 1e-5;

template <class Number>
absl::Status check_range(std::string_view field, Number value, std::type_identity_t<Number> low,
                         std::type_identity_t<Number> high) {
  if (low <= value && value <= high)  // False for NaN.
    return absl::OkStatus();
  return bad_field(field, fmt::format("must be between {} and {}, but is {}", low, high, value));
}

absl::Status check_at_least(std::string_view field, std::int64_t value, std::int64_t low) {
  return value >= low ? absl::OkStatus() : bad_field(field, fmt::format("must be at least {}, but is {}", low, value));
}

/// Without its files, only an external engine knows its model's vocabulary.
std::uint32_t id_limit(const text_model& model) {
  return model.is_external && !model.has_files ? std::numeric_limits<token_id>::max() : model.vocab_size;
}

absl::StatusOr<token_id> check_token(const text_model& model, std::string_view field, std::int64_t id) {
  if (id >= 0 && std::cmp_less(id, id_limit(model)))
    return static_cast<token_id>(id);
  return bad_field(field,
                   fmt::format("has the token id {}, but the model's ids run from 0 to {}", id, id_limit(model) - 1));
}

/// All but the seed, which differs between choices.
absl::StatusOr<pb::Sampling> sampling_of(const text_model& model, const text_request& what) {
  DYNAMO_RETURN_IF_ERROR(check_range("temperature", what.temperature, 0, 2));
  DYNAMO_RETURN_IF_ERROR(check_range("top_p", what.top_p, 0, 1));
  DYNAMO_RETURN_IF_ERROR(check_at_least("top_k", what.top_k, -1));
  DYNAMO_RETURN_IF_ERROR(check_range("min_p", what.min_p, 0, 1));
  DYNAMO_RETURN_IF_ERROR(check_range("frequency_penalty", what.frequency_penalty, -2, 2));
  DYNAMO_RETURN_IF_ERROR(check_range("presence_penalty", what.presence_penalty, -2, 2));
  DYNAMO_RETURN_IF_ERROR(check_range("repetition_penalty", what.repetition_penalty, 0.01, 100));

  pb::Sampling sampling;
  sampling.set_temperature(what.temperature < min_temperature ? 0 : static_cast<float>(what.temperature));
  // A top_p of 0 asks for the likeliest token, not for none.
  sampling.set_top_p(std::max(static_cast<float>(what.top_p), std::numeric_limits<float>::min()));
  if (what.top_k > 0 && std::cmp_less(what.top_k, id_limit(model)))
    sampling.set_top_k(static_cast<std::uint32_t>(what.top_k));
  sampling.set_seed_is_given(what.seed.has_value());
  sampling.set_min_p(static_cast<float>(what.min_p));
  sampling.set_frequency_penalty(static_cast<float>(what.frequency_penalty));
  sampling.set_presence_penalty(static_cast<float>(what.presence_penalty));
  sampling.set_repetition_penalty(static_cast<float>(what.repetition_penalty));
  for (const auto& [id, bias] : what.logit_bias) {
    DYNAMO_ASSIGN_OR_RETURN(const auto token, check_token(model, "logit_bias", id));
    DYNAMO_RETURN_IF_ERROR(check_range("logit_bias", bias, -100, 100));
    (*sampling.mutable_logit_bias())[token] = static_cast<float>(bias);
  }
  if (what.top_logprobs) {
    DYNAMO_RETURN_IF_ERROR(check_range("top_logprobs", *what.top_logprobs, 0, max_top_logprobs));
    sampling.set_top_logprobs(static_cast<std::uint32_t>(*what.top_logprobs));
  }
  return sampling;
}

/// All but max_tokens, which depends on the prompt.
absl::StatusOr<pb::StopRules> stop_rules_of(const text_model& model, const text_request& what) {
  DYNAMO_RETURN_IF_ERROR(check_at_least("max_tokens", what.max_tokens.value_or(1), 1));
  DYNAMO_RETURN_IF_ERROR(check_range("min_tokens", what.min_tokens, 0, what.max_tokens.value_or(model.context_tokens)));

  std::set<token_id> tokens;
  if (!what.ignore_eos)
    tokens.insert(model.eos_tokens.begin(), model.eos_tokens.end());
  for (const auto id : what.stop_token_ids) {
    DYNAMO_ASSIGN_OR_RETURN(const auto token, check_token(model, "stop_token_ids", id));
    tokens.insert(token);
  }
  if (what.min_tokens > 0 && tokens.size() >= model.vocab_size)
    return bad_field("stop_token_ids", "leaves no token to draw before `min_tokens` is reached");

  pb::StopRules rules;
  rules.set_min_tokens(static_cast<std::uint32_t>(what.min_tokens));
  rules.set_ignores_eos(what.ignore_eos);
  rules.set_has_own_stop_tokens(!what.stop_token_ids.empty());
  rules.set_is_open_ended(!what.max_tokens);
  rules.mutable_stop_tokens()->Add(tokens.begin(), tokens.end());
  return rules;
}

absl::StatusOr<stop_matcher> stop_matcher_of(const text_request& what) {
  std::size_t bytes = 0;
  for (const auto& stop : what.stop) {
    if (!is_utf8(stop))
      return bad_field("stop", "is not UTF-8");
    bytes += std::max<std::size_t>(stop.size(), 1);
  }
  if (bytes > max_stop_bytes)
    return bad_field("stop", fmt::format("is longer than the limit of {} in all", format_bytes(max_stop_bytes)));
  return stop_matcher{what.stop};
}

absl::StatusOr<pb::Sequence> pattern_of(const text_model& model, const text_request& what) {
  pb::Sequence pattern;
  DYNAMO_ASSIGN_OR_RETURN(*pattern.mutable_sampling(), sampling_of(model, what));
  DYNAMO_ASSIGN_OR_RETURN(*pattern.mutable_stop(), stop_rules_of(model, what));
  for (const auto& [field, text] : {std::pair{"cache_salt", &what.cache_salt}, {"x-tenant-id", &what.tenant}})
    if (text->size() > max_cache_salt_bytes || !is_utf8(*text))
      return bad_field(field, fmt::format("must be text of at most {} bytes", max_cache_salt_bytes));
  // The separator is not UTF-8, so no salt can spell another tenant's.
  pattern.set_cache_salt(what.tenant.empty() ? what.cache_salt : what.tenant + '\xff' + what.cache_salt);
  pattern.set_pinned_prefill_worker(what.prefill_worker);
  pattern.set_pinned_decode_worker(what.decode_worker);
  pattern.set_explain_routing(what.explain_routing);
  pattern.set_shows_special_tokens(!what.skip_special_tokens);
  return pattern;
}

/// The first words are the ones that OpenAI's clients look for.
absl::Status context_overflow(const text_model& model, std::string_view field, std::string_view detail) {
  return blame(field,
               make_error(absl::StatusCode::kOutOfRange, "This model's maximum context length is {} tokens, but {}",
                          model.context_tokens, detail));
}

template <class Id>
absl::StatusOr<std::vector<token_id>> check_prompt(const text_model& model, std::string_view field,
                                                   const std::vector<Id>& ids) {
  if (ids.empty())
    return bad_field(field, "must give at least one token");
  if (ids.size() >= model.context_tokens)
    return context_overflow(model, field, fmt::format("the prompt has {} and leaves no room for a reply", ids.size()));
  std::vector<token_id> tokens(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    DYNAMO_ASSIGN_OR_RETURN(tokens[i], check_token(model, field, ids[i]));
  }
  return tokens;
}

absl::StatusOr<std::vector<token_id>> encode_prompt(const text_model& model, std::string_view text, bool is_chat) {
  const auto* field = is_chat ? "messages" : "prompt";
  // Counting goes on past the context to tell a client how much to cut, but not through all of a huge prompt.
  const auto count_limit = std::size_t{2} * model.context_tokens;
  const auto ids = is_chat ? model.encode_chat(text, count_limit) : model.vocabulary->encode(text, true, count_limit);
  if (absl::IsOutOfRange(ids.status()))
    return context_overflow(model, field, fmt::format("the prompt has more than {}", count_limit));
  if (!ids.ok())
    return bad_field(field, "cannot be tokenized: " + message_of(ids.status()));
  return check_prompt(model, field, *ids);
}

absl::StatusOr<std::uint32_t> token_budget(const text_model& model, const text_request& what,
                                           std::size_t prompt_tokens) {
  const auto room = static_cast<std::int64_t>(model.context_tokens - prompt_tokens);
  const auto* field = what.max_tokens ? "max_tokens" : "min_tokens";
  if (const auto wanted = what.max_tokens.value_or(what.min_tokens); wanted > room)
    return context_overflow(model, field,
                            fmt::format("the prompt has {} and `{}` asks for {} more", prompt_tokens, field, wanted));
  return static_cast<std::uint32_t>(what.max_tokens.value_or(room));
}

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
      max_choices_{catalog.settings.max_choices()},
      max_pin_ms_{catalog.settings.max_pin_ttl_ms()},
      image_settings_{image_settings_of(catalog.settings)},
      has_stages_{catalog.has_stages},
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
    for (const auto& raw : std::get<std::vector<raw_prompt>>(what.input)) {
      DYNAMO_ASSIGN_OR_RETURN(const auto prompt, encode_raw(raw));
      DYNAMO_RETURN_IF_ERROR(add_choices(what, common, prompt, *running));
    }
    return start(*running);
  }

  DYNAMO_RETURN_IF_ERROR(model_->chat.status());
  DYNAMO_ASSIGN_OR_RETURN(auto rendered, model_->chat->render(*chat, image_settings_.max_images()));
  // Also if there are images, so that none is fetched for a text that is too long by itself.
  DYNAMO_ASSIGN_OR_RETURN(auto tokens, encode_prompt(*model_, rendered.text, /*is_chat=*/true));
  common.pattern.set_image_token(model_->is_external ? nameless_token : model_->image_token_id);
  if (model_->is_external && (passes_chats_ || !rendered.images.empty())) {
    if (model_->has_own_template)
      return bad_field(
          "messages",
          "has images, which the engine takes only with its own chat template, and the graph names another");
    common.pattern.set_conversation(conversation_for_engine(*chat));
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
  pattern.mutable_hints()->set_pin_ms(std::min(what.hints.pin_ms(), max_pin_ms_));
  // Scrambled twice, so that choice 1 under seed 5 is not choice 0 under seed 6.
  return draft{std::move(pattern), std::move(stops), scramble(what.seed ? *what.seed : random_id())};
}

absl::StatusOr<frontend::encoded_prompt> frontend::encode_raw(const raw_prompt& raw) const {
  if (const auto* text = std::get_if<std::string>(&raw)) {
    if (text->empty())
      return bad_field("prompt", "must not be empty");
    DYNAMO_ASSIGN_OR_RETURN(auto tokens, encode_prompt(*model_, *text, /*is_chat=*/false));
    return encoded_prompt{std::move(tokens), *text, true};
  }
  if (model_->is_external && !model_->has_files)
    return bad_field("prompt", "must be text, since the graph names no model whose tokenizer could read ids");
  DYNAMO_ASSIGN_OR_RETURN(auto tokens, check_prompt(*model_, "prompt", std::get<std::vector<std::int64_t>>(raw)));
  auto text = model_->vocabulary->decode(tokens, false);
  return encoded_prompt{std::move(tokens), std::move(text), false};
}

absl::Status frontend::load_images(text_request what, draft common, rendered_chat chat,
                                   const std::shared_ptr<running_request>& running) const {
  const auto loader = image_loader_.lock();
  if (!loader)
    return absl::UnavailableError("the server is shutting down");
  what.input = chat_prompt{};  // Lets go of the request's body, which no limit of the loader's counts.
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
  const choice_decoder decoder{model_->vocabulary, what, common.stops, echoes ? prompt.text : ""};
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
