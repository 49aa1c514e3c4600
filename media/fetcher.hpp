#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo::media {

struct fetch_options {
  std::uint64_t max_bytes = 0;
  std::chrono::milliseconds timeout{};     ///< For all of it, with any redirects.
  std::vector<std::string> allowed_hosts;  ///< Names, addresses and CIDR ranges to admit although they are not public.
};

/// Why this cannot be one of `allowed_hosts`.
absl::Status check_allowed_host(std::string_view entry);

bool is_data_url(std::string_view url);

/// Errors here and below are kInvalidArgument, and read on from "the image", as in "cannot be fetched: ...".
absl::StatusOr<std::string> read_data_url(std::string_view url, std::uint64_t max_bytes);

/// Fetches any number of http(s) URLs on one thread of its own. Thread-safe.
class fetcher {
public:
  /// Further fetches wait for their turn, which counts towards their timeout.
  static constexpr int max_connections = 64;

  using completion = std::function<void(absl::StatusOr<std::string>)>;

  /// Dropping its last copy abandons the fetch, whose completion may still be under way.
  using ticket = std::shared_ptr<void>;

  fetcher();
  fetcher(const fetcher&) = delete;
  fetcher& operator=(const fetcher&) = delete;
  /// Unfinished fetches get no completion.
  ~fetcher();

  /// Returns at once. `done` runs on the fetcher's thread, so it must not block.
  /// A fetch that times out after it has had to wait for a connection gets kResourceExhausted.
  [[nodiscard]] ticket fetch(std::string url, fetch_options options, completion done);

private:
  class loop;
  std::shared_ptr<loop> loop_;
};

}  // namespace dynamo::media
