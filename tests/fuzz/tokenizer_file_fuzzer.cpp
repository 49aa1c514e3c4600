// The input is a tokenizer.json, and a text for the tokenizer that it describes.
#include <numeric>
#include <vector>

#include "support.hpp"
#include "tokenizer_checks.hpp"

namespace dynamo {
namespace {

void fuzz_tokenizer_file(std::string_view input) {
  static const fuzz::scratch_folder folder;
  const auto [file, text] = fuzz::parts_of(input);
  folder.write("tokenizer.json", file);
  const auto loaded = tokenizer::load(folder.path());
  if (!loaded.ok())
    return;
  fuzz::check_tokenizer(**loaded, text, text.size() % 2 == 0);
  std::vector<token_id> ids(std::min<std::size_t>((*loaded)->vocab_size(), 1024) + 1);
  std::iota(ids.begin(), ids.end(), 0);
  DYNAMO_ASSERT(is_utf8((*loaded)->decode(ids, false)));
}

}  // namespace
}  // namespace dynamo

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dynamo::fuzz_tokenizer_file(dynamo::fuzz::text_of(data, size));
  return 0;
}
