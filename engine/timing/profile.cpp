#include "engine/timing/profile.hpp"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "engine/timing/least_squares.hpp"

namespace dynamo {
namespace {

constexpr int profile_version = 1;
constexpr double most_seconds = 86400;

struct profile_field {
  std::string_view name;
  double* number;
  bool is_required;
  double least_above_zero = 0;
  double most = most_seconds;
};

auto fields_of(timing_profile& profile) {
  return std::to_array<profile_field>({{"step", &profile.costs.step, true},
                                       {"stream", &profile.costs.stream, true},
                                       {"stream_context", &profile.costs.stream_context, false},
                                       {"prompt_token", &profile.costs.prompt_token, true},
                                       {"prompt_context", &profile.costs.prompt_context, false},
                                       {"image_token", &profile.image_token_seconds, false},
                                       {"request", &profile.request_seconds, false},
                                       {"start", &profile.start_seconds, false},
                                       {"transfer_rate", &profile.transfer_rate, false, 1024, 1e15},
                                       {"threads", &profile.threads, false, 1, 1024}});
}

absl::Status check_profile_version(const json& root) {
  const auto version = root.find("version");
  if (version == root.end())
    return invalid("the profile has no version; this program reads version {}", profile_version);
  if (version->is_number() && *version > profile_version)
    return invalid("the profile's version {} is newer than this program, which reads version {}",
                   version->get<double>(), profile_version);
  return *version == profile_version ? absl::OkStatus() : invalid("the profile's version must be {}", profile_version);
}

absl::Status read_field(const std::string& key, const json& value, timing_profile& profile) {
  if (key == "description") {
    if (!value.is_string())
      return invalid("the profile's description must be text");
    profile.description = value.get<std::string>();
    // It goes into logs and onto terminals.
    std::ranges::replace_if(profile.description, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
    return absl::OkStatus();
  }
  const auto fields = fields_of(profile);
  const auto* field = std::ranges::find(fields, key, &profile_field::name);
  if (field == fields.end())
    return invalid("the profile has the unknown field '{}'", absl::CHexEscape(key.substr(0, 64)));
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number != 0 && (number < field->least_above_zero || number > field->most))
    return invalid("the profile's {} must be a number from {} to {}", key, field->least_above_zero, field->most);
  *field->number = number;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<timing_profile> parse_profile(std::string_view json_text) {
  const auto root = parse_json(json_text);
  if (!root.ok())
    return invalid("the profile is not JSON: {}", message_of(root.status()));
  if (!root->is_object())
    return invalid("a profile must be a JSON object");
  DYNAMO_RETURN_IF_ERROR(check_profile_version(*root));
  timing_profile profile;
  for (const auto& [key, value] : root->items()) {
    if (key != "version")
      DYNAMO_RETURN_IF_ERROR(read_field(key, value, profile));
  }
  for (const auto& field : fields_of(profile)) {
    if (field.is_required && !root->contains(field.name))
      return invalid("the profile lacks {}", field.name);
  }
  if (profile.costs.of({1, 1, 0, 0}) == 0 || profile.costs.of({0, 0, 1, 1}) == 0)
    return invalid("the profile's costs must give both a stream and a prompt some time");
  return profile;
}

std::string format_profile(const timing_profile& profile) {
  json root{{"version", profile_version}, {"description", profile.description}};
  auto copy = profile;
  for (const auto& field : fields_of(copy)) {
    if (field.is_required || *field.number != 0)
      root[std::string{field.name}] = *field.number;
  }
  return root.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

absl::StatusOr<timing_profile> fit_profile(std::span<const timed_step> steps, std::span<const timed_prompt> prompts) {
  normal_equations<6> equations;
  bool is_sound = true;
  const auto add = [&](double step_count, const step_work& work, double requests, double seconds) {
    const std::array amounts{step_count,         work.streams,        work.stream_context,
                             work.prompt_tokens, work.prompt_context, requests};
    is_sound = is_sound && seconds > 0 && std::isfinite(seconds) &&
               std::ranges::all_of(amounts, [](double amount) { return amount >= 0 && std::isfinite(amount); });
    equations.add(amounts, seconds, 1 / (seconds * seconds));
  };
  for (const auto& step : steps)
    add(1, step.work, 0, step.seconds);
  for (const auto& prompt : prompts) {
    step_work work;
    work.add_prompt(0, prompt.tokens);
    add(prompt.steps, work, 1, prompt.seconds);
  }
  if (!is_sound)
    return invalid("a profile cannot be fitted to times that are not positive, or to work that is negative");
  if (equations.targets[1] == 0 || equations.targets[3] == 0)
    return invalid("a profile needs timings of both streams and prompts");
  // Terms that the timings cannot tell apart share their cost, and one that never occurred gets none.
  for (std::size_t term = 0; term < equations.targets.size(); ++term) {
    auto& square = equations.products[term][term];
    square = square > 0 ? square * (1 + 1e-9) : 1;
  }
  const auto costs = equations.solve_non_negative();
  return timing_profile{.costs = {costs[0], costs[1], costs[2], costs[3], costs[4]}, .request_seconds = costs[5]};
}

}  // namespace dynamo
