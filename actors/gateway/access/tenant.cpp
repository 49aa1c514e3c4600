#include "actors/gateway/access/tenant.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "actors/gateway/metrics/exposition.hpp"
#include "base/checksum.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

/// Up to this part of a gateway's places go to whoever asks. The rest are for tenants that are within their share.
constexpr double common_part = 0.75;

/// A tenant with no more sequences than this goes before those that have more.
constexpr std::size_t light_sequences = 4;

std::size_t pool_index(place_kind kind) {
  return static_cast<std::size_t>(kind);
}

}  // namespace

double allowance::seconds_until(double needed, double per_minute, time_point now) {
  const auto passed = std::max(to_seconds(now - updated_), 0.0);
  updated_ = std::max(now, updated_);
  spent_ = per_minute > 0 ? std::max(spent_ - (passed * per_minute / 60), 0.0) : 0;
  const auto missing = needed + spent_ - std::max(per_minute, needed);
  return per_minute > 0 && missing > 0 ? missing * 60 / per_minute : 0;
}

tenant::tenant(std::shared_ptr<tenant_commons> commons, const tenant_terms& terms)
    : commons_{std::move(commons)}, name_{terms.name}, terms_{terms} {}

void tenant::set_terms(const tenant_terms& terms) {
  const std::scoped_lock lock{commons_->mutex};
  terms_ = terms;
}

bool tenant::shares_cache() const {
  const std::scoped_lock lock{commons_->mutex};
  return terms_.shares_cache;
}

absl::Status tenant::check_allowance(refusal kind, time_point now) {
  const bool is_rate = kind == refusal::requests;
  const auto limit = is_rate ? terms_.requests_per_minute : terms_.tokens_per_minute;
  const auto wait = (is_rate ? requests_left_ : tokens_left_).seconds_until(1, limit / gateways_, now);
  if (wait == 0)
    return absl::OkStatus();
  ++refusals_.at(static_cast<std::size_t>(kind));
  const auto seconds = static_cast<std::uint32_t>(std::min(std::ceil(wait), 1e9));
  const auto error = make_error(absl::StatusCode::kResourceExhausted,
                                "this API key has reached its limit of {} {} a minute; try again in {}s", limit,
                                is_rate ? "requests" : "tokens", seconds);
  return with_retry_after(blame(allowance_field, error), seconds);
}

absl::Status tenant::admit(std::size_t gateways, time_point now) {
  const std::scoped_lock lock{commons_->mutex};
  gateways_ = static_cast<double>(std::max<std::size_t>(gateways, 1));
  DYNAMO_RETURN_IF_ERROR(check_allowance(refusal::requests, now));
  DYNAMO_RETURN_IF_ERROR(check_allowance(refusal::tokens, now));  // Before its prompt is worked on.
  requests_left_.spend(1);
  ++requests_;
  return absl::OkStatus();
}

absl::Status tenant::check_share(const claim& wanted) {
  const auto& all = commons_->pools.at(pool_index(wanted.kind));
  const auto& own = own_.at(pool_index(wanted.kind));
  const auto capacity = static_cast<double>(wanted.capacity);
  // The 1 stands for a tenant that has yet to come.
  const auto due = capacity * terms_.share / (all.shares - own.shares + terms_.share + 1);
  if (commons_->tenants < 2 || (own.held == 0 && wanted.places <= light_sequences) ||
      static_cast<double>(all.held + wanted.places) <= common_part * capacity ||
      static_cast<double>(own.held + wanted.places) <= due)
    return absl::OkStatus();
  ++refusals_.at(static_cast<std::size_t>(refusal::share));
  return make_error(absl::StatusCode::kResourceExhausted,
                    "the server is busy, and this API key has its share of it: {} {} in flight", own.held,
                    wanted.kind == place_kind::job ? "jobs" : "sequences");
}

void tenant::hold(place_kind kind, std::size_t places) {
  auto& all = commons_->pools.at(pool_index(kind));
  auto& own = own_.at(pool_index(kind));
  const tenant_commons::pool next{places, places > 0 ? terms_.share : 0};
  all.held += next.held - own.held;
  all.shares = all.held > 0 ? all.shares + (next.shares - own.shares) : 0;
  own = next;
}

absl::StatusOr<std::unique_ptr<tenant_seat>> tenant::seat(const claim& wanted, time_point now) {
  const std::scoped_lock lock{commons_->mutex};
  DYNAMO_RETURN_IF_ERROR(check_allowance(refusal::tokens, now));
  DYNAMO_RETURN_IF_ERROR(check_share(wanted));
  const auto held = own_.at(pool_index(wanted.kind)).held + wanted.places;
  hold(wanted.kind, held);
  tokens_left_.spend(static_cast<double>(wanted.prompt_tokens));
  const bool is_light = held <= light_sequences && commons_->pools.at(pool_index(wanted.kind)).held > 2 * held;
  return std::make_unique<tenant_seat>(shared_from_this(), wanted, is_light);
}

/// The time that has passed refills the allowance first, or it would pay for what comes after it.
void tenant::spend_tokens(double tokens) {
  tokens_left_.seconds_until(1, terms_.tokens_per_minute / gateways_, std::chrono::steady_clock::now());
  tokens_left_.spend(tokens);
}

void tenant::expose(metrics::exposition& out) const {
  const std::scoped_lock lock{commons_->mutex};
  const metrics::labels names{{"tenant", name_}};
  out.counter("dynamo_tenant_requests_total", "Requests within a tenant's rate", names, requests_);
  out.counter("dynamo_tenant_prompt_tokens_total", "Prompt tokens of a tenant's requests", names, prompt_tokens_);
  out.counter("dynamo_tenant_completion_tokens_total", "Tokens generated for a tenant", names, completion_tokens_);
  for (std::size_t i = 0; const auto* reason : {"requests_per_minute", "tokens_per_minute", "share"})
    out.counter("dynamo_tenant_refusals_total", "Requests refused for a tenant's terms",
                metrics::with(names, {{"reason", reason}}), refusals_.at(i++));
}

tenant_seat::~tenant_seat() {
  const std::scoped_lock lock{holder_->commons_->mutex};
  holder_->hold(granted_.kind, holder_->own_.at(pool_index(granted_.kind)).held - granted_.places);
  holder_->prompt_tokens_ += granted_.prompt_tokens;
}

void tenant_seat::mark(pb::Hints& hints) const {
  const std::scoped_lock lock{holder_->commons_->mutex};
  const auto& terms = holder_->terms_;
  hints.set_priority(std::min<double>(hints.priority(), terms.max_priority));
  hints.set_strict_priority(std::min(hints.strict_priority(), terms.max_strict_priority));
  hints.set_tenant(checksum(std::as_bytes(std::span{terms.name})));
  hints.set_share(terms.share);
  hints.set_is_light(is_light_);
}

void tenant_seat::count_output(std::uint64_t tokens) const {
  const std::scoped_lock lock{holder_->commons_->mutex};
  holder_->completion_tokens_ += tokens;
  holder_->spend_tokens(static_cast<double>(tokens));
}

void tenant_seat::settle(std::uint64_t prompt_tokens) {
  const std::scoped_lock lock{holder_->commons_->mutex};
  holder_->spend_tokens(static_cast<double>(prompt_tokens) -
                        static_cast<double>(std::exchange(granted_.prompt_tokens, prompt_tokens)));
}

}  // namespace dynamo
