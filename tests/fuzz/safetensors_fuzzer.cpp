// The input is a safetensors file or, if it starts with a brace and a quote, the index of one shard.
#include <vector>

#include "engine/model/safetensors.hpp"
#include "support.hpp"

namespace dynamo {
namespace {

void fuzz_safetensors(std::string_view input) {
  static const fuzz::scratch_folder whole;
  static const fuzz::scratch_folder sharded;
  const bool is_index = input.starts_with("{\"");
  if (is_index) {
    const auto [index, shard] = fuzz::parts_of(input);
    sharded.write("model.safetensors.index.json", index);
    sharded.write("a", shard);
    sharded.write("b", shard);
  } else {
    whole.write("model.safetensors", input);
  }
  const auto tensors = open_checkpoint((is_index ? sharded : whole).path());
  if (!tensors.ok())
    return;
  std::uint64_t total = 0;
  for (const auto& [name, tensor] : *tensors) {
    DYNAMO_ASSERT(tensor.bytes <= input.size());
    std::vector<std::byte> content(tensor.bytes);
    DYNAMO_ASSERT(tensor.read(0, content).ok());
    total += tensor.bytes;
  }
  DYNAMO_ASSERT(total <= input.size());
}

}  // namespace
}  // namespace dynamo

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dynamo::fuzz_safetensors(dynamo::fuzz::text_of(data, size));
  return 0;
}
