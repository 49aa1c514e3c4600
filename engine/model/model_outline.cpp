#include "engine/model/model_outline.hpp"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/json.hpp"

namespace dynamo {

absl::StatusOr<model_outline> load_model_outline(const std::filesystem::path& folder) {
  DYNAMO_ASSIGN_OR_RETURN(const auto config, read_json_object(folder / "config.json"));
  const auto generation = read_json_object(folder / "generation_config.json");
  if (!generation.ok() && !absl::IsNotFound(generation.status()))
    return generation.status();
  const auto& text = member_of(config, config.contains("llm_config") ? "llm_config" : "text_config");
  const auto size_called = [&](std::initializer_list<const char*> names) -> std::int64_t {
    for (const auto* part : {&text, &config})
      for (const auto* name : names)
        if (const auto size = integer_of(member_of(*part, name)); size > 0)
          return std::min<std::int64_t>(*size, std::numeric_limits<std::int32_t>::max());
    return 0;
  };
  model_outline outline{.context_length = size_called({"max_position_embeddings", "n_positions", "seq_length"}),
                        .vocab_size = size_called({"vocab_size"}),
                        .hidden_size = size_called({"hidden_size", "n_embd", "d_model"})};
  for (const auto* part : {&config, &text, generation.ok() ? &*generation : &config})
    for (const auto& id : member_of(*part, "eos_token_id"))  // A number is a list of itself.
      if (integer_of(id) >= 0)
        outline.eos_tokens.push_back(id.get<token_id>());
  return outline;
}

}  // namespace dynamo
