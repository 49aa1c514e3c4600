#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "actors/gateway/frontend/frontend_set.hpp"
#include "actors/gateway/http/responder.hpp"
#include "actors/gateway/openai/wire.hpp"

namespace dynamo::openai {

/// A request and what is needed to answer it.
struct visit {
  void reply(http::response whole) const { client->reply(stamp.apply(std::move(whole))); }

  http::request message;
  std::shared_ptr<http::responder> client;
  std::shared_ptr<const frontend_set> frontends;
  reply_stamp stamp;
  std::string_view argument;  ///< What follows a route's prefix in the path.
};

}  // namespace dynamo::openai
