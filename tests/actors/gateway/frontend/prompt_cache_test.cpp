#include "actors/gateway/frontend/prompt_cache.hpp"

#include "actors/worker_status.hpp"
#include "support/sequences.hpp"
#include "text/tokenizer/samples.hpp"

namespace dynamo::test {

TEST_CASE("a chat that grows, or is edited, has the tokens and hashes of one that is new") {
  for (const std::string family : tokenizer_families) {
    CAPTURE(family);
    const auto vocabulary = small_tokenizer(family);
    std::vector<std::string> parts{" ", "\n", "  ", "word", "Grüße ", "<", "12345", "世界", "it's a long way "};
    for (token_id id = 0; std::cmp_less(id, vocabulary->vocab_size()); ++id)
      if (vocabulary->is_special(id) && parts.size() < 14)
        parts.emplace_back(vocabulary->token_bytes(id));
    constexpr std::size_t capacity = 40'000;
    prompt_cache cache{capacity};
    std::mt19937 random{1};
    std::string text;
    std::size_t reused = 0;
    for (int turn = 0; turn < 60; ++turn) {
      if (random() % 8 == 0)
        text.resize(std::min(text.find(' ', random() % (text.size() + 1)), text.size()));
      text += random_join(random, parts, 120);
      pb::KvFormat format;
      format.set_block_size(turn % 7 == 0 ? 4 : 16);
      auto sequence = make_sequence(1, must(vocabulary->encode(text, false)));
      sequence.set_cache_salt(turn == 50 ? "other" : "");
      const auto root = root_hash("", sequence.cache_salt());
      const auto found = must(cache.encode(*vocabulary, text, tokenizer::no_limit, root, format.block_size()));
      REQUIRE(std::ranges::equal(found.tokens, sequence.prompt()));
      const auto expected = hash_blocks(sequence, format);
      sequence.mutable_known_hashes()->set_root(root.low);
      sequence.mutable_known_hashes()->set_block_size(format.block_size());
      sequence.mutable_known_hashes()->set_hashes(pack_hashes(found.hashes));
      REQUIRE((hash_blocks(sequence, format) == expected));
      REQUIRE(cache.bytes() <= capacity);
      REQUIRE((turn != 50 || found.reused_tokens == 0));
      if (!found.tokens.empty())
        REQUIRE(absl::IsOutOfRange(cache.encode(*vocabulary, text, found.tokens.size() - 1, root, 16).status()));
      reused += found.reused_tokens;
    }
    CHECK((reused > 10'000 || family == "gpt2"));  // Its only added token is sought after normalization.
  }
}

}  // namespace dynamo::test
