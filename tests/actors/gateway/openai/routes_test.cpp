#include "actors/gateway/openai/served_api.hpp"
#include "transport/error.hpp"

namespace dynamo::test {
namespace {

std::string header_of(const http_reply& reply, const std::string& name) {
  const auto line = reply.head.find("\r\n" + name + ": ");
  if (line == std::string::npos)
    return "";
  const auto start = line + name.size() + 4;
  return reply.head.substr(start, reply.head.find('\r', start) - start);
}

pb::GraphSpec two_model_graph() {
  auto spec = one_model_graph();
  add_model(spec, "second", "decode2");
  return spec;
}

}  // namespace

TEST_CASE("each model is listed, and a request goes to the one that it names") {
  served api;
  api.reload(two_model_graph());
  api.say("a");
  const auto listed = json::parse(api.ask(get_text("/v1/models")).body).at("data");
  REQUIRE(listed.size() == 2);
  CHECK(json::parse(api.ask(get_text("/v1/models/second")).body) == listed[1]);
  CHECK(api.reply(R"("model":"second")").at("model") == "second");
  CHECK(api.graph.last_sequence().model() == "key of second");
  CHECK(api.reply(R"("model":null)").at("model") == "org/tiny");
  CHECK(api.graph.last_sequence().model() == "key of org/tiny");
  CHECK(
      says(error_of(api.ask(request_text(chat_path, R"("model":"third","n":"x")")), 404), "has 'org/tiny', 'second'"));

  api.graph.unserved = {"key of org/tiny"};
  CHECK(api.ask(get_text("/health")).status == 200);
  api.graph.unserved.insert("key of second");
  CHECK(says(error_of(api.ask(get_text("/health")), 503), "no worker has the key of org/tiny"));
}

TEST_CASE("a request outlives its model, and the next one meets the new settings") {
  served api;
  api.reload(two_model_graph());
  auto client = api.begin(R"("model":"second")");
  api.graph.send(0, tokens_of("\xC3"));
  auto options = gateway_settings();
  options.set_max_choices(1);
  api.reload(one_model_graph(options));
  api.graph.send(0, tokens_of("\xA9", pb::LENGTH));
  CHECK(contains(client.read_reply().body, R"("content":"é")"));
  error_of(api.ask(request_text(chat_path, R"("model":"second")")), 404);
  CHECK(says(error_of(api.ask(request_text(chat_path, R"("n":2)")), 400), "max_choices"));
}

TEST_CASE("a client's request id comes back, and reaches the sequence and the log") {
  served api;
  api.say("a");
  for (const std::string name : {"X-Request-Id", "x-dynamo-request-id"}) {
    const auto given = name + ": a \"b\" %0D\r\n";
    for (const auto& request :
         {request_text(chat_path, "", given), request_text(chat_path, R"("stream":true)", given),
          request_text(chat_path, R"("top_p":7)", given), post_text(chat_path, "{", given), get_text("/nothing", given),
          get_text("/live", given), "POST / HTTP/1.1\r\n" + given + "Content-Length: 5000000\r\n\r\n"})
      CHECK(header_of(api.ask(request), "X-Request-Id") == "a \"b\" %0D");
    CHECK(api.graph.last_sequence().request_id() == "a \"b\" %0D");
    CHECK(api.last_logged().at("request_id") == "a \"b\" %0D");
  }
  for (const auto& unfit : std::vector<std::string>{"", "a\x1b[2J", "a\rb", "é", std::string(129, 'a')}) {
    const auto reply = api.ask(request_text(chat_path, "", "X-Request-Id: " + unfit + "\r\n"));
    CHECK(header_of(reply, "X-Request-Id") == json::parse(reply.body).at("id").get<std::string>());
    CHECK(header_of(reply, "X-Request-Id") == api.graph.last_sequence().request_id());
  }
}

TEST_CASE("overload has the gateway's status and the graph's advice, also for a stream") {
  auto options = gateway_settings();
  options.set_overload_status(529);
  served api{options};
  const auto request = request_text(completions_path, R"("stream":true,"echo":true)");
  const auto check = [&](int status, const std::string& seconds) {
    const auto reply = api.ask(request);
    CHECK(error_of(reply, status).at("code") == (status == 529 ? "overloaded" : "unavailable"));
    CHECK(header_of(reply, "Retry-After") == seconds);
    CHECK(header_of(reply, "X-Request-Id").starts_with("cmpl-"));
  };
  pb::SequenceUpdate failed_over;
  failed_over.set_failovers(1);
  api.graph.answer_with({failed_over, failed_update(0, with_retry_after(absl::ResourceExhaustedError("full"), 7))});
  check(529, "7");
  api.graph.refuse_with(absl::ResourceExhaustedError("full"));
  check(529, "1");
  api.graph.refuse_with(with_retry_after(absl::UnavailableError("gone"), 3));
  check(503, "3");
}

TEST_CASE("the gateway is live at once, and healthy when the graph can serve") {
  scripted_dispatcher graph;
  const auto gateway = must(http_gateway::listen(gateway_settings(), {}, [] { return replica_counts{}; }));
  socket_client client{gateway->url()};
  CHECK(client.ask(get_text("/live")).body == R"({"status":"live"})");
  for (const auto& request : {get_text("/health"), get_text("/v1/models"), request_text(chat_path)})
    error_of(client.ask(request), 503);

  gateway->attach(frontends_of(one_model_graph(), graph));
  CHECK(client.ask(get_text("/health")).status == 200);
  const auto model = json::parse(client.ask(get_text("/v1/models")).body).at("data")[0];
  CHECK(model.at("id") == "org/tiny");
  CHECK(json::parse(client.ask(get_text("/v1/models/org%2Ftiny")).body) == model);
  CHECK(client.ask(get_text("/v1/graph")).status == 200);
  graph.unserved = {"key of org/tiny"};
  error_of(client.ask(get_text("/health")), 503);
}

}  // namespace dynamo::test
