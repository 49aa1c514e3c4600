#include "engine/model/text_encoder_config.hpp"

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <array>
#include <string>

#include "base/files.hpp"
#include "engine/hub/cache.hpp"
#include "engine/model/field_reader.hpp"

namespace dynamo {
namespace {

// Within these, no size that is derived from them overflows.
constexpr int max_bert_vocab = 1 << 22;
constexpr int max_bert_positions = 1 << 14;
constexpr int max_bert_layers = 1 << 8;
constexpr int max_bert_width = 1 << 14;
constexpr int max_bert_inner_width = 1 << 16;
constexpr int max_bert_head_size = 1 << 8;
constexpr std::size_t max_module_list_bytes = std::size_t{1} << 20;

struct pooling_spelling {
  pooling_mode mode;
  const char* name;
  const char* flag;  ///< In older files, which join the modes in this order.
};

constexpr std::array<pooling_spelling, 6> pooling_spellings{{
    {pooling_mode::first, "cls", "pooling_mode_cls_token"},
    {pooling_mode::max, "max", "pooling_mode_max_tokens"},
    {pooling_mode::mean, "mean", "pooling_mode_mean_tokens"},
    {pooling_mode::sum_over_root, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {pooling_mode::weighted_mean, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {pooling_mode::last, "lasttoken", "pooling_mode_lasttoken"},
}};

absl::Status read_fields_of(const std::filesystem::path& file, absl::FunctionRef<void(const field_reader&)> read) {
  DYNAMO_ASSIGN_OR_RETURN(const auto object, read_json_object(file));
  absl::Status status;
  read(field_reader{object, status});
  return status.ok() ? status : invalid("{}: {}", file.string(), message_of(status));
}

absl::Status unless_file_is_absent(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

bert_family read_bert_family(const field_reader& fields) {
  const auto type = fields.text("model_type", "");
  if (type == "distilbert")
    return bert_family::distilbert;
  if (type == "roberta")
    return bert_family::roberta;
  if (type != "bert")
    fields.refuse(invalid("the model type {} is not supported for embeddings; only bert, distilbert and roberta are",
                          in_quotes(type)));
  return bert_family::bert;
}

void read_bert_shape(const field_reader& fields, text_encoder_config& config) {
  config.family = read_bert_family(fields);
  const bool distilled = config.family == bert_family::distilbert;
  config.vocab_size = fields.integer("vocab_size", 1, max_bert_vocab);
  config.positions = fields.integer("max_position_embeddings", 1, max_bert_positions, 512);
  config.layers = fields.integer(distilled ? "n_layers" : "num_hidden_layers", 1, max_bert_layers);
  config.hidden_size = fields.integer(distilled ? "dim" : "hidden_size", 1, max_bert_width);
  config.intermediate_size = fields.integer(distilled ? "hidden_dim" : "intermediate_size", 1, max_bert_inner_width);
  config.heads = fields.integer(distilled ? "n_heads" : "num_attention_heads", 1, max_bert_width);
  if (!distilled) {
    config.token_types = fields.integer("type_vocab_size", 1, max_bert_positions, 2);
    config.norm_epsilon = static_cast<float>(fields.positive("layer_norm_eps", 1e-12));
  }
  if (config.family == bert_family::roberta)
    config.padding = fields.integer("pad_token_id", 0, max_bert_positions, 1);
  config.max_tokens = config.positions - (config.padding + 1);

  const auto activation = fields.text(distilled ? "activation" : "hidden_act", "gelu");
  if (activation == "gelu_new" || activation == "gelu_pytorch_tanh")
    config.activation = nonlinearity::gelu_tanh;
  else if (activation != "gelu")
    fields.refuse(invalid("the activation {} is not supported; only GELU is", in_quotes(activation)));
  if (const auto kind = fields.text("position_embedding_type", "absolute"); kind != "absolute")
    fields.refuse(invalid("the position_embedding_type {} is not supported", in_quotes(kind)));
  if (fields.flag("is_decoder"))
    fields.refuse(invalid("a decoder is not supported for embeddings"));
  if (config.hidden_size % config.heads != 0 || config.head_size() > max_bert_head_size)
    fields.refuse(invalid("the hidden size must divide into heads of at most {}", max_bert_head_size));
  if (config.max_tokens < 1)
    fields.refuse(invalid("pad_token_id leaves no positions for other tokens"));
}

std::vector<pooling_mode> read_pooling_modes(const field_reader& fields) {
  std::vector<pooling_mode> modes;
  if (const auto* named = fields.find("pooling_mode")) {
    for (const auto& name : *named) {  // A string is a list of itself.
      const auto known = std::ranges::find(pooling_spellings, text_or_empty(name), &pooling_spelling::name);
      if (known == pooling_spellings.end() || modes.size() == pooling_spellings.size())
        fields.refuse(invalid("the pooling_mode {} is not supported", in_quotes(*named)));
      else
        modes.push_back(known->mode);
    }
  } else {
    for (const auto& known : pooling_spellings)
      if (fields.flag(known.flag))
        modes.push_back(known.mode);
  }
  return modes.empty() ? std::vector{pooling_mode::mean} : modes;
}

absl::Status read_sentence_modules(const std::filesystem::path& folder, std::string_view text,
                                   text_encoder_config& config) {
  constexpr std::array<std::string_view, 3> order{"Transformer", "Pooling", "Normalize"};
  const auto file = (folder / "modules.json").string();
  const auto modules = parse_json(text);
  if (!modules.ok() || !modules->is_array() || modules->size() < 2)
    return invalid("{} must list a Transformer and a Pooling module", file);
  for (std::size_t index = 0; index < modules->size(); ++index) {
    const auto type = text_or_empty(member_of(element_of(*modules, index), "type"));
    if (index >= order.size() || !type.starts_with("sentence_transformers.") ||
        type.substr(type.rfind('.') + 1) != order[index])
      return invalid("{}: the module {} is not supported; only Transformer, Pooling and Normalize are, in that order",
                     file, in_quotes(type));
  }
  const auto path_of = [&](std::size_t index) { return text_or_empty(member_of(element_of(*modules, index), "path")); };
  if (!path_of(0).empty() || !hub::is_plain_name(path_of(1)))
    return invalid("{}: the Transformer must be in the model's folder, and the Pooling in a folder inside it", file);
  config.normalizes = modules->size() == order.size();
  return read_fields_of(folder / path_of(1) / "config.json",
                        [&](const field_reader& fields) { config.pooling = read_pooling_modes(fields); });
}

absl::Status read_sentence_settings(const std::filesystem::path& folder, text_encoder_config& config) {
  bool wants_lower_case = false;
  const auto read_settings = [&](const field_reader& fields) {
    config.max_tokens = std::min(config.max_tokens, fields.integer("max_seq_length", 1, 1 << 30, config.max_tokens));
    wants_lower_case = fields.flag("do_lower_case");
  };
  DYNAMO_RETURN_IF_ERROR(unless_file_is_absent(read_fields_of(folder / "sentence_bert_config.json", read_settings)));
  if (!wants_lower_case)
    return absl::OkStatus();
  bool lowers = config.family != bert_family::roberta;
  const auto read_case = [&](const field_reader& fields) { lowers = lowers && fields.flag("do_lower_case", true); };
  DYNAMO_RETURN_IF_ERROR(unless_file_is_absent(read_fields_of(folder / "tokenizer_config.json", read_case)));
  if (!lowers)
    return invalid("{}: do_lower_case is not supported with a tokenizer that keeps the case",
                   (folder / "sentence_bert_config.json").string());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<text_encoder_config> load_text_encoder_config(const std::filesystem::path& folder) {
  text_encoder_config config;
  DYNAMO_RETURN_IF_ERROR(
      read_fields_of(folder / "config.json", [&](const field_reader& fields) { read_bert_shape(fields, config); }));
  const auto modules = read_text_file(folder / "modules.json", max_module_list_bytes);
  DYNAMO_RETURN_IF_ERROR(modules.ok() ? read_sentence_modules(folder, *modules, config)
                                      : unless_file_is_absent(modules.status()));
  DYNAMO_RETURN_IF_ERROR(read_sentence_settings(folder, config));
  return config;
}

}  // namespace dynamo
