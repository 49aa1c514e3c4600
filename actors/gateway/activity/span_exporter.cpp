#include "actors/gateway/activity/span_exporter.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <charconv>
#include <cstdlib>

#include "actors/gateway/activity/otlp_json.hpp"
#include "base/log.hpp"
#include "base/scramble.hpp"
#include "transport/web/client.hpp"

namespace dynamo {
namespace {

constexpr std::size_t span_batch_requests = 512;
constexpr std::size_t max_waiting_requests = 4 * span_batch_requests;
constexpr std::chrono::milliseconds span_batch_time{500};
constexpr std::chrono::seconds collector_patience{3};

std::string otel_variable(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? fallback : value;
}

/// The variable holds NAME=VALUE, separated by commas and percent-encoded.
std::vector<std::string> collector_headers() {
  std::vector<std::string> headers;
  const std::vector<std::string> entries = absl::StrSplit(otel_variable("OTEL_EXPORTER_OTLP_HEADERS", ""), ',');
  for (auto entry : entries) {
    if (entry.find('=') == std::string::npos)
      continue;
    entry.replace(entry.find('='), 1, ": ");
    for (auto at = entry.find('%'); at != std::string::npos && at + 2 < entry.size(); at = entry.find('%', at + 1))
      if (unsigned code = 0; std::from_chars(&entry[at + 1], &entry[at + 3], code, 16).ptr == &entry[at + 3])
        entry.replace(at, 3, 1, static_cast<char>(code));
    if (std::ranges::all_of(entry, absl::ascii_isprint))
      headers.emplace_back(absl::StripAsciiWhitespace(entry));
  }
  return headers;
}

/// For a thread that has nothing else to do.
class waiting_client {
public:
  web::reply fetch(web::request what) {
    std::optional<web::reply> answer;
    const auto call = client_.fetch(std::move(what), [&](web::reply& whole) { answer = std::move(whole); });
    while (!answer) {
      std::unique_lock lock{mutex_};
      posted_.wait(lock, [this] { return !tasks_.empty(); });
      const auto tasks = std::exchange(tasks_, {});
      lock.unlock();
      for (const auto& task : tasks)
        task();
    }
    return *std::move(answer);
  }

private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<std::function<void()>> tasks_;
  web::client client_{[this](std::function<void()> task) {
    const std::scoped_lock lock{mutex_};
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }};
};

}  // namespace

span_exporter::span_exporter(const pb::TraceSettings& settings)
    : share_{settings.share()},
      pattern_{
          .method = "POST", .url = settings.endpoint(), .headers = collector_headers(), .timeout = collector_patience},
      service_{otel_variable("OTEL_SERVICE_NAME", "dynamo")} {
  if (auto& url = pattern_.url; !url.ends_with("/v1/traces"))
    url += url.ends_with('/') ? "v1/traces" : "/v1/traces";
  thread_ = std::jthread{[this](const std::stop_token& stop) { run(stop); }};
}

std::optional<trace_context> span_exporter::start_trace() const {
  if (static_cast<double>(random_id()) * 0x1p-53 >= share_)
    return std::nullopt;
  return trace_context{fmt::format("{:016x}{:016x}", scramble(random_id()), scramble(random_id()))};
}

void span_exporter::add(std::shared_ptr<const request_record> record) {
  if (const auto& trace = record->trace; !trace || !trace->is_sampled)
    return;
  const std::scoped_lock lock{mutex_};
  if (waiting_.size() < max_waiting_requests)
    waiting_.push_back(std::move(record));
  else
    has_dropped_ = true;
  if (waiting_.size() == 1 || waiting_.size() == span_batch_requests)
    changed_.notify_one();
}

void span_exporter::run(const std::stop_token& stop) {
  waiting_client collector;
  std::unique_lock lock{mutex_};
  while (changed_.wait(lock, stop, [this] { return !waiting_.empty(); })) {
    changed_.wait_for(lock, stop, span_batch_time, [this] { return waiting_.size() >= span_batch_requests; });
    const auto batch = std::exchange(waiting_, {});
    const bool is_behind = std::exchange(has_dropped_, false);
    lock.unlock();
    auto what = pattern_;
    what.json_body = describe_spans(batch, service_);
    if (const auto reply = collector.fetch(std::move(what)); !reply.is_good())
      warn(reply.outcome.ok() ? fmt::format("it has answered with the status {}", reply.status)
                              : message_of(reply.outcome));
    else if (is_behind)
      warn("it is too slow; otlp_sample can send it fewer");
    lock.lock();
  }
}

void span_exporter::warn(std::string_view cause) {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_warning_)
    return;
  next_warning_ = now + std::chrono::minutes{1};
  log_event(spdlog::level::warn, "the collector has missed some traces", {{"url", pattern_.url}, {"cause", cause}});
}

}  // namespace dynamo
