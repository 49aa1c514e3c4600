#include "graph/size/estimate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <ranges>
#include <span>
#include <utility>

#include "engine/timing/slo.hpp"
#include "engine/timing/steady_state.hpp"
#include "graph/file/keys.hpp"
#include "graph/sim/summary.hpp"

namespace dynamo::sizing {
namespace {

constexpr int most_replicas = graph_file::max_replicas;
constexpr int most_batch = 1024;
constexpr std::array chunks{32, 64, 128, 256, 512, 1024, 2048, 4096, 8192};
constexpr std::array pipeline_degrees{1, 2, 3, 4, 6, 8, 16};
constexpr int most_tensor_degree = 16;
constexpr int most_replica_gpus = 256;

/// The share of its time that a prefill worker can be busy before prompts queue, if they come evenly and in bursts.
constexpr double even_utilization = 0.97;
constexpr double bursty_utilization = 0.75;

/// `max_batch` over the mean batch, which leaves room for uneven routing.
constexpr double batch_headroom = 1.25;

/// Points of a frontier that are closer than this ratio add nothing to a plot.
constexpr double frontier_grain = 1.02;

/// One way to build a replica.
struct replica {
  parallel_layout layout;
  worker_timing timing;  // Of `mean_request`.
  double ttft_budget = 0;
};

/// A prefill replica at one load.
struct prefill_point {
  pool worker;
  double ttft = 0;
  double slack = 0;  // What it leaves of the TTFT budget.
};

/// By GPUs in a replica. Along each list the slack falls and the rate rises.
using prefill_menu = std::map<int, std::vector<prefill_point>>;

/// Simpler ones come first, and so win ties. Data parallelism without experts is the same as more replicas.
std::vector<parallel_layout> layouts_of(const problem& given, int gpus) {
  if (!given.is_parallel)
    return {{}};
  std::vector<parallel_layout> found;
  for (const int pipeline :
       std::span{pipeline_degrees}.first(given.engine.has_pipelines ? pipeline_degrees.size() : 1)) {
    for (int data = 1; data <= (given.model.has_experts() ? most_replica_gpus : 1); data *= 2) {
      for (int tensor = 1; tensor <= most_tensor_degree; ++tensor) {
        for (int expert = 1; expert <= tensor * data; expert *= 2) {
          const parallel_layout layout{tensor, pipeline, expert, data};
          if (layout.gpus() <= std::min(gpus, most_replica_gpus) && check_layout(given.model, layout).ok())
            found.push_back(layout);
        }
      }
    }
  }
  std::ranges::stable_sort(found, {}, &parallel_layout::gpus);
  return found;
}

steady_load mean_request(const workload& load, int concurrency, int chunk) {
  return {.concurrency = 1.0 * concurrency,
          .prompt_tokens = load.computed,
          .output_tokens = load.output,
          .prefill_chunk = 1.0 * chunk};
}

/// The steady state knows requests of one length that share nothing. This makes those cost what the load's do.
worker_timing timing_of_mean(worker_timing timing, const workload& load) {
  const double longer = load.stream_length / (load.computed + load.output / 2);
  const double later = load.prompt_position / (load.computed / 2);
  timing.kv_token_bytes = std::max(std::llround(static_cast<double>(timing.kv_token_bytes) * longer), 1LL);
  timing.step_seconds = [longer, later, inner = timing.step_seconds](step_work work) {
    work.stream_context *= longer;
    work.prompt_context *= later;
    return inner(work);
  };
  return timing;
}

/// The TTFT that the mean prompt may have if the long ones, slowed as much, are to meet theirs.
double ttft_budget_of(const problem& given, const worker_timing& timing) {
  const auto allowed_slowdown = [&](double tokens) {
    const double unloaded = timing.unloaded_prefill_seconds(tokens);
    return ttft_limit(given.slo, unloaded) / unloaded;
  };
  return timing.unloaded_prefill_seconds(given.load.computed) *
         std::min(allowed_slowdown(given.load.long_computed),
                  sim::starvation_factor * allowed_slowdown(given.load.longest_computed));
}

/// The most tokens that one request may have.
double room_for_request(const problem& given, const worker_timing& timing) {
  const std::uint64_t block = given.worker.block_size();
  const auto blocks = timing.kv_bytes / timing.kv_token_bytes / block;
  return static_cast<double>(std::min<std::uint64_t>(blocks * block, timing.context_length));
}

/// Those that hold the weights and the longest request.
std::vector<replica> replicas_of(const problem& given, int gpus) {
  std::vector<replica> found;
  for (const auto& layout : layouts_of(given, gpus)) {
    if (const auto timing = given.timing_of(layout);
        timing.ok() && room_for_request(given, *timing) >= given.load.longest)
      found.push_back({layout, timing_of_mean(*timing, given.load), ttft_budget_of(given, *timing)});
  }
  return found;
}

int next_concurrency(int concurrency) {
  return concurrency == most_batch ? most_batch + 1 : std::min(concurrency + 1 + concurrency / 24, most_batch);
}

int batch_limit(double mean_batch) {
  return static_cast<int>(std::min<double>(std::ceil((mean_batch * batch_headroom + 1) / 8) * 8, most_batch));
}

/// Rounding must not decide between equals.
bool exceeds(double one, double other) {
  return one > other * (1 + 1e-9);
}

/// Keeps the best estimate of each layout, and all that may be on the frontier.
class ranker {
public:
  explicit ranker(const problem& given)
      : itl_limit_{given.load.output > 1 ? itl_limit(given.slo) : std::numeric_limits<double>::infinity()} {}

