#include "actors/gateway/openai/info_routes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ctime>

#include "actors/gateway/openai/activity_json.hpp"

namespace dynamo::openai {
namespace {

const std::time_t program_start = std::time(nullptr);

std::string model_card(const visit& current, const std::string& name, std::uint32_t context_tokens) {
  auto card = fmt::format(R"({{"id":{},"object":"model","created":{},"owned_by":"dynamo")", quote(name), program_start);
  if (context_tokens > 0)
    card += fmt::format(R"(,"max_model_len":{})", context_tokens);
  if (current.stamp.reshape_error != nullptr)  // For Anthropic's clients, to whom this date means unknown.
    card += fmt::format(R"(,"type":"model","display_name":{},"created_at":"1970-01-01T00:00:00Z")", quote(name));
  return card += '}';
}

}  // namespace

void show_life(visit& current) {
  current.reply(json_response(R"({"status":"live"})"));
}

void show_health(visit& current) {
  const auto status = current.frontends->can_serve();
  current.reply(status.ok() ? json_response(R"({"status":"healthy"})") : error_response(503, message_of(status)));
}

void show_metrics(visit& current) {
  current.reply(
      {.headers = {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}}, .body = current.frontends->scrape()});
}

void show_activity(visit& current) {
  current.reply(json_response(describe_activity(*current.frontends)));
}

void show_models(visit& current) {
  const auto& others = current.frontends->catalog().media;
  if (!current.argument.empty()) {
    if (const auto found = current.frontends->find(current.argument); found.ok())
      current.reply(json_response(model_card(current, (*found)->name(), (*found)->context_tokens())));
    else if (std::ranges::count(others, current.argument, &media_model::name) > 0)
      current.reply(json_response(model_card(current, std::string{current.argument}, 0)));
    else
      current.reply(error_response(found.status()));
    return;
  }
  std::vector<std::string> cards;
  for (const auto& each : current.frontends->all())
    cards.push_back(model_card(current, each->name(), each->context_tokens()));
  for (const auto& each : others)
    cards.push_back(model_card(current, each.name, 0));
  current.reply(json_response(fmt::format(R"({{"object":"list","data":[{}]{}}})", fmt::join(cards, ","),
                                          current.stamp.reshape_error != nullptr ? R"(,"has_more":false)" : "")));
}

}  // namespace dynamo::openai
