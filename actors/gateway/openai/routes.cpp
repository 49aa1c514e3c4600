#include "actors/gateway/openai/routes.hpp"

#include <absl/strings/match.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>

#include "actors/gateway/openai/http_gateway.hpp"
#include "actors/gateway/openai/reply_writer.hpp"
#include "actors/gateway/openai/wire.hpp"

namespace dynamo::openai {
namespace {

constexpr std::string_view model_path = "/v1/models/";

/// Lets a connection pause its request, and cancel it by going away.
class request_producer final : public http::producer {
public:
  explicit request_producer(request_handle handle) : handle_{std::move(handle)} {}
  void set_paused(bool paused) override { handle_.set_paused(paused); }

private:
  request_handle handle_;
};

std::string environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? "" : value;
}

/// Takes a time that depends on the length of `offered` alone. `key` is not empty.
bool is_same_key(std::string_view offered, std::string_view key) {
  auto difference = offered.size() ^ key.size();
  for (std::size_t i = 0; i < offered.size(); ++i)
    difference |= static_cast<unsigned char>(offered[i] ^ key[i % key.size()]);
  return difference == 0;
}

}  // namespace

routes::routes(bool loopback, scaler scale)
    : loopback_{loopback}, scale_{std::move(scale)}, created_seconds_{std::time(nullptr)} {}

void routes::attach(std::shared_ptr<const frontend_set> frontends) {
  const std::scoped_lock lock{mutex_};
  frontends_ = std::move(frontends);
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
      {"GET", "/v1/models", &routes::list_models},
      {"GET", model_path, &routes::show_model},
      {"GET", "/v1/graph", &routes::show_graph},
      {"GET", "/health", &routes::health},
      {"GET", "/live", &routes::live},
  });

  visit current{std::move(message), client, attached()};
  const std::string_view path = current.message.path;
  const auto method = current.message.method == "HEAD" ? "GET" : std::string_view{current.message.method};
  const auto* found = std::ranges::find_if(table, [&](const route& entry) {
    return entry.path.ends_with('/') ? path.starts_with(entry.path) : path == entry.path;
  });
  if (found == table.end()) {
    client->reply(error_response(404, "there is no route " + excerpt(path)));
  } else if (found->method != method) {
    auto reply = error_response(405, fmt::format("{} takes {}, not {}", excerpt(path), found->method, method));
    reply.headers.emplace_back("Allow", found->method == "GET" ? "GET, HEAD" : found->method);
    client->reply(std::move(reply));
  } else if (!current.frontends && found->answer != &routes::live) {
    client->reply(error_response(503, "the server is still loading its model"));
  } else {
    (this->*found->answer)(current);
  }
}

http::response routes::describe(const http::refusal& why) const {
  return error_response(why.status, why.message);
}

void routes::live(visit& current) const {
  current.client->reply(json_response(R"({"status":"live"})"));
}

void routes::health(visit& current) const {
  const auto status = current.frontends->can_serve();
  current.client->reply(status.ok() ? json_response(R"({"status":"healthy"})")
                                    : error_response(503, message_of(status)));
}

std::string routes::model_card(const frontend& text_side) const {
  return fmt::format(R"({{"id":{},"object":"model","created":{},"owned_by":"dynamo","max_model_len":{}}})",
                     quote(text_side.name()), created_seconds_, text_side.context_tokens());
}

void routes::list_models(visit& current) const {
  std::vector<std::string> cards;
  for (const auto& each : current.frontends->all())
    cards.push_back(model_card(*each));
  current.client->reply(json_response(fmt::format(R"({{"object":"list","data":[{}]}})", fmt::join(cards, ","))));
}

void routes::show_model(visit& current) const {
  const auto name = current.message.path.substr(model_path.size());
  if (name.empty()) {
    list_models(current);
    return;
  }
  const auto found = current.frontends->find(name);
  current.client->reply(found.ok() ? json_response(model_card(**found)) : error_response(found.status()));
}

std::optional<http::response> routes::refuse_non_admin(const visit& current) const {
  const auto& variable = current.frontends->catalog().settings.admin_key_env();
  const auto key = environment_variable(variable);
  if (loopback_)
    return std::nullopt;
  if (key.empty())
    return error_response(
        403,
        fmt::format(
            "beyond loopback this route needs an admin key: start the server with one in the environment variable {}",
            variable));
  constexpr std::string_view scheme = "Bearer ";
  const std::string offered{current.message.header("authorization")};
  if (absl::StartsWithIgnoreCase(offered, std::string{scheme}) && is_same_key(offered.substr(scheme.size()), key))
    return std::nullopt;
  auto reply = error_response(
      401,
      fmt::format("this route needs the header 'Authorization: Bearer KEY', with the key that the server has in {}",
                  variable));
  reply.headers.emplace_back("WWW-Authenticate", "Bearer");
  return reply;
}

void routes::show_graph(visit& current) const {
  if (auto refusal = refuse_non_admin(current))
    current.client->reply(*std::move(refusal));
  else
    current.client->reply(
        json_response(describe_graph(current.frontends->catalog().spec, current.frontends->topology())));
}

void routes::generate(visit& current, endpoint route) const {
  const arrival received{std::chrono::system_clock::now(), std::chrono::steady_clock::now()};
  auto parsed = parse_call(route, std::exchange(current.message.body, {}),
                           static_cast<int>(current.frontends->catalog().settings.max_json_depth()));
  if (!parsed.ok()) {
    current.client->reply(error_response(parsed.status()));
    return;
  }
  const auto text_side = current.frontends->find(parsed->model);
  if (!text_side.ok()) {
    current.client->reply(error_response(text_side.status()));
    return;
  }

  auto& request = parsed->request;
  request.id =
      fmt::format("{}-{:014x}{:014x}", route == endpoint::chat ? "chatcmpl" : "cmpl", random_id(), random_id());
  reply_writer writer{current.client, parsed->reply, request.id, (*text_side)->name(), received};
  auto handle = (*text_side)->submit(request, [reply = std::move(writer)](const text_event& event) mutable {
    reply.write(event, std::chrono::steady_clock::now());
  });
  if (handle.ok())
    current.client->follow(std::make_unique<request_producer>(*std::move(handle)));
  else
    current.client->reply(error_response(parsed->names.respell(handle.status())));
}

}  // namespace dynamo::openai
