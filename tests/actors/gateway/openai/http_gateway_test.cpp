#include <cmath>
#include <random>

#include "actors/gateway/openai/call.hpp"
#include "actors/gateway/openai/served_api.hpp"
#include "actors/gateway/openai/wire.hpp"
#include "text/utf8.hpp"

namespace dynamo::test {
namespace {

pb::SequenceUpdate scored_tokens() {
  auto update = tokens_of("a\xC3\xA9", pb::LENGTH);
  for (auto& token : *update.mutable_tokens()) {
    token.set_logprob(-0.1F);
    for (const auto& [id, logprob] : {std::pair{token.id(), -0.1F}, {0xFF, -2.5F}, {'"', -INFINITY}}) {
      auto& other = *token.add_alternatives();
      other.set_token(id);
      other.set_logprob(logprob);
    }
  }
  return update;
}

}  // namespace

TEST_CASE("a chat reply has OpenAI's shape") {
  served api;
  api.say("hello");
  const auto reply = api.reply();
  CHECK(reply.at("id").get<std::string>().starts_with("chatcmpl-"));
  CHECK(reply.at("object") == "chat.completion");
  CHECK(reply.at("model") == "org/tiny");
  CHECK(
      reply.at("choices").dump() ==
      R"([{"index":0,"message":{"role":"assistant","content":"hello","refusal":null},"logprobs":null,"finish_reason":"length"}])");
  CHECK(reply.at("usage").dump() ==
        R"({"prompt_tokens":2,"completion_tokens":5,"total_tokens":7,"prompt_tokens_details":{"cached_tokens":0}})");
  CHECK_FALSE(reply.contains("nvext"));
  CHECK(api.graph.sequence(0).stop().max_tokens() == (1 << 20) - 2);
}

TEST_CASE("usage comes in one last chunk without choices, and only if asked for") {
  served api;
  api.say("abc");
  auto frames = api.stream(R"("stream_options":{"include_usage":true})");
  CHECK(frames.back().at("choices") == json::array());
  CHECK(frames.back().at("usage").at("total_tokens") == 5);
  frames.pop_back();
  for (const auto& frame : frames) {
    CHECK(frame.at("usage").is_null());
    CHECK(frame.at("object") == "chat.completion.chunk");
    CHECK(frame.at("id") == frames[0].at("id"));
    CHECK(frame.at("choices")[0].at("delta").contains("role") == (&frame == &frames.front()));
    CHECK(frame.at("choices")[0].at("finish_reason").is_null() == (&frame != &frames.back()));
  }
  CHECK_FALSE(api.stream().back().contains("usage"));
}

TEST_CASE("no part of a stop string, and no part of a character, reaches the client") {
  served api;
  api.say("😀 \xff E\"한\nEND!");
  const auto frames = api.stream(R"("stop":"END")");
  CHECK(frames[1].at("choices")[0].at("delta").at("content") == "😀");
  CHECK(joined_content(frames) == "😀 \uFFFD E\"한\n");
  CHECK(frames.back().at("choices")[0].at("finish_reason") == "stop");
  CHECK(api.reply(R"("stop":["END"])").at("choices")[0].at("message").at("content") == joined_content(frames));
}

TEST_CASE("any bytes are quoted as valid JSON on one line") {
  std::mt19937 random{11};
  for (int round = 0; round < 500; ++round) {
    std::string bytes = "\u2028";
    for (auto count = random() % 12; count > 0; --count)
      bytes += static_cast<char>(random());
    const auto quoted = openai::quote(bytes);
    CHECK(json::parse(quoted) == repair_utf8(bytes));
    CHECK_FALSE(contains(quoted, "\u2028"));
  }
}

TEST_CASE("several choices each have their own text and finish reason") {
  served api;
  auto client = api.begin(R"("n":3,"stream":true,"stream_options":{"include_usage":true})");
  api.graph.send(2, tokens_of("\xC3"));
  api.graph.send(0, tokens_of("a.", pb::STOP_TOKEN));
  api.graph.send(1, tokens_of("b", pb::EXHAUSTED));
  api.graph.send(2, tokens_of("\xA9", pb::LENGTH));
  const auto frames = frames_of(client.read_reply().body);
  CHECK(std::vector{joined_content(frames, 0), joined_content(frames, 1), joined_content(frames, 2)} ==
        std::vector<std::string>{"a", "b", "é"});
  for (std::size_t index = 0; index < 3; ++index) {
    CHECK(frames[index].at("choices")[0].at("index") == index);
    CHECK(frames[index].at("choices")[0].at("delta").at("role") == "assistant");
  }
  std::vector<json> finishes(3);
  for (const auto& frame : frames)
    for (const auto& choice : frame.at("choices"))
      finishes.at(choice.at("index")) = choice.at("finish_reason");
  CHECK(json(finishes).dump() == R"(["stop","stop","length"])");
  CHECK(frames.back().at("usage").at("prompt_tokens") == 2);
}

TEST_CASE("every logprob has its token, its bytes and a short finite number") {
  served api;
  api.graph.answer_with({scored_tokens()});
  const auto* fields = R"("logprobs":true,"top_logprobs":3)";
  const auto logprobs = api.reply(fields).at("choices")[0].at("logprobs");
  CHECK(api.graph.sequence(0).sampling().top_logprobs() == 3);
  REQUIRE(logprobs.at("content").size() == 3);
  CHECK(logprobs.at("content")[0] == json::parse(R"({"token":"a","logprob":-0.1,"bytes":[97],"top_logprobs":[
      {"token":"a","logprob":-0.1,"bytes":[97]}, {"token":"\ufffd","logprob":-2.5,"bytes":[255]},
      {"token":"\"","logprob":-9999,"bytes":[34]}]})"));
  CHECK(api.stream(fields)[1].at("choices")[0].at("logprobs") == logprobs);

