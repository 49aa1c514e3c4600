#include "actors/gateway/openai/routes.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actors/gateway/anthropic/messages.hpp"
#include "actors/gateway/openai/embeddings_route.hpp"
#include "actors/gateway/openai/generate_route.hpp"
#include "actors/gateway/openai/info_routes.hpp"
#include "actors/gateway/openai/media_routes.hpp"
#include "actors/gateway/openai/static_routes.hpp"
#include "actors/gateway/openai/token_routes.hpp"
#include "base/task_thread.hpp"

namespace dynamo::openai {
namespace {

std::string_view method_of(const http::request& message) {
  return message.method == "HEAD" ? "GET" : std::string_view{message.method};
}

}  // namespace

routes::routes(bool loopback, scaler scale, count_reader wanted)
    : loopback_{loopback},
      graph_{loopback, std::move(scale), std::move(wanted)},
      table_{
          {"POST", "/v1/chat/completions", audience::clients, &create_chat},
          {"POST", "/v1/completions", audience::clients, &create_completion},
          {"POST", "/v1/responses", audience::clients, &create_response},
          {"POST", "/v1/messages", audience::clients, &create_message},
          {"POST", "/v1/messages/count_tokens", audience::clients, &count_message_tokens},
          {"POST", "/v1/embeddings", audience::clients, &create_embeddings},
          {"POST", "/tokenize", audience::clients, &tokenize},
          {"POST", "/detokenize", audience::clients, &detokenize},
          {"POST", "/v1/images/generations", audience::clients, &generate_images},
          {"POST", "/v1/videos", audience::clients, &create_video},
          {"GET", "/v1/videos", audience::clients, &list_videos},
          {"GET", "/v1/videos/", audience::clients, &show_video},
          {"DELETE", "/v1/videos/", audience::clients, &delete_video},
          {"GET", "/v1/models", audience::clients, &show_models},
          {"GET", "/v1/models/", audience::clients, &show_models},
          {"GET", "/v1/graph", audience::operators, [this](visit& current) { current.reply(graph_.show(current)); }},
          {"PATCH", "/v1/graph/nodes/", audience::operators,
           [this](visit& current) { current.reply(graph_.scale(current)); }},
          {"GET", "/v1/activity", audience::operators, &show_activity},
          {"GET", "/metrics", audience::scrapers, &show_metrics},
          {"GET", "/health", audience::anyone, &show_health},
          {"GET", "/live", audience::anyone, &show_life},
      },
      spare_thread_{std::make_shared<task_thread>()} {}

void routes::attach(std::shared_ptr<const frontend_set> frontends) {
  const std::scoped_lock lock{mutex_};
  frontends_.swap(frontends);
}

std::shared_ptr<const frontend_set> routes::attached() const {
  const std::scoped_lock lock{mutex_};
  return frontends_;
}

reply_stamp routes::stamp_for(const http::request& message, const frontend_set* frontends) const {
  reply_stamp stamp{.request_id = request_id_of(message).value_or(fresh_id("req"))};
  if (message.path.starts_with("/v1/messages") ||
      (message.path.starts_with("/v1/models") && !message.header("anthropic-version").empty()))
    stamp.reshape_error = &anthropic::reshape_error;
  if (frontends == nullptr)
    return stamp;
  stamp.overload_status = static_cast<int>(frontends->catalog().settings.overload_status());
  const auto is_for_clients = [&](const route& each) {
    return each.users == audience::clients && each.has_path(message.path);
  };
  if (!message.header("origin").empty() && std::ranges::any_of(table_, is_for_clients))
    stamp.allowed_origin = allowed_origin(frontends->catalog(), message);
  return stamp;
}

void routes::handle(http::request message, const std::shared_ptr<http::responder>& client) {
  visit current{std::move(message), client, attached(), spare_thread_};
  current.stamp = stamp_for(current.message, current.frontends.get());
  const std::string_view path = current.message.path;
  const auto found = std::ranges::find_if(
      table_, [&](const route& each) { return each.method == method_of(current.message) && each.has_path(path); });
  if (found == table_.end())
    return current.reply(answer_unrouted(current));
  if (!current.frontends && path != "/live")
    return current.reply(error_response(503, "the server is still loading its model"));
  if (current.frontends)
    if (const auto why =
            check_access(found->users, loopback_, current.frontends->catalog(), current.message, current.payer))
      return current.reply(error_response(why->status, why->message));
  current.argument = path.substr(found->path.size());
  found->answer(current);
}

http::response routes::answer_unrouted(const visit& current) const {
  const auto& path = current.message.path;
  const auto method = method_of(current.message);
  auto file = static_file(path);
  if (file && method == "GET")
    return *std::move(file);
  std::string allowed = file ? "GET" : "";
  for (const auto& each : table_)
    if (each.has_path(path))
      allowed.append(allowed.empty() ? "" : ", ").append(each.method);
  if (allowed.empty())
    return error_response(404, "there is no route " + excerpt(path));
  if (method == "OPTIONS" && !current.stamp.allowed_origin.empty())
    return preflight_reply(current.message, allowed);
  auto reply = error_response(405, fmt::format("{} takes {}, not {}", excerpt(path), allowed, method));
  reply.headers.emplace_back("Allow", allowed.find("GET") != std::string::npos ? allowed + ", HEAD" : allowed);
  return reply;
}

/// Only clients send large bodies, so a stranger cannot take up the memory for those.
std::optional<http::refusal> routes::screen(const http::request& so_far) const {
  const auto frontends = attached();
  std::shared_ptr<tenant> payer;
  return frontends ? check_access(audience::clients, loopback_, frontends->catalog(), so_far, payer) : std::nullopt;
}

http::response routes::describe(const http::refusal& why, const http::request& so_far) const {
  return stamp_for(so_far, attached().get()).apply(error_response(why.status, why.message));
}

}  // namespace dynamo::openai
