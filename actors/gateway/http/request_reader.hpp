#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "actors/gateway/http/message.hpp"

namespace dynamo::http {

/// The request line, the headers and any trailers together.
inline constexpr std::size_t max_head_bytes = std::size_t{64} << 10;

/// Gathers one request from bytes as they arrive. cpp-httplib's parser pulls from a blocking stream, so it is handed
/// the head only once that is whole, and a slow sender holds no thread.
class request_reader {
public:
  explicit request_reader(std::uint64_t max_body_bytes) : max_body_bytes_{max_body_bytes} {}

  /// Takes this request's bytes off the front of `input`, and leaves those of the next.
  void feed(std::string_view& input);

  bool started() const { return expecting_ != part::head || !head_.empty() || !line_.empty(); }
  bool past_head() const { return expecting_ != part::head; }
  bool complete() const { return expecting_ == part::nothing; }
  const std::optional<refusal>& refused() const { return refused_; }

  /// True once, if the client waits for "100 Continue" before it sends the body.
  bool take_continue() { return std::exchange(awaits_continue_, false); }

  // Known once the head is read.
  bool keep_alive() const { return keep_alive_; }
  bool understands_chunks() const { return understands_chunks_; }

  /// What has been read so far. The body is still compressed, if it was sent so.
  request& result() { return request_; }

private:
  enum class part : std::uint8_t { head, body, chunk_size, chunk_data, chunk_end, trailers, nothing };

  void read_data(std::string_view& input);
  void read_line(std::string_view& input);
  void on_line(std::string_view line);
  void on_head();
  void choose_framing();
  void expect_data(std::string_view size, int base, part next);

  std::uint64_t max_body_bytes_;
  part expecting_ = part::head;
  std::string line_;
  std::string head_;
  std::size_t head_bytes_ = 0;
  std::uint64_t missing_bytes_ = 0;  // Of the body or the chunk.
  bool keep_alive_ = false;
  bool understands_chunks_ = false;
  bool awaits_continue_ = false;
  request request_;
  std::optional<refusal> refused_;
};

/// Undoes the request's Content-Encoding, and gives up as soon as the result passes the limit.
std::optional<refusal> decompress_body(request& message, std::uint64_t max_body_bytes);

}  // namespace dynamo::http
