#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "actors/gateway/frontend/frontend_set.hpp"
#include "actors/gateway/http/responder.hpp"
#include "actors/gateway/openai/wire.hpp"

namespace dynamo {
class task_thread;
}

namespace dynamo::openai {

/// A request and what is needed to answer it.
struct visit {
  void reply(http::response whole) const { client->reply(stamp.apply(std::move(whole))); }

  int max_json_depth() const { return static_cast<int>(frontends->catalog().settings.max_json_depth()); }

  /// Counts the request against its key's rate.
  absl::Status admit() const;

  /// For a request that arrives now.
  request_origin origin(endpoint route) const;

  http::request message;
  std::shared_ptr<http::responder> client;
  std::shared_ptr<const frontend_set> frontends;
  std::weak_ptr<task_thread> spare_thread;  ///< For writing large replies, which must not hold the gateway actor up.
  reply_stamp stamp;
  std::shared_ptr<tenant> payer;  ///< Null if no API key is needed.
  std::string_view argument;      ///< What follows a route's prefix in the path.
};

/// Answers a visit later, from any thread.
struct later {
  explicit later(const visit& current) : client{current.client}, stamp{current.stamp} {}
  void operator()(http::response whole) const { client->reply(stamp.apply(std::move(whole))); }

  std::shared_ptr<http::responder> client;
  reply_stamp stamp;
};

}  // namespace dynamo::openai
