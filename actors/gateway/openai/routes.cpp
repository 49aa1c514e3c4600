#include "actors/gateway/openai/routes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "actors/gateway/openai/generate_route.hpp"
#include "actors/gateway/openai/media_routes.hpp"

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
    void (*answer_alone)(visit&) = nullptr;
  };
  static constexpr auto table = std::to_array<route>({
      {"POST", "/v1/chat/completions", &routes::chat},
      {"POST", "/v1/completions", &routes::complete},
      {"POST", "/v1/images/generations", nullptr, &generate_images},
      {"POST", "/v1/videos", nullptr, &create_video},
      {"GET", "/v1/videos", nullptr, &list_videos},
      {"GET", "/v1/videos/", nullptr, &show_video},
      {"DELETE", "/v1/videos/", nullptr, &delete_video},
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
  const route* found = nullptr;
  std::string allowed;
  for (const auto& entry : table) {
    if (entry.path.ends_with('/') ? !path.starts_with(entry.path) : path != entry.path)
      continue;
    found = entry.method == method ? &entry : found;
    allowed.append(allowed.empty() ? "" : ", ").append(entry.method);
  }
  if (allowed.empty()) {
    current.reply(error_response(404, "there is no route " + excerpt(path)));
  } else if (found == nullptr) {
    auto reply = error_response(405, fmt::format("{} takes {}, not {}", excerpt(path), allowed, method));
    reply.headers.emplace_back("Allow", allowed.find("GET") != std::string::npos ? allowed + ", HEAD" : allowed);
    current.reply(std::move(reply));
  } else if (!current.frontends && found->answer != &routes::live) {
    current.reply(error_response(503, "the server is still loading its model"));
  } else {
    current.argument = path.substr(found->path.size());
    found->answer != nullptr ? (this->*found->answer)(current) : found->answer_alone(current);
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

std::string routes::model_card(const std::string& name, std::uint32_t context_tokens) const {
  return fmt::format(R"({{"id":{},"object":"model","created":{},"owned_by":"dynamo"{}}})", quote(name),
                     created_seconds_, context_tokens > 0 ? fmt::format(R"(,"max_model_len":{})", context_tokens) : "");
}

void routes::show_models(visit& current) const {
  if (!current.argument.empty()) {
    if (const auto found = current.frontends->find(current.argument); found.ok())
      current.reply(json_response(model_card((*found)->name(), (*found)->context_tokens())));
    else if (const auto other = current.frontends->find_media(current.argument); other.ok())
      current.reply(json_response(model_card(other->name, 0)));
    else
      current.reply(error_response(found.status()));
    return;
  }
  std::vector<std::string> cards;
  for (const auto& each : current.frontends->all())
    cards.push_back(model_card(each->name(), each->context_tokens()));
  for (const auto& each : current.frontends->catalog().media)
    cards.push_back(model_card(each.name, 0));
  current.reply(json_response(fmt::format(R"({{"object":"list","data":[{}]}})", fmt::join(cards, ","))));
}

void routes::chat(visit& current) const {
  generate(current, endpoint::chat);
}

void routes::complete(visit& current) const {
  generate(current, endpoint::completions);
}

}  // namespace dynamo::openai
