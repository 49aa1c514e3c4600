#include "engine/model/text_encoder_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>

#include "engine/model/safetensors.hpp"

namespace dynamo {
namespace {

/// What a family calls the parts of a layer.
struct bert_layer_names {
  const char* layer;
  const char* query;
  const char* key;
  const char* value;
  const char* output;
  const char* attention_norm;
  const char* up;
  const char* down;
  const char* mlp_norm;
};

constexpr bert_layer_names names_in_bert{.layer = "encoder.layer",
                                         .query = "attention.self.query",
                                         .key = "attention.self.key",
                                         .value = "attention.self.value",
                                         .output = "attention.output.dense",
                                         .attention_norm = "attention.output.LayerNorm",
                                         .up = "intermediate.dense",
                                         .down = "output.dense",
                                         .mlp_norm = "output.LayerNorm"};

constexpr bert_layer_names names_in_distilbert{.layer = "transformer.layer",
                                               .query = "attention.q_lin",
                                               .key = "attention.k_lin",
                                               .value = "attention.v_lin",
                                               .output = "attention.out_lin",
                                               .attention_norm = "sa_layer_norm",
                                               .up = "ffn.lin1",
                                               .down = "ffn.lin2",
                                               .mlp_norm = "output_layer_norm"};

class bert_weight_reader {
public:
  bert_weight_reader(std::filesystem::path folder, checkpoint tensors, const text_encoder_config& config,
                     backend& device)
      : folder_{std::move(folder)}, tensors_{std::move(tensors)}, config_{config}, device_{device} {
    // A checkpoint with a head has the encoder under the family's name.
    for (const std::string prefix : {"bert.", "distilbert.", "roberta."})
      if (tensors_.contains(prefix + "embeddings.word_embeddings.weight"))
        prefix_ = prefix;
  }

  absl::StatusOr<text_encoder_weights> run() && {
    std::vector<part> tables{{"embeddings.word_embeddings", config_.vocab_size},
                             {"embeddings.position_embeddings", config_.positions}};
    if (config_.token_types > 0)
      tables.push_back({"embeddings.token_type_embeddings", config_.token_types});
    DYNAMO_ASSIGN_OR_RETURN(weights_.embeddings, read_matrix(tables, config_.hidden_size, nonlinearity::none));
    DYNAMO_ASSIGN_OR_RETURN(weights_.embedding_norm, read_norm("embeddings.LayerNorm"));
    for (int index = 0; index < config_.layers; ++index)
      DYNAMO_RETURN_IF_ERROR(read_layer(index, weights_.layers.emplace_back()));
    return std::move(weights_);
  }

private:
  /// A module of the checkpoint that gives some rows of a matrix or a vector.
  struct part {
    std::string name;
    int rows;
  };

  absl::Status read_layer(int index, text_encoder_weights::layer& into) {
    const auto& names = config_.family == bert_family::distilbert ? names_in_distilbert : names_in_bert;
    const auto at = [&](const char* name) { return fmt::format("{}.{}.{}", names.layer, index, name); };
    const int hidden = config_.hidden_size;
    const int inner = config_.intermediate_size;
    const std::vector<part> qkv{{at(names.query), hidden}, {at(names.key), hidden}, {at(names.value), hidden}};
    DYNAMO_ASSIGN_OR_RETURN(into.qkv, read_projection(qkv, hidden));
    DYNAMO_ASSIGN_OR_RETURN(into.output, read_projection({{at(names.output), hidden}}, hidden));
    DYNAMO_ASSIGN_OR_RETURN(into.attention_norm, read_norm(at(names.attention_norm)));
    DYNAMO_ASSIGN_OR_RETURN(into.up, read_projection({{at(names.up), inner}}, hidden, config_.activation));
    DYNAMO_ASSIGN_OR_RETURN(into.down, read_projection({{at(names.down), hidden}}, inner));
    DYNAMO_ASSIGN_OR_RETURN(into.mlp_norm, read_norm(at(names.mlp_norm)));
    return absl::OkStatus();
  }

  absl::StatusOr<text_encoder_weights::projection> read_projection(const std::vector<part>& parts, int columns,
                                                                   nonlinearity finish = nonlinearity::none) {
    text_encoder_weights::projection result;
    DYNAMO_ASSIGN_OR_RETURN(result.weights, read_matrix(parts, columns, finish));
    DYNAMO_ASSIGN_OR_RETURN(result.bias, read_vector(parts, ".bias"));
    return result;
  }

