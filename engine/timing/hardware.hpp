#pragma once

#include <span>
#include <string_view>

#include "base/status.hpp"

namespace dynamo {

/// One device, by its datasheet. Bandwidths are bytes a second in one direction, and rates are without sparsity.
struct hardware {
  std::string_view name;
  double memory_bytes = 0;
  double memory_bandwidth = 0;

  double bf16_flops = 0;
  double fp8_flops = 0;  ///< These two are 0 if it lacks the format, and then it computes in a wider one.
  double fp4_flops = 0;

  int nvlink_domain = 1;  ///< How many devices reach each other by NVLink.
  double nvlink_bandwidth = 0;
  double network_bandwidth = 0;  ///< Its own share.
  double host_bandwidth = 0;     ///< To the host's memory.

  bool links_replicas = false;  ///< Its NVLink joins hosts, so KV moves between replicas that way.
  bool is_measured = false;     ///< Timings of it are among those that the roofline was fitted to.
};

/// a100, h100, h200, b200, gb200 and cpu.
std::span<const hardware> known_hardware();

/// Takes any case, and spellings such as "h200_sxm" and "GB200-NVL72".
absl::StatusOr<hardware> find_hardware(std::string_view name);

/// A few cores of no particular processor.
const hardware& generic_cpu();

}  // namespace dynamo
