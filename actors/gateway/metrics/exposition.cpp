#include "actors/gateway/metrics/exposition.hpp"

#include <prometheus/text_serializer.h>

#include <limits>

#include "text/utf8.hpp"

namespace dynamo::metrics {

labels with(labels first, const labels& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

void exposition::counter(std::string_view name, std::string_view help, labels names, double value) {
  add(name, help, prometheus::MetricType::Counter, std::move(names)).counter.value = value;
}

void exposition::gauge(std::string_view name, std::string_view help, labels names, double value) {
  add(name, help, prometheus::MetricType::Gauge, std::move(names)).gauge.value = value;
}

void exposition::histogram(std::string_view name, std::string_view help, labels names,
                           const prometheus::Histogram& values) {
  add(name, help, prometheus::MetricType::Histogram, std::move(names)).histogram = values.Collect().histogram;
}

void exposition::histogram(std::string_view name, std::string_view help, labels names, std::uint64_t count,
                           double sum) {
  add(name, help, prometheus::MetricType::Histogram, std::move(names)).histogram = {
      .sample_count = count, .sample_sum = sum, .bucket = {{count, std::numeric_limits<double>::infinity()}}};
}

std::string exposition::text() const {
  return prometheus::TextSerializer{}.Serialize(families_);
}

prometheus::ClientMetric& exposition::add(std::string_view name, std::string_view help, prometheus::MetricType type,
                                          labels names) {
  auto place = places_.find(name);
  if (place == places_.end()) {
    place = places_.emplace(name, families_.size()).first;
    families_.push_back({.name = std::string{name}, .help = std::string{help}, .type = type});
  }
  // A model may be named after a folder, and one byte that is not UTF-8 fails a whole scrape.
  for (auto& label : names)
    if (!is_utf8(label.value))
      label.value = repair_utf8(label.value);
  auto& series = families_[place->second].metric.emplace_back();
  series.label = std::move(names);
  return series;
}

}  // namespace dynamo::metrics