  absl::StatusOr<text_encoder_weights::layer_norm> read_norm(const std::string& name) {
    const bool is_old = tensors_.contains(prefix_ + name + ".gamma");
    text_encoder_weights::layer_norm result;
    DYNAMO_ASSIGN_OR_RETURN(result.scale, read_vector({{name, config_.hidden_size}}, is_old ? ".gamma" : ".weight"));
    DYNAMO_ASSIGN_OR_RETURN(result.shift, read_vector({{name, config_.hidden_size}}, is_old ? ".beta" : ".bias"));
    return result;
  }

  absl::StatusOr<std::unique_ptr<device_vector>> read_vector(const std::vector<part>& parts, const char* suffix) {
    std::vector<float> values;
    for (const auto& [name, rows] : parts) {
      DYNAMO_ASSIGN_OR_RETURN(const auto* tensor, find(name + suffix, {rows}));
      buffer_.resize(tensor->bytes);
      DYNAMO_RETURN_IF_ERROR(tensor->read(0, buffer_));
      for (int row = 0; row < rows; ++row)
        values.push_back(load_element(tensor->type.value_or(dtype::f32), buffer_.data(), row));
    }
    return device_.make_vector(values);
  }

  absl::StatusOr<std::unique_ptr<device_matrix>> read_matrix(const std::vector<part>& parts, int columns,
                                                             nonlinearity finish) {
    matrix_spec spec{.columns = columns, .finish = finish};
    std::vector<const stored_tensor*> sources;
    for (const auto& each : parts) {
      DYNAMO_ASSIGN_OR_RETURN(sources.emplace_back(), find(each.name + ".weight", {each.rows, columns}));
      if (sources.back()->type != sources.front()->type)
        return invalid("the model in {} stores {} and {} in different dtypes, which is not supported", folder_.string(),
                       parts.front().name, each.name);
      spec.rows += each.rows;
    }
    spec.type = sources.front()->type.value_or(spec.type);
    auto& packed = weights_.packed.emplace_back(device_.packed_bytes(spec));
    constexpr std::size_t rows_per_read = 256;
    const std::size_t row_bytes = columns * size_of(spec.type);
    for (int row = 0; const auto* source : sources) {
      for (std::uint64_t offset = 0; offset < source->bytes; offset += buffer_.size()) {
        buffer_.resize(std::min<std::uint64_t>(rows_per_read * row_bytes, source->bytes - offset));
        DYNAMO_RETURN_IF_ERROR(source->read(offset, buffer_));
        device_.pack(spec, row, buffer_, packed);
        row += static_cast<int>(buffer_.size() / row_bytes);
      }
    }
    return device_.make_matrix(spec, packed);
  }

  absl::StatusOr<const stored_tensor*> find(const std::string& name, const std::vector<int>& shape) const {
    const auto found = tensors_.find(prefix_ + name);
    if (found == tensors_.end())
      return invalid("the model in {} lacks the weight {}{}", folder_.string(), prefix_, name);
    const auto& tensor = found->second;
    if (!tensor.type || tensor.type == dtype::f8)
      return invalid("{} stores {} as {}, but only BF16, F16 and F32 are supported", tensor.file->path.string(),
                     found->first, printable_name(tensor.type_name));
    if (tensor.shape != std::vector<std::uint64_t>(shape.begin(), shape.end()))
      return invalid("{} does not give {} the shape [{}], which config.json implies", tensor.file->path.string(),
                     found->first, fmt::join(shape, ", "));
    return &tensor;
  }

  std::filesystem::path folder_;
  checkpoint tensors_;
  const text_encoder_config& config_;
  backend& device_;
  std::string prefix_;
  std::vector<std::byte> buffer_;
  text_encoder_weights weights_;
};

}  // namespace

absl::StatusOr<text_encoder_weights> text_encoder_weights::load(const std::filesystem::path& folder,
                                                                const text_encoder_config& config, backend& device) {
  DYNAMO_ASSIGN_OR_RETURN(auto tensors, open_checkpoint(folder));
  return bert_weight_reader{folder, std::move(tensors), config, device}.run();
}

}  // namespace dynamo
