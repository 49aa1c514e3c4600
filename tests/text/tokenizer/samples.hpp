#pragma once

#include <array>
#include <memory>
#include <random>
#include <string>

#include "support/environment.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo::test {

/// Small tokenizers in the pipelines of real ones, from scripts/expected/tokens.py.
inline constexpr std::array tokenizer_families{"gpt2",         "llama2", "llama3",      "mistral",
                                               "mistral_nemo", "qwen",   "deepseek_v3", "unsplit"};

inline std::filesystem::path tokenizer_data(std::string_view name) {
  return source_path("tests/data/tokenizers") / name;
}

inline std::shared_ptr<const tokenizer> small_tokenizer(std::string_view family) {
  return must(tokenizer::load(tokenizer_data(family)));
}

/// Up to `max_parts` of `parts`, joined.
template <class Parts>
std::string random_join(std::mt19937& random, const Parts& parts, std::size_t max_parts) {
  std::string text;
  for (auto count = random() % (max_parts + 1); count > 0; --count)
    text += parts[random() % parts.size()];
  return text;
}

}  // namespace dynamo::test
