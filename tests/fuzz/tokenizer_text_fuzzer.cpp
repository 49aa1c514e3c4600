// The first byte picks one of the tests' tokenizers. The rest is a text to encode, and also a row of ids to decode.
#include <set>
#include <vector>

#include "support.hpp"
#include "tokenizer_checks.hpp"

namespace dynamo {
namespace {

std::vector<std::shared_ptr<const tokenizer>> load_test_tokenizers() {
  const std::set<std::filesystem::path> folders{
      std::filesystem::directory_iterator{DYNAMO_SOURCE_DIR "/tests/data/tokenizers"}, {}};
  std::vector loaded{tokenizer::bytes()};
  for (const auto& folder : folders)
    if (std::filesystem::exists(folder / "tokenizer.json"))
      loaded.push_back(tokenizer::load(folder).value());
  return loaded;
}

void fuzz_tokenizer_text(std::string_view input) {
  static const auto tokenizers = load_test_tokenizers();
  if (input.empty())
    return;
  const auto choice = static_cast<unsigned char>(input.front());
  const auto& subject = *tokenizers[choice / 2 % tokenizers.size()];
  input.remove_prefix(1);
  fuzz::check_tokenizer(subject, input, choice % 2 == 0);

  std::vector<token_id> ids;
  for (std::size_t i = 1; i < input.size(); i += 2)
    ids.push_back(static_cast<unsigned char>(input[i - 1]) % 4 * 256 + static_cast<unsigned char>(input[i]));
  DYNAMO_ASSERT(is_utf8(subject.decode(ids, choice % 2 == 0)));
}

}  // namespace
}  // namespace dynamo

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dynamo::fuzz_tokenizer_text(dynamo::fuzz::text_of(data, size));
  return 0;
}
