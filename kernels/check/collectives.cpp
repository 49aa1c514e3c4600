#include "kernels/check/collectives.hpp"

#include <algorithm>

#include "base/index_range.hpp"
#include "kernels/check/made_up_step.hpp"
#include "kernels/check/trial.hpp"

namespace dynamo {
namespace {

absl::Status judge(const trial& run, const std::deque<std::vector<float>>& expected) {
  DYNAMO_RETURN_IF_ERROR(run.status());
  return run.results() == expected ? absl::OkStatus()
                                   : absl::DataLossError("a collective operation of the ranks gives wrong results");
}

/// What a member brings. Sums over any number of members are exact in bf16.
float mark_of(int member) {
  return member < 8 ? static_cast<float>(1U << static_cast<unsigned>(member)) : 0;
}

float sum_of_marks(int members) {
  return 2 * mark_of(std::min(members, 8) - 1) - 1;
}

absl::Status check_within_group(backend& device, const step_limits& limits, communicator& ranks) {
  const auto share = [&](int member) { return share_of(limits.vocab_size, member, ranks.members()); };
  trial run{device};
  auto* x = run.rows(1, limits.hidden_size);
  auto* part = run.rows(1, share(ranks.member()).count, precision::full);
  auto* whole = run.rows(1, limits.vocab_size, precision::full);
  DYNAMO_RETURN_IF_ERROR(run.status());
  auto step = made_up_step::of_rows(1, 1);
  device.begin_step(step.inputs());
  device.write(run.values(limits.hidden_size, 0, mark_of(ranks.member())), *x);
  device.write(run.values(share(ranks.member()).count, 0, mark_of(ranks.member())), *part);
  device.sum_across(ranks, row_set::all, *x);
  device.join_columns(ranks, *part, *whole);
  run.keep(*x, 1, limits.hidden_size);
  run.keep(*whole, 1, limits.vocab_size);
  run.finish();
  std::vector<float> joined;
  for (int member = 0; member < ranks.members(); ++member)
    joined.resize(share(member).end(), mark_of(member));
  return judge(run, {std::vector(limits.hidden_size, sum_of_marks(ranks.members())), joined});
}

/// The last group has the one row.
absl::Status check_across_groups(backend& device, const step_limits& limits, communicator& ranks) {
  const int hidden = limits.hidden_size;
  const int last = ranks.members() - 1;
  const int own_rows = ranks.member() == last ? 1 : 0;
  trial run{device};
  auto* x = run.rows(1, hidden);
  auto* all = run.rows(1, hidden);
  DYNAMO_RETURN_IF_ERROR(run.status());
  auto step = own_rows > 0 ? made_up_step::of_rows(1) : made_up_step{};
  step.group_rows.resize(last);
  step.group_rows.push_back(1);
  device.begin_step(step.inputs());
  device.write(run.values(hidden, 0, own_rows > 0 ? 3 : 0), *x);
  device.pool_rows(ranks, row_set::all, *x, *all);
  run.keep(*all, 1, hidden);
  device.write(run.values(hidden, 0, mark_of(ranks.member())), *all);
  device.return_rows(ranks, row_set::all, *all, *x);
  run.keep(*x, own_rows, hidden);
  run.finish();
  return judge(run, {std::vector(hidden, 3.0F), std::vector(own_rows * hidden, sum_of_marks(ranks.members()))});
}

}  // namespace

absl::Status check_collectives(backend& device, const step_limits& limits, communicator* tensor, communicator* data) {
  if (tensor != nullptr)
    DYNAMO_RETURN_IF_ERROR(check_within_group(device, limits, *tensor));
  return data == nullptr ? absl::OkStatus() : check_across_groups(device, limits, *data);
}

}  // namespace dynamo
