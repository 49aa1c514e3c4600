/// Holds a request's fields and prompts against a model. Errors name the field.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "actors/gateway/frontend/text_request.hpp"
#include "text/stop_matcher.hpp"

namespace dynamo {

struct text_model;

absl::Status check_at_least(std::string_view field, std::int64_t value, std::int64_t low);

/// What all the sequences of a request have in common.
absl::StatusOr<pb::Sequence> pattern_of(const text_model& model, const text_request& what);
absl::StatusOr<stop_matcher> stop_matcher_of(const text_request& what);

/// These two give a prompt that leaves room for a reply.
absl::StatusOr<std::vector<token_id>> check_prompt_ids(const text_model& model, const std::vector<std::int64_t>& ids);
absl::StatusOr<std::vector<token_id>> encode_prompt(const text_model& model, std::string_view text, bool is_chat);

/// The most tokens that a choice may have.
absl::StatusOr<std::uint32_t> token_budget(const text_model& model, const text_request& what,
                                           std::size_t prompt_tokens);

/// Counting goes on past the context to tell a client how much to cut, but not through all of a huge prompt.
std::size_t most_tokens_to_count(const text_model& model);

/// The checks of `encode_prompt`, for what the tokenizer has given under that limit.
absl::StatusOr<std::vector<token_id>> check_encoded(const text_model& model,
                                                    const absl::StatusOr<std::vector<token_id>>& ids, bool is_chat);

}  // namespace dynamo
