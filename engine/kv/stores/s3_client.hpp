#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "engine/kv/transfer.hpp"

namespace dynamo {

struct s3_settings {
  std::string region;
  std::string access_key;  ///< Empty: requests are unsigned.
  std::string secret_key;
  std::string session_token;
  std::string ca_file;  ///< Empty for the system's authorities.
};

/// Errors name a variable, and never its value.
absl::StatusOr<s3_settings> s3_settings_from_environment(const std::string& region);

struct s3_request {
  enum class verb : std::uint8_t { head, get, put, remove };

  verb method = verb::get;
  std::string url;  ///< libcurl 7 signs it as it is, so a query must be sorted by name and escaped.

  /// What a PUT sends, or where a GET's answer goes. Without any, the answer comes as text.
  std::array<std::span<std::byte>, 2> parts;
};

struct s3_reply {
  std::size_t size = 0;  ///< Of what came for the `parts`. More than they hold if they were too small.
  std::string text;
};

/// Requests that are sent in order, several at once, until one fails.
struct s3_series {
  /// Each has connections of its own, so none waits for another.
  enum class lane : std::uint8_t { finds, reads, writes, upkeep };

  lane way = lane::reads;
  int count = 0;
  std::function<s3_request(int index)> make;
  std::function<absl::Status(int index, const s3_reply&)> check;  ///< For each that succeeds. Optional.

  /// Gets the number of leading requests that succeeded, once none is under way. kNotFound means no such object.
  block_medium::completion done;
};

/// Talks to an S3 server from one thread of its own, which runs every callback. Ending it drops what is unfinished.
class s3_client {
public:
  /// Requests under way in each lane.
  static constexpr int lane_width = 8;

  explicit s3_client(s3_settings settings);
  s3_client(const s3_client&) = delete;
  s3_client& operator=(const s3_client&) = delete;
  ~s3_client();

  /// Both may be called on any thread.
  void send(s3_series series);
  void post(std::function<void()> task);

private:
  class loop;
  std::unique_ptr<loop> loop_;
};

}  // namespace dynamo
