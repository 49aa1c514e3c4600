#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "actors/gateway/http/server.hpp"

namespace dynamo {

/// Answers /live and /health for a host, whatever nodes it runs. Thread-safe.
class probe_server final : public http::service {
public:
  static absl::StatusOr<std::shared_ptr<probe_server>> start(const std::string& host, std::uint16_t port);

  void set_ready(bool ready) { is_ready_ = ready; }

  void handle(http::request message, const std::shared_ptr<http::responder>& client) override;
  http::response describe(const http::refusal& why, const http::request& so_far) const override;

private:
  std::atomic<bool> is_ready_ = false;
  std::unique_ptr<http::server> transport_;
};

}  // namespace dynamo
