#pragma once

#include <absl/strings/str_split.h>

#include <nlohmann/json.hpp>

#include "actors/gateway/openai/http_gateway.hpp"
#include "actors/gateway/scripted_dispatcher.hpp"
#include "actors/gateway/socket_client.hpp"
#include "support/captured_log.hpp"

namespace dynamo::test {

inline constexpr std::string_view chat_path = "/v1/chat/completions";
inline constexpr std::string_view completions_path = "/v1/completions";

/// A request for either route, with further `fields`. Of two equal keys the last counts.
inline std::string request_text(std::string_view path, std::string_view fields = "", std::string_view headers = "") {
  return post_text(
      path,
      fmt::format(R"({{"model":"org/tiny","messages":[{{"role":"user","content":"hi"}}],"prompt":"hi"{}{}}})",
                  fields.empty() ? "" : ",", fields),
      headers);
}

/// The frames of a stream, which must end with [DONE].
inline std::vector<json> frames_of(const std::string& body) {
  REQUIRE(body.ends_with("data: [DONE]\n\n"));
  std::vector<json> frames;
  for (const auto frame : absl::StrSplit(body, "\n\n", absl::SkipEmpty{}))
    if (frame != "data: [DONE]")
      frames.push_back(json::parse(frame.substr(6)));
  return frames;
}

inline std::string joined_content(const std::vector<json>& frames, int index = 0) {
  std::string text;
  for (const auto& frame : frames)
    for (const auto& choice : frame.at("choices"))
      text += choice.at("index") == index ? choice.at("delta").value("content", "") : "";
  return text;
}

/// Checks the status and OpenAI's shape.
inline json error_of(const http_reply& reply, int status) {
  REQUIRE_MESSAGE(reply.status == status, reply.body);
  CHECK(contains(reply.head, "Content-Type: application/json"));
  auto error = json::parse(reply.body).at("error");
  CHECK((error.at("message").is_string() && error.at("type").is_string() && error.at("code").is_string()));
  CHECK(error.contains("param"));
  return error;
}

inline bool says(const json& error, std::string_view part) {
  return contains(error.at("message").get<std::string>(), part);
}

/// The gateway over the model whose tokens are bytes.
struct served {
  explicit served(const pb::GatewaySettings& options = gateway_settings(), scaler scale = {})
      : gateway{must(http_gateway::listen(options, std::move(scale), [] { return replica_counts{}; }))} {
    reload(one_model_graph(options));
  }

  void reload(const pb::GraphSpec& spec) {
    frontends = frontends_of(spec, graph, frontends.get());
    gateway->attach(frontends);
  }

  json last_logged() const {
    REQUIRE_FALSE(log.lines().empty());
    return json::parse(log.lines().back()).at("fields");
  }

  /// Every sequence says this, a token at a time.
  void say(std::string_view bytes) {
    std::vector<pb::SequenceUpdate> updates(bytes.size());
    for (std::size_t i = 0; i < bytes.size(); ++i)
      updates[i] = tokens_of(bytes.substr(i, 1), i + 1 == bytes.size() ? pb::LENGTH : pb::UNFINISHED);
    graph.answer_with(updates);
  }

  socket_client connect() const { return socket_client{gateway->url()}; }
  http_reply ask(std::string_view request) const { return connect().ask(request); }

  socket_client begin(std::string_view fields) const {
    auto client = connect();
    client.send(request_text(chat_path, fields));
    return client;
  }

  json reply(std::string_view fields = "", std::string_view path = chat_path) const {
    const auto answer = ask(request_text(path, fields));
    REQUIRE_MESSAGE(answer.status == 200, answer.body);
    return json::parse(answer.body);
  }

  std::vector<json> stream(const std::string& fields = R"("n":1)", std::string_view path = chat_path) const {
    const auto answer = ask(request_text(path, R"("stream":true,)" + fields));
    REQUIRE_MESSAGE(contains(answer.head, "text/event-stream"), answer.body);
    return frames_of(answer.body);
  }

  /// Feeds sequence 0 until it is paused, and returns the number of bytes that took.
  std::size_t flood() {
    const auto update = tokens_of(std::string(4096, 'x'));
    std::size_t sent_bytes = 0;
    for (; !graph.is_paused(0) && !graph.is_cancelled(0); sent_bytes += 4096) {
      REQUIRE(sent_bytes < (32 << 20));
      graph.send(0, update);
    }
    return sent_bytes;
  }

  captured_log log;
  scripted_dispatcher graph;
  std::shared_ptr<const frontend_set> frontends;
  std::unique_ptr<http_gateway> gateway;
};

}  // namespace dynamo::test
