#include "engine/timing/worker_timing.hpp"

#include <nlohmann/json.hpp>

#include "engine/model/config.hpp"

namespace dynamo {

absl::StatusOr<worker_timing> timing_of(const pb::WorkerSettings& settings, const std::filesystem::path& model_folder) {
  model_config model{.context_length = 1 << 20, .layers = 1, .kv_heads = 1, .head_size = 256};
  if (!model_folder.empty()) {
    DYNAMO_ASSIGN_OR_RETURN(model, load_model_config(model_folder));
  }
  const auto& keys = settings.sim();
  const std::uint64_t element_bytes = settings.kv_dtype() == "f32" ? 4 : 2;
  const auto rate = static_cast<double>(keys.transfer_rate());
  worker_timing timing{.description = "sim",
                       .context_length = model.context_length,
                       .vocab_size = model.vocab_size,
                       .kv_token_bytes = 2 * element_bytes * model.layers * model.kv_heads * model.head_size,
                       .peer_rate = rate,
                       .host_rate = rate,
                       .disk_rate = rate / 8,
                       .object_rate = rate / 32};
  step_costs costs{.step = static_cast<double>(keys.step_ms()) / 1000,
                   .stream = 1.0 / keys.decode_rate(),
                   .prompt_token = 1.0 / keys.prefill_rate()};
  if (const auto profile = nlohmann::json::parse(settings.profile(), nullptr, false); profile.is_object()) {
    costs = {profile.value("step", 0.0), profile.value("stream", 0.0), profile.value("stream_context", 0.0),
             profile.value("prompt_token", 0.0), profile.value("prompt_context", 0.0)};
    timing.is_of_a_device = true;
    timing.request_seconds = profile.value("request", 0.0);
    timing.start_seconds = profile.value("start", 0.0);
    timing.kv_token_bytes = profile.value("kv_token_bytes", timing.kv_token_bytes);
  }
  timing.step_seconds = [costs](const step_work& work) { return costs.of(work); };
  timing.kv_bytes = keys.kv_tokens() > 0 ? keys.kv_tokens() * timing.kv_token_bytes : settings.kv_cache_bytes();
  return timing;
}

}  // namespace dynamo
