#include "tiny_model.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/json.hpp"
#include "kernels/dtype.hpp"

namespace dynamo::test {
namespace {

/// The twin of `weights` in scripts/expected/logits.py.
tensor_data make_tensor(const std::string& name, const std::string& type, const std::vector<std::uint64_t>& shape) {
  const int bits = std::map<std::string, int>{{"BF16", 8}, {"F16", 11}, {"F32", 24}}.at(type);
  const std::size_t width = type == "F32" ? 4 : 2;
  const bool is_norm = name.find("norm") != std::string::npos;
  const bool is_f16 = type == "F16";
  std::uint64_t state = 0;
  for (const unsigned char byte : name)
    state = state * 131 + byte;

  tensor_data tensor{type, shape, std::string(std::reduce(shape.begin(), shape.end(), width, std::multiplies{}), '\0')};
  for (std::size_t offset = 0; offset < tensor.bytes.size(); offset += width) {
    state = state * 6364136223846793005 + 1442695040888963407;
    const auto value = static_cast<float>(is_norm ? 0.5 + std::ldexp(state >> (65 - bits), -bits)
                                                  : std::ldexp(state >> (64 - bits), -bits - 1) - 0.25);
    const std::uint32_t stored = is_f16 ? float_to_f16(value) : std::bit_cast<std::uint32_t>(value) >> (32 - 8 * width);
    std::memcpy(&tensor.bytes[offset], &stored, width);
  }
  return tensor;
}

std::vector<tiny_model> read_models(const std::string& file) {
  const auto document = must(read_json_object(source_path("tests/data/logits/" + file)));
  std::vector<tiny_model> models;
  for (const auto& entry : document["models"]) {
    const auto& input = entry.contains("tokens") ? entry : document;
    auto& model = models.emplace_back(tiny_model{.name = entry["name"],
                                                 .config = entry["config"].dump(),
                                                 .shards = entry["shards"],
                                                 .prompt = input["tokens"],
                                                 .positions = input["positions"],
                                                 .logits = entry["logits"]});
    for (const auto& [name, shape] : entry["shapes"].items())
      model.tensors[name] = make_tensor(name, entry["dtype"], shape);
  }
  return models;
}

}  // namespace

std::string safetensors_file(const std::string& header, const std::string& data) {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

const std::vector<tiny_model>& tiny_model::all() {
  static const auto models = read_models("tiny_models.json");
  return models;
}

const std::vector<tiny_model>& tiny_model::with_vision() {
  static const auto models = read_models("tiny_vision_models.json");
  return models;
}

tiny_model tiny_model::named(const std::string& name) {
  const auto& models = std::ranges::count(all(), name, &tiny_model::name) > 0 ? all() : with_vision();
  const auto found = std::ranges::find(models, name, &tiny_model::name);
  REQUIRE((found != models.end()));
  return *found;
}

void tiny_model::configure(const std::string& patch) {
  auto document = must(parse_json(config));
  document.merge_patch(must(parse_json(patch)));
  config = document.dump();
}

void tiny_model::save(const scratch_folder& folder) const {
  folder.write("config.json", config);
  json index;
  for (int shard = 0; shard < shards; ++shard) {
    const auto file = shards == 1 ? "model.safetensors" : fmt::format("model-{}-of-{}.safetensors", shard + 1, shards);
    json header{{"__metadata__", {{"format", "pt"}}}};
    std::string data;
    for (int turn = 0; const auto& [key, tensor] : tensors) {
      if (turn++ % shards != shard)
        continue;
      header[key] = {{"dtype", tensor.type},
                     {"shape", tensor.shape},
                     {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
      data += tensor.bytes;
      index["weight_map"][key] = file;
    }
    folder.write(file, safetensors_file(header.dump(), data));
  }
  if (shards > 1)
    folder.write("model.safetensors.index.json", index.dump());
}

}  // namespace dynamo::test
