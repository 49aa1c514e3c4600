#include "kernels/kv_blocks.hpp"

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("a pool gets whole blocks, and no more tokens than an int counts") {
  CHECK(must(count_kv_blocks(1024, 1024, 16)) == 1);
  CHECK(must(count_kv_blocks(3071, 1024, 16)) == 2);
  CHECK(must(count_kv_blocks(~std::uint64_t{0}, 1024, 16)) == (1 << 27) - 1);
  CHECK(fails_with(count_kv_blocks(1023, 1024, 16).status(), "too small for one block of 16 tokens"));
}

}  // namespace dynamo::test
