#include "engine/timing/hardware.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

namespace dynamo {
namespace {

constexpr double gib = 0x1p30;

// The SXM parts, in hosts of eight or in an NVL72 rack, each with a network port of its own.
// clang-format off
constexpr auto table = std::to_array<hardware>({
  //        memory     bytes/s   bf16     fp8      fp4    NVLink     network host
  {"a100",  80 * gib,  2.039e12, 312e12,  0,       0,     8,  300e9, 25e9,   32e9},
  {"h100",  80 * gib,  3.35e12,  989e12,  1979e12, 0,     8,  450e9, 50e9,   64e9, false, true},
  {"h200",  140 * gib, 4.8e12,   989e12,  1979e12, 0,     8,  450e9, 50e9,   64e9, false, true},
  {"b200",  179 * gib, 8e12,     2250e12, 4500e12, 9e15,  8,  900e9, 50e9,   64e9},
  {"gb200", 185 * gib, 8e12,     2500e12, 5000e12, 10e15, 72, 900e9, 50e9,   225e9, true},
  {"cpu",   64 * gib,  50e9,     0.4e12,  0,       0,     1,  10e9,  10e9,   10e9},
});
// clang-format on

}  // namespace

std::span<const hardware> known_hardware() {
  return table;
}

absl::StatusOr<hardware> find_hardware(std::string_view name) {
  auto plain = absl::StrReplaceAll(absl::AsciiStrToLower(std::string{name}), {{"-", ""}, {"_", ""}, {" ", ""}});
  // Other variants, such as PCIe cards, have other figures.
  absl::StrReplaceAll(
      {{"nvidia", ""}, {"sxm", ""}, {"sxm4", ""}, {"sxm5", ""}, {"80gb", ""}, {"141gb", ""}, {"gb200nvl72", "gb200"}},
      &plain);
  if (const auto* found = std::ranges::find(table, plain, &hardware::name); found != table.end())
    return *found;
  std::vector<std::string_view> names(table.size());
  std::ranges::transform(table, names.begin(), &hardware::name);
  return invalid("unknown gpu '{}'; expected one of {}", absl::CHexEscape(std::string{name}), fmt::join(names, ", "));
}

const hardware& generic_cpu() {
  return table.back();
}

}  // namespace dynamo
