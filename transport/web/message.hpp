#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "base/status.hpp"

namespace dynamo::web {

struct form_part {
  std::string name;
  std::string content;
  std::string file_name;  ///< These two are set for a file.
  std::string type;
};

/// Files that take the place of the system's authorities. Empty ones are not used.
struct tls_files {
  std::string authority;
  std::string certificate;
  std::string key;
  bool checks_name = true;
};

struct request {
  std::string method = "GET";
  std::string url;
  std::vector<std::string> headers;  ///< "Name: value", each on one line.
  std::string json_body;             ///< A request has this, a form, or neither.
  std::string json_type = "application/json";
  std::vector<form_part> form;                     ///< Sent as multipart/form-data.
  std::chrono::milliseconds timeout{0};            ///< For all of it. 0 is none.
  std::size_t max_bytes = std::size_t{64} << 20U;  ///< Of the reply that may wait to be read.
  tls_files tls;
};

/// A whole reply, or the next piece of one.
struct reply {
  absl::Status outcome;  ///< Of the exchange, whatever its HTTP status: kUnavailable or kDeadlineExceeded.
  int status = 0;
  std::string body;
  bool is_last = false;

  bool is_good() const { return outcome.ok() && status / 100 == 2; }
};

/// "HOST:PORT", with an IPv6 address in brackets.
inline std::string authority(const std::string& host, int port) {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

}  // namespace dynamo::web
