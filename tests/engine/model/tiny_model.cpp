#include "tiny_model.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/json.hpp"
#include "kernels/dtype.hpp"

namespace dynamo::test {
namespace {

/// The twin of `weights` in scripts/expected/logits.py.
std::vector<float> make_values(const std::string& name, const std::vector<std::uint64_t>& shape, int bits) {
  const bool is_positive = name.find("norm") != std::string::npos || name.ends_with("scale_inv");
  std::uint64_t state = 0;
  for (const unsigned char byte : name)
    state = state * 131 + byte;
  std::vector<float> values(std::reduce(shape.begin(), shape.end(), std::size_t{1}, std::multiplies{}));
  for (auto& value : values) {
    state = state * 6364136223846793005 + 1442695040888963407;
    value = static_cast<float>(is_positive ? 0.5 + std::ldexp(state >> (65 - bits), -bits)
                                           : std::ldexp(state >> (64 - bits), -bits - 1) - 0.25);
  }
  return values;
}

tensor_data make_tensor(const std::string& name, const std::string& type, const std::vector<std::uint64_t>& shape) {
  const bool is_scale = name.ends_with("scale_inv");
  const auto [bits, width] = std::map<std::string, std::pair<int, int>>{
      {"F8_E4M3", {4, 1}},
      {"BF16", {8, 2}},
      {"F16", {11, 2}},
      {"F32", {24, 4}}}.at(type);
  const bool is_f16 = type == "F16";
  tensor_data tensor{type, shape};
  for (const float value : make_values(name, shape, is_scale ? 4 : bits)) {
    auto stored = std::bit_cast<std::uint32_t>(is_scale ? value / 2 : value) >> (32 - 8 * width);
    if (is_f16)
      stored = float_to_f16(value);
    if (width == 1)
      stored = (stored & 0x80U) | float_to_f16(std::abs(value) / 256) >> 7U;
    tensor.bytes.append(reinterpret_cast<const char*>(&stored), width);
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
    for (const auto& [name, shape] : entry["shapes"].items()) {
      const bool is_f8 = entry["config"].contains("quantization_config") && name.find("proj") != std::string::npos;
      model.tensors[name] = make_tensor(name, is_f8 ? "F8_E4M3" : entry["dtype"].get<std::string>(), shape);
      const auto squares = [](const json& size) { return (size.get<std::uint64_t>() + 127) / 128; };
      if (is_f8)
        model.tensors[name + "_scale_inv"] =
            make_tensor(name + "_scale_inv", "F32", {squares(shape[0]), squares(shape[1])});
    }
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
