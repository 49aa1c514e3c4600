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

TEST_CASE("text cannot move between the model and the salt unnoticed") {
  CHECK(root_hash("ab", "c") != root_hash("a", "bc"));
  CHECK(root_hash("a", "") != root_hash("", "a"));
}

}  // namespace dynamo::test