  void add(const estimate& found) {
    all_.push_back(found);
    if (found.expected.itl > itl_limit_)
      return;
    // Layouts that differ only in how they deal out the experts are too alike to be worth two trials.
    const auto& layout = found.what.decode.layout;
    auto& kept = best_[{layout.gpus(), layout.pipeline, layout.data}];
    if (exceeds(found.expected.rate, kept.expected.rate))
      kept = found;
  }

  ranking finish() {
    ranking result;
    for (const auto& [layout, kept] : best_)
      result.best.push_back(kept);
    std::ranges::stable_sort(result.best, std::greater{}, [](const estimate& one) { return one.expected.rate; });
    std::ranges::stable_sort(all_, {},
                             [](const estimate& one) { return std::pair{one.expected.itl, -one.expected.rate}; });
    double most = 0;
    for (const auto& one : all_) {
      if (!exceeds(one.expected.rate, most))
        continue;
      most = one.expected.rate;
      auto& points = result.frontier;
      if (points.size() > 1 && one.expected.itl < points[points.size() - 2].expected.itl * frontier_grain)
        points.pop_back();
      points.push_back(one);
    }
    std::ranges::reverse(result.frontier);
    return result;
  }

private:
  double itl_limit_;
  std::map<std::array<int, 3>, estimate> best_;
  std::vector<estimate> all_;
};

ranking rank_aggregated(const problem& given, std::span<const replica> replicas, int gpus) {
  ranker ranks{given};
  for (const auto& [layout, timing, ttft_budget] : replicas) {
    const int count = std::min(gpus / layout.gpus(), most_replicas);
    for (int concurrency = 1; concurrency <= most_batch; concurrency = next_concurrency(concurrency)) {
      for (const int chunk : chunks) {
        const auto state = aggregated_state(timing, mean_request(given.load, concurrency, chunk));
        if (state.first_token_seconds > ttft_budget || state.batch < concurrency)
          continue;
        const double rate = state.requests_per_second;
        ranks.add({{.decode = {layout, count, batch_limit(concurrency), chunk, rate}},
                   {count * rate, state.first_token_seconds, state.token_seconds}});
      }
    }
  }
  return ranks.finish();
}

prefill_menu prefill_menu_of(const problem& given, std::span<const replica> replicas) {
  const double utilization = given.trace ? bursty_utilization : even_utilization;
  prefill_menu menu;
  for (const auto& [layout, timing, ttft_budget] : replicas) {
    for (const int chunk : chunks) {
      // More prompts than fill a step would only wait.
      const int filling = static_cast<int>(std::min<double>(std::ceil(chunk / given.load.computed), most_batch));
      const auto state = prefill_state(timing, mean_request(given.load, filling, chunk));
      const pool worker{layout, 1, batch_limit(std::max(4 * filling, 48)), chunk,
                        utilization * state.requests_per_second};
      // A prompt that does not fill the step also waits for the one under way.
      const double ttft = state.first_token_seconds * (filling > 1 ? 1.5 : 1);
      if (ttft <= ttft_budget)
        menu[layout.gpus()].push_back({worker, ttft, ttft_budget - ttft});
    }
  }
  for (auto& [gpus, points] : menu) {
    std::ranges::stable_sort(points, std::greater{}, &prefill_point::slack);
    std::vector<prefill_point> rising;
    for (const auto& point : points) {
      if (rising.empty() || point.worker.rate > rising.back().worker.rate)
        rising.push_back(point);
    }
    points = std::move(rising);
  }
  return menu;
}

/// Shares out the GPUs so that the slower pool is as fast as it can be. There must be enough for one of each.
plan match_rates(const pool& prefill, const pool& decode, int gpus) {
  const auto with_decoders = [&](int count) {
    plan split{prefill, decode};
    split.decode.replicas = count;
    split.prefill->replicas = std::min((gpus - split.decode.gpus()) / prefill.layout.gpus(), most_replicas);
    return split;
  };
  const int most = std::min((gpus - prefill.layout.gpus()) / decode.layout.gpus(), most_replicas);
  const int first_ahead = *std::ranges::partition_point(std::views::iota(1, most), [&](int count) {
    return count * decode.rate < with_decoders(count).prefill->replicas * prefill.rate;
  });
  const auto ahead = with_decoders(first_ahead);
  const auto behind = with_decoders(std::max(first_ahead - 1, 1));
  return behind.rate() > ahead.rate() ? behind : ahead;
}

ranking rank_disaggregated(const problem& given, std::span<const replica> replicas, int gpus) {
  const auto menu = prefill_menu_of(given, replicas);
  ranker ranks{given};
  for (const auto& [layout, timing, unused_budget] : replicas) {
    // All of a prompt's KV crosses the link, but only its last chunk after the prompt is computed.
    const double transfer = given.load.computed * static_cast<double>(timing.kv_token_bytes) / timing.peer_rate;
    const double last_transfer = transfer * std::min(chunks.back() / given.load.computed, 1.0);
    for (int concurrency = 1; concurrency <= most_batch; concurrency = next_concurrency(concurrency)) {
      const auto state = decode_state(timing, mean_request(given.load, concurrency, chunks.back()));
      if (state.batch < concurrency)
        break;
      const pool decode{layout, 1, 0, 0, std::min(state.requests_per_second, 1 / transfer)};
      const double handover = last_transfer + state.first_token_seconds;
      estimate best;
      for (const auto& [size, points] : menu) {
        const auto end = std::ranges::partition_point(points, [&](const auto& one) { return one.slack >= handover; });
        if (size + layout.gpus() > gpus || end == points.begin())
          continue;
        const auto split = match_rates(end[-1].worker, decode, gpus);
        if (exceeds(split.rate(), best.expected.rate))
          best = {split, {split.rate(), end[-1].ttft + handover, state.token_seconds}};
      }
      if (!best.what.prefill)
        continue;
      // A sequence holds its place on the decode worker while its prompt is computed.
      best.what.decode.max_batch = batch_limit(concurrency + decode.rate * best.expected.ttft);
      ranks.add(best);
    }
  }
  return ranks.finish();
}

survey survey_of(const problem& given, int gpus) {
  const auto replicas = replicas_of(given, gpus);
  return {rank_aggregated(given, replicas, gpus), rank_disaggregated(given, replicas, gpus)};
}

bool has_answer(const survey& found) {
  return !found.aggregated.best.empty() || !found.disaggregated.best.empty();
}

std::string why_memory_is_short(const problem& given) {
  double most_tokens = -1;
  absl::Status failure;
  for (const auto& layout : layouts_of(given, given.gpus)) {
    if (const auto timing = given.timing_of(layout); timing.ok())
      most_tokens = std::max(most_tokens, room_for_request(given, *timing));
    else
      failure = timing.status();
  }
  if (most_tokens >= 0)
    return fmt::format("the largest KV pool holds {} tokens, and a request has up to {}", most_tokens,
                       given.load.longest);
  if (!absl::IsResourceExhausted(failure))
    return message_of(failure);
  auto model = given.model;
  if (const auto format = parse_number_format(given.worker.sim().weight_dtype()); format.ok())
    model.quantize(*format);
  const double bytes = model.expert_parameters() * bytes_of(model.expert_format) +
                       (model.parameters() - model.expert_parameters()) * bytes_of(model.weight_format);
  return fmt::format("the weights take {:.0f}GiB, and a replica has at most {:.0f}GiB for them, its work and its KV",
                     bytes / 0x1p30, (given.is_parallel ? given.gpus : 1) * given.gpu.memory_bytes / 0x1p30);
}

/// To a whole millisecond that would do as a target.
std::string target_text(double seconds) {
  return fmt::format("{:.0f}ms", std::ceil(seconds * 1000));
}

std::string why_targets_are_missed(const problem& given, std::span<const replica> replicas, const survey& found) {
  const estimate* fastest = nullptr;
  for (const auto* ranks : {&found.aggregated, &found.disaggregated}) {
    if (!ranks->frontier.empty() && (fastest == nullptr || ranks->frontier.back().expected.itl < fastest->expected.itl))
      fastest = &ranks->frontier.back();
  }
  if (fastest != nullptr)
    return fmt::format("the fastest ITL within the TTFT target is {} ({}), and --itl is {}ms",
                       target_text(fastest->expected.itl), describe(fastest->what.decode.layout), given.slo.itl_ms());
  const auto alone = [&](const replica& one) {
    return aggregated_state(one.timing, mean_request(given.load, 1, chunks.back()));
  };
  const auto strain = [&](const replica& one) { return alone(one).first_token_seconds / one.ttft_budget; };
  const auto& quickest = *std::ranges::min_element(replicas, {}, strain);
  auto text = fmt::format("the fastest TTFT{} is {} ({}), and --ttft is {}ms",
                          given.trace ? " for the trace's long prompts" : "",
                          target_text(strain(quickest) * static_cast<double>(given.slo.ttft_ms()) / 1000),
                          describe(quickest.layout), given.slo.ttft_ms());
  const double itl =
      std::ranges::min(replicas | std::views::transform([&](const replica& one) { return alone(one).token_seconds; }));
  if (given.load.output > 1 && itl > itl_limit(given.slo))
    text += fmt::format("; the fastest ITL is {}, and --itl is {}ms", target_text(itl), given.slo.itl_ms());
  return text;
}

/// The fewest GPUs that would do, or 0 if no number would. Beyond two of the largest replicas, more change nothing.
int gpus_needed(const problem& given) {
  const auto will_do = [&](int gpus) { return has_answer(survey_of(given, gpus)); };
  for (int low = given.gpus; low < 2 * most_replica_gpus; low *= 2) {
    if (will_do(2 * low))
      return *std::ranges::partition_point(std::views::iota(low + 1, 2 * low), std::not_fn(will_do));
  }
  return 0;
}

absl::Status explain(const problem& given, const survey& found) {
  const auto replicas = replicas_of(given, given.gpus);
  std::string remedy = replicas.empty() ? "Try a smaller model" : "Try looser targets, a smaller model";
  if (!given.engine.is_real)
    remedy += ", a narrower --weight-dtype or --kv-dtype";
  remedy += replicas.empty() && given.worker.kv_cache_bytes() > 0 ? " or a larger --kv-cache" : " or another device";
  if (const int needed = gpus_needed(given); needed > 0)
    remedy = fmt::format("--gpus {} would do", needed);
  else
    remedy = fmt::format("More {}s would not help. {}", given.unit(), remedy);
  return make_error(absl::StatusCode::kResourceExhausted, "no layout of {} fits {}, by simulated timing: {}. {}",
                    given.model_name, given.devices_text(given.gpus),
                    replicas.empty() ? why_memory_is_short(given) : why_targets_are_missed(given, replicas, found),
                    remedy);
}

}  // namespace

double plan::rate() const {
  const double decoding = decode.replicas * decode.rate;
  return prefill ? std::min(decoding, prefill->replicas * prefill->rate) : decoding;
}

std::string describe(const plan& what) {
  const auto text_of = [](const pool& one) { return fmt::format("{} x {}", one.replicas, describe(one.layout)); };
  if (!what.prefill)
    return text_of(what.decode);
  return fmt::format("prefill {}, decode {}", text_of(*what.prefill), text_of(what.decode));
}

absl::StatusOr<survey> survey_plans(const problem& given) {
  auto found = survey_of(given, given.gpus);
  if (!has_answer(found))
    return explain(given, found);
  return found;
}

}  // namespace dynamo::sizing
