/// As much of a model as its time and its memory depend on. It covers models that the native engine cannot run.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo {

/// Formats of one width are alike here: f16 is bf16, int8 is fp8, and int4 is fp4.
enum class number_format : std::uint8_t { f32, bf16, fp8, fp4 };

/// For one number, with its share of any scales.
double bytes_of(number_format format);

/// Takes "f32", "f16", "bf16", "fp8" and "fp4".
absl::StatusOr<number_format> parse_number_format(std::string_view name);
std::string_view name_of(number_format format);

struct model_shape {
  std::string name;  ///< For people.
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;  ///< Of a layer that has no experts.
  int vocab_size = 0;
  int context_length = 0;
  bool tied_embeddings = false;

  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int windowed_layers = 0;  ///< They attend to the last `window` positions only.
  int window = 0;

  /// Multi-head latent attention caches one vector of `kv_rank + rope_size` numbers for all heads.
  struct latent_attention {
    int kv_rank = 0;
    int query_rank = 0;  ///< 0 if queries are not compressed.
    int rope_size = 0;   ///< What a key has besides its `head_size` numbers.
    int value_size = 0;
    bool operator==(const latent_attention&) const = default;
  } latent;

  struct mixture {
    int layers = 0;
    int count = 0;
    int active = 0;       ///< For each token.
    int size = 0;         ///< The intermediate size of one.
    int shared_size = 0;  ///< The same, over those that every token passes.
    bool operator==(const mixture&) const = default;
  } experts;

  number_format weight_format = number_format::bf16;
  number_format expert_format = number_format::bf16;  ///< Of the routed experts, which may be all that is quantized.

  bool operator==(const model_shape&) const = default;

  bool has_experts() const { return experts.layers > 0; }
  bool has_latent_attention() const { return latent.kv_rank > 0; }
  void quantize(number_format format) { weight_format = expert_format = format; }

  /// These count matrices only, over all layers.
  double attention_parameters() const;
  double feed_forward_parameters() const;  ///< All but the routed experts.
  double expert_parameters() const;
  double parameters() const;

  /// One copy of a token's keys and values, over all layers.
  std::uint64_t kv_token_bytes(number_format format) const;
};

/// From a config.json, or the folder that holds one.
absl::StatusOr<model_shape> load_model_shape(const std::filesystem::path& path);

/// A built-in shape, by hub name or short name in any case. A name that ends in "-FP8" has weights of that format.
std::optional<model_shape> known_model(std::string_view name);
std::vector<std::string_view> known_model_names();

/// What is at that path if there is anything, or else a known model. It downloads nothing.
absl::StatusOr<model_shape> find_model_shape(const std::string& name_or_path);

}  // namespace dynamo
