#include "actors/gateway/frontend/request_checks.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "actors/gateway/access/tenant.hpp"
#include "actors/gateway/frontend/text_model.hpp"
#include "base/units.hpp"
#include "kernels/sampling.hpp"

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

}  // namespace

absl::Status check_at_least(std::string_view field, std::int64_t value, std::int64_t low) {
  return value >= low ? absl::OkStatus() : bad_field(field, fmt::format("must be at least {}, but is {}", low, value));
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
  // The separators are not UTF-8, so no salt can spell another tenant's.
  pattern.set_cache_salt(what.tenant.empty() ? what.cache_salt : what.tenant + '\xff' + what.cache_salt);
  if (const auto& payer = what.origin.payer; payer && !payer->shares_cache())
    pattern.mutable_cache_salt()->insert(0, payer->name() + '\xfe');
  pattern.set_pinned_prefill_worker(what.prefill_worker);
  pattern.set_pinned_decode_worker(what.decode_worker);
  pattern.set_explain_routing(what.explain_routing);
  pattern.set_shows_special_tokens(!what.skip_special_tokens);
  return pattern;
}

absl::StatusOr<std::vector<token_id>> check_prompt_ids(const text_model& model, const std::vector<std::int64_t>& ids) {
  return check_prompt(model, "prompt", ids);
}

std::size_t most_tokens_to_count(const text_model& model) {
  return std::size_t{2} * model.context_tokens;
}

absl::StatusOr<std::vector<token_id>> check_encoded(const text_model& model,
                                                    const absl::StatusOr<std::vector<token_id>>& ids, bool is_chat) {
  const auto* field = is_chat ? "messages" : "prompt";
  if (absl::IsOutOfRange(ids.status()))
    return context_overflow(model, field, fmt::format("the prompt has more than {}", most_tokens_to_count(model)));
  if (!ids.ok())
    return bad_field(field, "cannot be tokenized: " + message_of(ids.status()));
  return check_prompt(model, field, *ids);
}

absl::StatusOr<std::vector<token_id>> encode_prompt(const text_model& model, std::string_view text, bool is_chat) {
  const auto most = most_tokens_to_count(model);
  return check_encoded(model, is_chat ? model.encode_chat(text, most) : model.vocabulary->encode(text, true, most),
                       is_chat);
}

absl::StatusOr<std::uint32_t> token_budget(const text_model& model, const text_request& what,
                                           std::size_t prompt_tokens) {
  const auto room = static_cast<std::int64_t>(model.context_tokens - prompt_tokens);
  if (what.max_tokens_is_ceiling)
    return static_cast<std::uint32_t>(std::min(what.max_tokens.value_or(room), room));
  const auto* field = what.max_tokens ? "max_tokens" : "min_tokens";
  if (const auto wanted = what.max_tokens.value_or(what.min_tokens); wanted > room)
    return context_overflow(model, field,
                            fmt::format("the prompt has {} and `{}` asks for {} more", prompt_tokens, field, wanted));
  return static_cast<std::uint32_t>(what.max_tokens.value_or(room));
}

}  // namespace dynamo
