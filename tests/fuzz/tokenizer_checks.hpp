#pragma once

#include <algorithm>
#include <string_view>

#include "text/tokenizer/tokenizer.hpp"
#include "text/utf8.hpp"

namespace dynamo::fuzz {

/// What holds for every tokenizer and text.
inline void check_tokenizer(const tokenizer& subject, std::string_view text, bool with_special) {
  const auto ids = subject.encode(text, with_special, 1U << 16U);
  DYNAMO_ASSERT(is_utf8(text) || !ids.ok());
  if (!ids.ok())
    return;
  DYNAMO_ASSERT(std::ranges::all_of(*ids, [&](token_id id) { return std::size_t(id) < subject.vocab_size(); }));
  DYNAMO_ASSERT(is_utf8(subject.decode(*ids, with_special)));

  const auto at_limit = subject.encode(text, with_special, ids->size());
  DYNAMO_ASSERT(at_limit.ok() && *at_limit == *ids);
  DYNAMO_ASSERT(ids->empty() || !subject.encode(text, with_special, ids->size() - 1).ok());
}

}  // namespace dynamo::fuzz