  const auto legacy = api.reply(R"("logprobs":3)", completions_path).at("choices")[0].at("logprobs");
  CHECK(legacy.at("tokens").dump() == R"(["a","bytes:\\xc3","bytes:\\xa9"])");
  CHECK(legacy.at("token_logprobs").dump() == "[-0.1,-0.1,-0.1]");
  CHECK(legacy.at("top_logprobs")[0].dump() == R"({"a":-0.1,"bytes:\\xff":-2.5,"\"":-9999})");
  CHECK(legacy.at("text_offset").dump() == "[0,1,1]");
  CHECK(api.reply(R"("logprobs":0)", completions_path).at("choices")[0].at("logprobs").is_object());
}

TEST_CASE("completions take text, token ids or lists of either, and can echo them") {
  served api;
  api.say("!");
  const auto texts = [&](const std::string& fields) {
    const auto reply = api.reply(fields, completions_path);
    CHECK(reply.at("object") == "text_completion");
    std::string joined;
    for (const auto& choice : reply.at("choices"))
      joined += choice.at("index").dump() + choice.at("text").get<std::string>();
    return joined;
  };
  CHECK(texts(R"("prompt":"a")") == "0!");
  CHECK(texts(R"("prompt":[97,98],"echo":true)") == "0ab!");
  CHECK(texts(R"("prompt":["a","b"],"echo":true,"n":2)") == "0a!1a!2b!3b!");
  CHECK(texts(R"("prompt":[[97],[98]],"echo":true,"stop":"a")") == "0a!1b!");
  CHECK(api.stream(R"("echo":true)", completions_path)[0].at("choices")[0].at("text") == "hi!");
}

TEST_CASE("every sampling field reaches the sequence") {
  served api;
  api.say("a");
  api.reply(R"("temperature":0.5,"top_p":0.75,"top_k":7.0,"min_p":0.25,"frequency_penalty":1,"presence_penalty":-1,
      "repetition_penalty":1.5,"logit_bias":{"9":-100},"seed":-1,"max_tokens":3,"max_completion_tokens":1e1,
      "min_tokens":2,"stop_token_ids":[4],"nvext":{"cache_salt":"tenant"})");
  const auto& sent = api.graph.sequence(0);
  const auto& sampling = sent.sampling();
  CHECK(std::vector{sampling.temperature(), sampling.top_p(), sampling.min_p(), sampling.frequency_penalty(),
                    sampling.presence_penalty(), sampling.repetition_penalty(),
                    sampling.logit_bias().at(9)} == std::vector<float>{0.5, 0.75, 0.25, 1, -1, 1.5, -100});
  CHECK(std::vector{sampling.top_k(), sent.stop().max_tokens(), sent.stop().min_tokens()} == std::vector{7U, 10U, 2U});
  CHECK(sent.stop().stop_tokens(0) == 4);
  CHECK(sent.cache_salt() == "tenant");

  api.reply(R"("seed":18446744073709551615,"top_k":-1,"temperature":1,"nvext":{"greed_sampling":true})");
  CHECK(api.graph.sequence(1).sampling().seed() == sampling.seed());
  CHECK(api.graph.sequence(1).sampling().top_k() == 0);
  CHECK(api.graph.sequence(1).sampling().temperature() == 0);
}

