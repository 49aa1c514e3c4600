#include "transport/image_marks.hpp"

#include <set>

#include "support/environment.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {
namespace {

constexpr token_id mark = 9;

pb::Sequence with_images(const std::vector<token_id>& prompt, const std::vector<std::string>& keys) {
  auto sequence = make_sequence(1, prompt);
  sequence.set_image_token(mark);
  for (const auto& key : keys) {
    auto& image = *sequence.add_images();
    image.set_key(key);
    image.set_tokens(2);
  }
  return sequence;
}

/// Of its blocks of four tokens.
std::vector<std::pair<std::uint64_t, std::uint64_t>> marked_hashes(const pb::Sequence& sequence) {
  const std::span prompt{sequence.prompt().data(), static_cast<std::size_t>(sequence.prompt_size())};
  std::vector<std::pair<std::uint64_t, std::uint64_t>> hashes;
  auto hash = root_hash("weights", "");
  for (int first = 0; first + 4 <= sequence.prompt_size(); first += 4) {
    hash = hash_block(hash, prompt.subspan(first, 4), first, mark_images(sequence));
    hashes.emplace_back(hash.low, hash.high);
  }
  return hashes;
}

TEST_CASE("thousands of equal-sized images under one text share only the blocks before them") {
  const std::vector<token_id> prompt{1, 2, 3, 4, 5, 6, 7, mark, mark, 1, 2, 3};
  std::set<std::pair<std::uint64_t, std::uint64_t>> distinct;
  constexpr std::size_t count = 5000;
  for (std::size_t image = 0; image < count; ++image)  // The keys differ only at their end.
    for (const auto& hash : marked_hashes(with_images(prompt, {fmt::format("{:032}", image)})))
      distinct.insert(hash);
  CHECK(distinct.size() == 1 + 2 * count);
}

TEST_CASE("the order and the shape of images enter a block's hash") {
  const std::vector<token_id> prompt(4, mark);
  auto sequence = with_images(prompt, {"a", "b"});
  const auto hashes = marked_hashes(sequence);
  CHECK(hashes != marked_hashes(with_images(prompt, {"b", "a"})));
  CHECK(hashes != marked_hashes(with_images(prompt, {})));
  sequence.mutable_images(1)->set_grid_height(2);
  sequence.mutable_images(1)->set_grid_width(1);
  CHECK(hashes != marked_hashes(sequence));
}

TEST_CASE("a prompt must have one token for each embedding") {
  CHECK(check_images(with_images({mark, 1, mark}, {"a"})).ok());
  CHECK(fails_with(check_images(with_images({mark, mark, mark}, {"a"})), "has 3 image tokens, and its images have 2"));
  auto grid = with_images({mark, 1, mark}, {"a"});
  grid.mutable_images(0)->set_grid_height(1);
  CHECK(fails_with(check_images(grid), "do not form 1 rows of 0"));
  grid.mutable_images(0)->set_grid_width(2);
  CHECK(fails_with(check_images(grid), "text among the tokens of image 1"));
}

}  // namespace
}  // namespace dynamo::test
