#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "actors/gateway/access/api_keys.hpp"
#include "base/types.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

namespace metrics {
class exposition;
}

/// The field that an error blames if a key has used up its own allowance, as opposed to the server's.
inline constexpr std::string_view allowance_field = "api_key";

enum class place_kind : std::uint8_t { sequence, job };

/// What all the tenants of a gateway hold. Its mutex guards them too.
struct tenant_commons {
  struct pool {
    std::size_t held = 0;
    double shares = 0;  ///< Of the tenants that hold some.
  };

  std::mutex mutex;
  std::size_t tenants = 0;
  std::array<pool, 2> pools;
};

/// Refills at a rate for each minute, up to one minute's worth. It may be overdrawn.
class allowance {
public:
  /// How long until it holds `needed`, which is 0 if it does now or if `per_minute` is.
  double seconds_until(double needed, double per_minute, time_point now);
  void spend(double amount) { spent_ += amount; }

private:
  double spent_ = 0;
  time_point updated_;
};

class tenant_seat;

/// The holders of the keys of one name, as one gateway sees them. Thread-safe.
class tenant : public std::enable_shared_from_this<tenant> {
public:
  struct claim {
    place_kind kind = place_kind::sequence;
    std::size_t places = 1;
    std::size_t capacity = 0;  ///< The gateway's places of that kind.
    std::uint64_t prompt_tokens = 0;
  };

  tenant(std::shared_ptr<tenant_commons> commons, const tenant_terms& terms);

  const std::string& name() const { return name_; }
  void set_terms(const tenant_terms& terms);
  bool shares_cache() const;

  /// Counts a request against the rate, of which each of `gateways` has an equal part.
  absl::Status admit(std::size_t gateways, time_point now);

  /// Takes places for a request that has been admitted, and charges it for its prompt.
  absl::StatusOr<std::unique_ptr<tenant_seat>> seat(const claim& wanted, time_point now);

  void expose(metrics::exposition& out) const;

private:
  friend class tenant_seat;
  enum class refusal : std::uint8_t { requests, tokens, share };

  absl::Status check_allowance(refusal kind, time_point now);
  absl::Status check_share(const claim& wanted);
  void hold(place_kind kind, std::size_t places);
  void spend_tokens(double tokens);

  const std::shared_ptr<tenant_commons> commons_;
  const std::string name_;
  tenant_terms terms_;
  double gateways_ = 1;
  allowance requests_left_;
  allowance tokens_left_;
  std::array<tenant_commons::pool, 2> own_;
  std::uint64_t requests_ = 0;
  std::uint64_t prompt_tokens_ = 0;
  std::uint64_t completion_tokens_ = 0;
  std::array<std::uint64_t, 3> refusals_{};
};

/// A running request's places, which end with it.
class tenant_seat {
public:
  tenant_seat(std::shared_ptr<tenant> holder, const tenant::claim& granted, bool is_light)
      : holder_{std::move(holder)}, granted_{granted}, is_light_{is_light} {}
  tenant_seat(const tenant_seat&) = delete;
  tenant_seat& operator=(const tenant_seat&) = delete;
  ~tenant_seat();

  /// Lowers the priorities to the tenant's ceilings, and says what routers and workers need to be fair.
  void mark(pb::Hints& hints) const;

  void count_output(std::uint64_t tokens) const;

  /// Charges for this many prompt tokens in place of those that were claimed.
  void settle(std::uint64_t prompt_tokens);

private:
  std::shared_ptr<tenant> holder_;
  tenant::claim granted_;
  bool is_light_;
};

}  // namespace dynamo
