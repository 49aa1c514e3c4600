#pragma once

#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace dynamo {

/// Plain values in a `bytes` field between ranks.
template <class T>
std::string as_raw(const std::vector<T>& values) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(values.data()), std::span{values}.size_bytes()};
}

template <class T>
std::vector<T> from_raw(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(values.data()), std::span{values}.size_bytes());
  return values;
}

}  // namespace dynamo
