#include "actors/gateway/openai/routes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "actors/gateway/openai/generate_route.hpp"

namespace dynamo::openai {
namespace {

reply_stamp stamp_for(const http::request& message, const frontend_set* frontends) {
  reply_stamp stamp{.request_id = request_id_of(message).value_or(fresh_id("req"))};
  if (frontends != nullptr)
    stamp.overload_status = static_cast<int>(frontends->catalog().settings.overload_status());
  return stamp;
}

}  // namespace

routes::routes(bool loopback, scaler scale, count_reader wanted)
    : graph_{loopback, std::move(scale), std::move(wanted)}, created_seconds_{std::time(nullptr)} {}

void routes::attach(std::shared_ptr<const frontend_set> frontends) {
  const std::scoped_lock lock{mutex_};
  frontends_.swap(frontends);
}

std::shared_ptr<const frontend_set> routes::attached() const {
  const std::scoped_lock lock{mutex_};
  return frontends_;
}

void routes::handle(http::request message, const std::shared_ptr<http::responder>& client) {
  struct route {
    std::string_view method;
    std::string_view path;  // One that ends in a slash is a prefix.
    void (routes::*answer)(visit&) const;
  };
  static constexpr auto table = std::to_array<route>({
      {"POST", "/v1/chat/completions", &routes::chat},
      {"POST", "/v1/completions", &routes::complete},
      {"GET", "/v1/models", &routes::show_models},
      {"GET", "/v1/models/", &routes::show_models},
      {"GET", "/v1/graph", &routes::show_graph},
      {"PATCH", "/v1/graph/nodes/", &routes::scale_node},
      {"GET", "/metrics", &routes::show_metrics},
      {"GET", "/health", &routes::health},
      {"GET", "/live", &routes::live},
  });

  visit current{std::move(message), client, attached()};
  current.stamp = stamp_for(current.message, current.frontends.get());
  const std::string_view path = current.message.path;
  const auto method = current.message.method == "HEAD" ? "GET" : std::string_view{current.message.method};
  const auto* found = std::ranges::find_if(table, [&](const route& entry) {
    return entry.path.ends_with('/') ? path.starts_with(entry.path) : path == entry.path;
  });
  if (found == table.end()) {
    current.reply(error_response(404, "there is no route " + excerpt(path)));
  } else if (found->method != method) {
    auto reply = error_response(405, fmt::format("{} takes {}, not {}", excerpt(path), found->method, method));
    reply.headers.emplace_back("Allow", found->method == "GET" ? "GET, HEAD" : found->method);
    current.reply(std::move(reply));
  } else if (!current.frontends && found->answer != &routes::live) {
    current.reply(error_response(503, "the server is still loading its model"));
  } else {
    current.argument = path.substr(found->path.size());
    (this->*found->answer)(current);
  }
}

http::response routes::describe(const http::refusal& why, const http::request& so_far) const {
  return stamp_for(so_far, attached().get()).apply(error_response(why.status, why.message));
}

void routes::live(visit& current) const {
  current.reply(json_response(R"({"status":"live"})"));
}

void routes::health(visit& current) const {
  const auto status = current.frontends->can_serve();
  current.reply(status.ok() ? json_response(R"({"status":"healthy"})") : error_response(503, message_of(status)));
}

void routes::show_metrics(visit& current) const {
  current.reply(
      {.headers = {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}}, .body = current.frontends->scrape()});
}

std::string routes::model_card(const frontend& text_side) const {
  return fmt::format(R"({{"id":{},"object":"model","created":{},"owned_by":"dynamo","max_model_len":{}}})",
                     quote(text_side.name()), created_seconds_, text_side.context_tokens());
}

void routes::show_models(visit& current) const {
  if (!current.argument.empty()) {
    const auto found = current.frontends->find(current.argument);
    current.reply(found.ok() ? json_response(model_card(**found)) : error_response(found.status()));
    return;
  }
  std::vector<std::string> cards;
  for (const auto& each : current.frontends->all())
    cards.push_back(model_card(*each));
  current.reply(json_response(fmt::format(R"({{"object":"list","data":[{}]}})", fmt::join(cards, ","))));
}

void routes::chat(visit& current) const {
  generate(current, endpoint::chat);
}

void routes::complete(visit& current) const {
  generate(current, endpoint::completions);
}

}  // namespace dynamo::openai