TEST_CASE("nulls, unknown fields and features that are not in use change nothing") {
  served api;
  api.say("a");
  const auto sequence_for = [&](const std::string& fields) {
    api.reply(R"("seed":1)" + fields);
    auto sequence = api.graph.last_sequence();
    sequence.clear_id();
    sequence.clear_request_id();
    return sequence.SerializeAsString();
  };
  const auto plain = sequence_for("");
  for (const auto* field :
       {"model", "temperature", "top_p", "n", "stop", "logit_bias", "logprobs", "top_logprobs", "stream",
        "stream_options", "max_tokens", "tools", "tool_choice", "response_format", "nvext"})
    CHECK(sequence_for(fmt::format(R"(,"{}":null)", field)) == plain);
  for (const auto* fields : {R"(,"user":"u","novel":[1],"nvext":{"novel":1,"extra_fields":["novel"]})",
                             R"(,"tools":[],"tool_choice":"auto")", R"(,"tools":[{}],"tool_choice":"none")",
                             R"(,"response_format":{"type":"text"},"best_of":1)"})
    CHECK(sequence_for(fields) == plain);
}

TEST_CASE("a field that is wrong, or cannot be honoured, is refused by the name that the client used") {
  const served api;
  const auto refuses = [&](std::string_view path, const std::string& fields, const std::string& param) {
    const auto error = error_of(api.ask(request_text(path, R"("stream":true,)" + fields)), 400);
    CHECK(error.at("param").get<std::string>() == param);
    CHECK(says(error, "`" + param + "`"));
  };
  for (const std::string field : {R"("messages":[])",
                                  R"("messages":"hi")",
                                  R"("temperature":-1)",
                                  R"("temperature":"hot")",
                                  R"("max_tokens":1.5)",
                                  R"("max_tokens":1e30)",
                                  R"("max_completion_tokens":0)",
                                  R"("max_completion_tokens":2000000)",
                                  R"("stop":[1])",
                                  R"("logit_bias":{"a":1})",
                                  R"("stream":1)",
                                  R"("top_logprobs":2)",
                                  R"("model":7)",
                                  R"("nvext":[])",
                                  R"("tools":7)",
                                  R"("functions":[{}])",
                                  R"("tool_choice":"required")",
                                  R"("response_format":7)",
                                  R"("best_of":2)",
                                  R"("modalities":["audio"])"})
    refuses(chat_path, field, field.substr(1, field.find('"', 1) - 1));
  refuses(chat_path, R"("nvext":{"backend_instance_id":0})", "nvext.backend_instance_id");
  refuses(completions_path, R"("suffix":"a")", "suffix");
  refuses(completions_path, R"("echo":true,"logprobs":0)", "echo");
  refuses(completions_path, R"("logprobs":21)", "logprobs");
  refuses(completions_path, R"("prompt":null)", "prompt");
  refuses(completions_path, R"("prompt":[])", "prompt");
  refuses(completions_path, R"("prompt":[1,"a"])", "prompt");
}

