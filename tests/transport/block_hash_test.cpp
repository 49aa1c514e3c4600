#include "transport/block_hash.hpp"

#include <vector>

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("a block's hash depends on its tokens and on all that came before") {
  const std::vector<token_id> a{1, 2, 3, 4};
  const std::vector<token_id> b{1, 2, 3, 5};
  const auto root = root_hash("model", "");
  CHECK(child_hash(root, a) == child_hash(root_hash("model", ""), a));
  CHECK(child_hash(root, a) != child_hash(root, b));
  CHECK(child_hash(child_hash(root, a), a) != child_hash(child_hash(root, b), a));
  CHECK(child_hash(root, a) != child_hash(root_hash("model", "tenant"), a));
}

TEST_CASE("at every block size, each token and each half of the parent count") {
  for (const std::size_t size : {4, 16, 64, 256, 300}) {
    CAPTURE(size);
    const std::vector<token_id> tokens(size);
    const auto hash = child_hash({}, tokens);
    CHECK(hash != child_hash({1, 0}, tokens));
    CHECK(hash != child_hash({0, 1}, tokens));
    CHECK(hash != child_hash({}, std::vector<token_id>(size + 1)));
    for (std::size_t i = 0; i < size; ++i) {
      auto changed = tokens;
      changed[i] = 1;
      REQUIRE(hash != child_hash({}, changed));
    }
  }
}

TEST_CASE("hashes keep their values, which name stored blocks") {
  const auto root = root_hash("weights", "salt");
  CHECK(root == block_hash{.low = 0x24cb9b2ec9c80352, .high = 0xd238d1ab61e37189});
  const std::vector<token_id> tokens{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto first = child_hash(root, tokens);
  CHECK(first == block_hash{.low = 0xbde876ea676754e6, .high = 0xcafa74017debccdf});
  CHECK(child_hash(first, std::span{tokens}.first(4)) ==
        block_hash{.low = 0x9964544e1887b401, .high = 0xf75f35f13489af8c});
}

TEST_CASE("text cannot move between the model and the salt unnoticed") {
  CHECK(root_hash("ab", "c") != root_hash("a", "bc"));
  CHECK(root_hash("a", "") != root_hash("", "a"));
}

}  // namespace dynamo::test
