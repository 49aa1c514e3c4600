#include "random_model.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <random>

namespace dynamo::bench {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<model_config> read_config(const std::string& text) {
  auto folder = (fs::temp_directory_path() / "dynamo-model-XXXXXX").string();
  if (::mkdtemp(folder.data()) == nullptr)
    return system_error("cannot make a folder", errno);
  std::ofstream{fs::path{folder} / "config.json"} << text;
  auto config = load_model_config(folder);
  fs::remove_all(folder);
  return config;
}

/// Rows are cut at random from a short run of numbers. Those are f8 values times a power of two, and so exact in bf16.
void fill_matrix(const matrix_spec& spec, const matrix_packer& packer, std::mt19937& random,
                 std::span<std::byte> packed) {
  constexpr int choices = 1 << 14;
  const float scale = std::exp2(std::round(-std::log2(static_cast<float>(spec.columns)) / 2));
  const std::size_t width = size_of(spec.type);
  std::vector<std::byte> run((spec.columns + choices) * width);
  for (std::size_t offset = 0; offset < run.size(); offset += width) {
    const auto narrow = static_cast<std::uint8_t>(0x28 + random() % 0x18 + random() % 2 * 0x80);
    const std::uint16_t bits = spec.type == dtype::f8 ? narrow : float_to_bf16(f8_to_float(narrow) * scale);
    std::memcpy(&run[offset], &bits, width);
  }
  for (int row = 0; row < spec.rows; ++row)
    packer.pack(spec, row, std::span{run}.subspan(random() % choices * width, spec.columns * width), packed);
  for (std::size_t offset = packed.size() - spec.scale_bytes(); offset < packed.size(); offset += sizeof scale)
    std::memcpy(&packed[offset], &scale, sizeof scale);
}

}  // namespace

absl::StatusOr<packed_model> make_random_model(const std::string& config_json, const matrix_packer& packer) {
  DYNAMO_ASSIGN_OR_RETURN(const auto config, read_config(config_json));
  const bool wants_f8 = config_json.find("quantization_config") != std::string::npos && packer.keeps_f8();
  auto weights = list_weights(config, {});
  for (auto& entry : weights)
    entry.type = wants_f8 && entry.parts.front().tensor.find("proj") != std::string::npos && entry.can_stay_f8()
                     ? dtype::f8
                     : dtype::bf16;
  const auto bytes = place_weights(weights, packer);
  const auto fill = [&](snapshot_draft& draft) -> absl::Status {
    DYNAMO_ASSIGN_OR_RETURN(const auto payload, draft.reserve(make_manifest(config, {}, weights, packer), bytes));
    std::mt19937 random;
    for (const auto& entry : weights) {
      const auto place = payload.subspan(entry.offset, entry.bytes);
      if (entry.is_vector())
        std::fill_n(reinterpret_cast<float*>(place.data()), entry.bytes / sizeof(float),
                    entry.name.ends_with("norm") ? 1 : 0);
      for (std::size_t index = 0, each = entry.bytes / entry.stack;
           !entry.is_vector() && index < std::size_t(entry.stack); ++index)
        fill_matrix(entry.spec(), packer, random, place.subspan(index * each, each));
    }
    return absl::OkStatus();
  };
  DYNAMO_ASSIGN_OR_RETURN(auto image, snapshot_store{}.open_or_build({.kind = "weights"}, fill));
  return packed_model::open(std::move(image), packer);
}

}  // namespace dynamo::bench
