#pragma once

#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace dynamo::metrics {

using labels = std::vector<prometheus::ClientMetric::Label>;

/// `first`, then `more`.
labels with(labels first, const labels& more);

/// The answer to one scrape. Unlike a registry it is built anew each time, so a series ends with the thing it measures.
class exposition {
public:
  void counter(std::string_view name, std::string_view help, labels names, double value);
  void gauge(std::string_view name, std::string_view help, labels names, double value);
  void histogram(std::string_view name, std::string_view help, labels names, const prometheus::Histogram& values);

  /// A histogram of which only the count and the sum are known.
  void histogram(std::string_view name, std::string_view help, labels names, std::uint64_t count, double sum);

  /// In Prometheus's text format.
  std::string text() const;

private:
  prometheus::ClientMetric& add(std::string_view name, std::string_view help, prometheus::MetricType type,
                                labels names);

  std::vector<prometheus::MetricFamily> families_;
  std::map<std::string, std::size_t, std::less<>> places_;
};

}  // namespace dynamo::metrics
