#include "actors/router/policy.hpp"

#include <algorithm>
#include <tuple>

namespace dynamo {
namespace {

/// The decode worker with the fewest sequences, then the fewest prompt tokens, then the longest wait for its turn. The
/// prompt goes to whichever has the least: one of its prefill workers or, if the graph allows it, itself.
class least_loaded final : public routing_policy {
public:
  const route& choose(const pb::Sequence& /*sequence*/, std::span<const route> routes, time_point /*now*/) override {
    return *std::ranges::min_element(routes, {}, [](const route& way) {
      const auto& computes_prompt = way.prefill.id != 0 ? way.prefill : way.decode;
      return std::pair{rank(way.decode.load), rank(computes_prompt.load)};
    });
  }

private:
  static std::tuple<int, std::int64_t, std::uint64_t> rank(const booked_load& load) {
    return {load.sequences, load.prompt_tokens, load.last_booking};
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<routing_policy>> make_routing_policy(std::string_view name) {
  if (name == "least-loaded")
    return std::make_unique<least_loaded>();
  return invalid("there is no routing policy '{}'", name);
}

}  // namespace dynamo
