#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "base/status.hpp"

struct ssl_ctx_st;
struct ssl_st;

namespace dynamo::http {

/// The server's side of one connection. It works on bytes, and knows no socket.
class tls_session {
public:
  explicit tls_session(ssl_ctx_st& context);

  /// Appends what `received` completes to `plain`, and what the protocol answers to `wire`. False once the client has
  /// ended the session or broken it.
  bool open(std::string_view received, std::string& plain, std::string& wire);

  /// Appends to `wire`. With `is_last`, it ends the session.
  bool seal(std::string_view plain, bool is_last, std::string& wire);

private:
  void take_output(std::string& wire);

  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

/// A certificate chain and its key. It follows their files; if those turn bad, it stays as it was. Thread-safe.
class tls_identity {
public:
  static absl::StatusOr<std::shared_ptr<const tls_identity>> load(std::string certificate_file, std::string key_file);

  std::unique_ptr<tls_session> begin_session() const;

private:
  absl::Status read_files();

  std::string certificate_file_;
  std::string key_file_;
  mutable std::mutex mutex_;
  std::shared_ptr<ssl_ctx_st> context_;
  std::jthread watcher_;  // Last, so that it ends first.
};

}  // namespace dynamo::http