TEST_CASE("every error has OpenAI's shape") {
  const served api;
  for (const auto& body :
       std::vector<std::string>{"", R"({"model":)", "[]", "{\"messages\":\"\xff\"}", std::string(100'000, '[')})
    error_of(api.ask(post_text(chat_path, body)), 400);
  const auto overflow = request_text(completions_path, R"("stream":true,"prompt":")" + std::string(1 << 20, 'a') + '"');
  CHECK(error_of(api.ask(overflow), 400).at("code") == "context_length_exceeded");
  CHECK(says(error_of(api.ask(request_text(chat_path, R"("model":"other")")), 404), "'other'"));
  error_of(api.ask(get_text("/v1/models/other")), 404);
  error_of(api.ask(get_text("/%ff%22")), 404);
  error_of(api.ask("nonsense\r\n\r\n"), 400);
  CHECK(says(error_of(api.ask("POST /v1/completions HTTP/1.1\r\nContent-Length: 5000000\r\n\r\n"), 413), "4MiB"));
  const auto wrong_method = api.ask(get_text(chat_path));
  error_of(wrong_method, 405);
  CHECK(contains(wrong_method.head, "Allow: POST\r\n"));
}

TEST_CASE("a body with too many values is refused before it is parsed, and text is not mistaken for values") {
  const auto parse = [](const std::string& body) {
    return openai::parse_call(endpoint::completions, &openai::read_completion, {.body = body}, 64).status();
  };
  const std::string commas(3 << 20, ',');
  CHECK(fails_with(parse("[" + commas), "limit of 2097152 JSON values"));
  CHECK(parse(R"({"prompt":"\")" + commas + "\"}").ok());
}

TEST_CASE("a body is JSON whatever its content type says") {
  served api;
  api.say("a");
  const auto body = R"({"prompt":")" + std::string(20'000, 'a') + "\"}";
  CHECK(api.ask(post_text(completions_path, body, "Content-Type: application/x-www-form-urlencoded\r\n")).status ==
        200);
  CHECK(api.ask(post_text(completions_path, "\xEF\xBB\xBF" + body + "\r\n")).status == 200);
}

TEST_CASE("the graph's refusal is an HTTP error even if a stream was asked for") {
  served api;
  using enum absl::StatusCode;
  for (const auto& [code, status] : {std::pair{kOutOfRange, 400},
                                     {kPermissionDenied, 403},
                                     {kResourceExhausted, 429},
                                     {kUnavailable, 503},
                                     {kInternal, 500}}) {
    api.graph.answer_with({failure_of(code, "no \"way\"")});
    const auto reply = api.ask(request_text(chat_path, R"("stream":true)"));
    CHECK(error_of(reply, status).at("message") == "no \"way\"");
    CHECK(contains(reply.head, "Retry-After: 1") == (status == 429 || status == 503));
  }
}

TEST_CASE("a failure in mid-stream is an error frame and then [DONE], and the connection lives on") {
  served api;
  auto client = api.begin(R"("stream":true)");
  api.graph.send(0, tokens_of("12345"));
  CHECK(client.read_head().status == 200);
  CHECK(contains(client.read_chunk(), "12345"));
  api.graph.send(0, failure_of(absl::StatusCode::kUnavailable, "the worker died"));
  const auto frames = frames_of(client.read_chunks());
  REQUIRE(frames.size() == 1);
  CHECK(frames[0].at("error").at("message") == "the worker died");
  CHECK(client.ask(get_text("/live")).status == 200);
}

TEST_CASE("a client that leaves at any moment cancels all its choices") {
  for (const auto* fields : {R"("n":2)", R"("n":2,"stream":true)"}) {
    for (const bool after_a_token : {false, true}) {
      served api;
      auto client = api.begin(fields);
      api.graph.send(1, tokens_of(after_a_token ? "a" : ""));
      client.close();
      CHECK((api.graph.gets_cancelled(0) && api.graph.gets_cancelled(1)));
    }
  }
}

TEST_CASE("requests that wait for tokens hold no thread") {
  served api;
  std::vector<socket_client> clients;
  for (std::size_t i = 0; i < 200; ++i) {
    clients.push_back(api.begin(i % 2 == 0 ? R"("stream":true)" : ""));
    api.graph.sequence(i);
  }
  for (auto i = clients.size(); i-- > 0;) {
    api.graph.send(i, tokens_of(fmt::format("<{}>", i), pb::LENGTH));
    CHECK(contains(clients[i].read_reply().body, fmt::format("<{}>", i)));
  }
}

TEST_CASE("a slow reader pauses its sequence until it has caught up, and loses nothing") {
  served api;
  auto client = api.begin(R"("stream":true)");
  const auto sent_bytes = api.flood();
  api.graph.send(0, tokens_of("."));
  client.read_head();
  std::string body;
  while (!contains(body.substr(body.size() - std::min<std::size_t>(body.size(), 100)), R"("content":".")"))
    body += client.read_chunk();
  CHECK(api.graph.gets_resumed(0));
  api.graph.send(0, tokens_of("", pb::EXHAUSTED));
  CHECK(joined_content(frames_of(body + client.read_chunks())).size() == sent_bytes + 1);
}

TEST_CASE("a reader that makes no progress is dropped") {
  auto options = gateway_settings();
  options.set_idle_timeout_ms(500);
  served api{options};
  const auto client = api.begin(R"("stream":true)");
  api.flood();
  api.graph.send(0, tokens_of(std::string(1 << 20, 'x')));  // More than the kernel can still take.
  CHECK(api.graph.gets_cancelled(0));
}

TEST_CASE("stopping delivers the last frames, and cancels what still runs") {
  served api;
  auto ended = api.begin(R"("stream":true)");
  api.graph.send(0, tokens_of("a"));
  auto running = api.begin("");
  api.graph.sequence(1);
  api.graph.send(0, failure_of(absl::StatusCode::kUnavailable, "shutting down"));
  api.gateway->stop();
  CHECK(api.graph.is_cancelled(1));
  api.gateway.reset();
  api.graph.send(1, tokens_of("late", pb::LENGTH));
  CHECK(frames_of(ended.read_reply().body).back().contains("error"));
  CHECK(running.read_rest().empty());
}

}  // namespace dynamo::test
