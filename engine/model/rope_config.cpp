#include "engine/model/rope_config.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include "engine/model/field_reader.hpp"

namespace dynamo {
namespace {

/// Scaling divides each frequency by `factor`, wholly (a share of 1), in part, or not at all (0).
void slow_down(float& frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (share / factor + 1 - share));
}

/// Llama 3.1 slows the pairs that turn few times within the trained context.
void scale_as_llama3(const field_reader& scaling, int trained_length, rope_config& rope) {
  const double factor = scaling.positive("factor");
  const double few_turns = scaling.positive("low_freq_factor");
  const double many_turns = scaling.positive("high_freq_factor");
  if (many_turns < few_turns)
    scaling.refuse(invalid("high_freq_factor must not be below low_freq_factor"));
  for (auto& frequency : rope.frequencies) {
    const double turns = trained_length * static_cast<double>(frequency) / (2 * std::numbers::pi);
    slow_down(frequency, factor, turns >= many_turns ? 0 : (many_turns - turns) / (many_turns - few_turns));
  }
}

double yarn_gain(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

bool is_set(const field_reader& scaling, const char* key) {
  return scaling.find(key) != nullptr && *scaling.find(key) != 0;
}

/// YaRN (Peng et al., 2023) does the same along a ramp over the pairs' indices, and sharpens attention.
void scale_as_yarn(const field_reader& scaling, int trained_length, double factor, double theta, rope_config& rope) {
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(trained_length / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  double first = pair_that_turns(scaling.positive("beta_fast", 32));
  double last = pair_that_turns(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (std::size_t pair = 0; pair < rope.frequencies.size(); ++pair)
    slow_down(rope.frequencies[pair], factor, (static_cast<double>(pair) - first) / ramp);

  const double amplitude =
      is_set(scaling, "mscale") && is_set(scaling, "mscale_all_dim")
          ? yarn_gain(factor, scaling.positive("mscale")) / yarn_gain(factor, scaling.positive("mscale_all_dim"))
          : yarn_gain(factor, 1);
  rope.amplitude = static_cast<float>(scaling.positive("attention_factor", amplitude));
}

field_reader rope_scaling_of(const field_reader& fields) {
  return fields.nested(fields.nested("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
}

std::string type_of(const field_reader& scaling) {
  return scaling.text("rope_type", scaling.text("type", "default"));
}

}  // namespace

std::vector<float> rope_frequencies(double theta, int elements) {
  // Rounded to float at each step, as in training: the last bit of a frequency is multiplied by the position.
  std::vector<float> frequencies;
  for (int element = 0; element < elements; element += 2) {
    const float exponent = static_cast<float>(element) / static_cast<float>(elements);
    frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }
  return frequencies;
}

rope_config read_rope(const field_reader& fields, int elements, double usual_theta, int& context_length) {
  const auto parameters = fields.nested("rope_parameters");
  const auto scaling = rope_scaling_of(fields);
  if (scaling.mentions("full_attention") || scaling.mentions("sliding_attention"))
    fields.refuse(invalid("RoPE parameters for each layer type are not supported"));
  if (scaling.positive("partial_rotary_factor", fields.positive("partial_rotary_factor", 1)) != 1)
    fields.refuse(invalid("partial_rotary_factor is not supported"));

  const double theta =
      scaling.positive("rope_theta", parameters.positive("rope_theta", fields.positive("rope_theta", usual_theta)));
  if (theta <= 1)
    fields.refuse(invalid("rope_theta must be above 1"));
  rope_config rope{rope_frequencies(theta, elements)};

  const char* trained_key = "original_max_position_embeddings";
  const int trained_length =
      fields.integer(trained_key, 1, max_positions, scaling.integer(trained_key, 1, max_positions, context_length));
  const auto type = type_of(scaling);
  if (type == "linear") {
    for (auto& frequency : rope.frequencies)
      slow_down(frequency, scaling.positive("factor"), 1);
  } else if (type == "llama3") {
    scale_as_llama3(scaling, trained_length, rope);
  } else if (type == "yarn") {
    const double factor = scaling.positive("factor", static_cast<double>(context_length) / trained_length);
    scale_as_yarn(scaling, trained_length, factor, theta, rope);
    // Qwen's users switch YaRN on to lengthen the context, and leave max_position_embeddings as it is.
    context_length = static_cast<int>(std::clamp<double>(trained_length * factor, context_length, max_positions));
  } else if (type != "default") {
    fields.refuse(invalid("the RoPE scaling type {} is not supported; linear, llama3 and yarn are", in_quotes(type)));
  }
  return rope;
}

// Pairs go to time, height and width by turns, and time has what is left once the other two have their shares.
void read_rope_axes(const field_reader& fields, rope_config& rope) {
  const auto shares = rope_scaling_of(fields).integers("mrope_section", 0, max_positions, {24, 20, 20});
  if (shares.size() != 3)
    return fields.refuse(invalid("mrope_section must list three numbers"));
  for (int pair = 0; pair < std::ssize(rope.frequencies); ++pair)
    rope.axes.push_back(pair / 3 < shares[pair % 3] ? pair % 3 : 0);
}

double read_score_gain(const field_reader& fields) {
  const auto scaling = rope_scaling_of(fields);
  if (type_of(scaling) == "default" || !is_set(scaling, "mscale_all_dim"))
    return 1;
  return std::pow(yarn_gain(scaling.positive("factor"), scaling.positive("mscale_all_dim")), 2);
}

}  // namespace dynamo
