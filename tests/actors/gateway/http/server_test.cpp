#include "actors/gateway/http/server.hpp"

#include <absl/strings/escaping.h>
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/resource.h>

#include <deque>
#include <future>
#include <latch>
#include <random>
#include <set>

#include "actors/gateway/http/listener.hpp"
#include "actors/gateway/socket_client.hpp"

namespace dynamo::test {
namespace {

/// Answers with the method, the path and the body, except on the paths that tests give another meaning.
class mirror_server final : public http::service {
public:
  explicit mirror_server(const http::limits& bounds = {1000, std::chrono::minutes{1}},
                         const std::string& host = "127.0.0.1") {
    auto bound = must(http::listen_on(host, 0));
    url = bound.url;
    transport = must(http::server::start(std::move(bound.socket), bounds, *this));
  }

  void handle(http::request message, const std::shared_ptr<http::responder>& client) override {
    if (message.path == "/later") {
      deferred.set_value(client);
    } else if (message.path == "/busy") {
      unblock.wait();
      client->reply({});
    } else if (message.path == "/throw") {
      throw std::bad_alloc{};
    } else {
      client->reply({.body = fmt::format("{} {} {}", message.method, message.path, message.body)});
    }
  }

  http::response describe(const http::refusal& why, const http::request& /*so_far*/) const override {
    return {why.status, {}, why.message};
  }

  http_reply ask(std::string_view request) const { return socket_client{url}.ask(request); }

  std::string url;
  std::promise<std::shared_ptr<http::responder>> deferred;
  std::latch unblock{1};
  std::unique_ptr<http::server> transport;
};

constexpr std::string_view chunked_head = "POST /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";

}  // namespace

TEST_CASE("requests are read the same however their bytes are divided") {
  const auto text = post_text("/a%20b?x=1", "one", "X-Key: 100%41\r\n") + "\r\n" + std::string{chunked_head} +
                    "3;ext=1\r\ntwo\r\nA\r\n\r\n34567890\r\n0\r\nTrailer: x\r\n\r\nGET /lf HTTP/1.1\n\n";
  std::mt19937 random{7};
  for (int round = 0; round < 100; ++round) {
    std::vector<http::request> found;
    http::request_reader reader{100};
    for (std::string_view rest = text; !rest.empty();) {
      auto piece = rest.substr(0, 1 + random() % 40);
      rest.remove_prefix(piece.size());
      while (!piece.empty()) {
        reader.feed(piece);
        REQUIRE_FALSE(reader.refused());
        if (reader.complete())
          found.push_back(std::exchange(reader, http::request_reader{100}).result());
      }
    }
    REQUIRE(found.size() == 3);
    CHECK(found[0].path == "/a b");
    CHECK(found[0].header("x-key") == "100%41");
    CHECK(found[0].body == "one");
    CHECK(found[1].body == "two\r\n34567890");
    CHECK(found[2].path == "/lf");
  }
}

TEST_CASE("a damaged request never gives a body past the limit") {
  const auto whole = std::string{chunked_head} + "3\r\nabc\r\n5\r\ndefgh\r\n0\r\n\r\n";
  std::mt19937 random{8};
  for (int round = 0; round < 2000; ++round) {
    auto text = whole;
    for (int edit = 0; edit < 2; ++edit)
      text[random() % text.size()] = std::string_view{"\r\n: -9f\0%", 9}[random() % 9];
    http::request_reader reader{8};
    std::string_view input = text;
    reader.feed(input);
    CHECK(reader.result().body.size() <= 8);
    CHECK((input.empty() || reader.complete() || reader.refused()));
  }
}

TEST_CASE("a connection serves pipelined requests in order, after a stream too") {
  mirror_server server;
  socket_client client{server.url};
  client.send(get_text("/later") + post_text("/2", "b") + "HEAD /3 HTTP/1.1\r\n\r\n" +
              get_text("/4", "Connection: close\r\n"));
  const auto stream = server.deferred.get_future().get();
  stream->open_stream({.body = "a"});
  stream->write("b");
  stream->close_stream("c");
  CHECK(client.read_reply().body == "abc");
  CHECK(client.read_reply().body == "POST /2 b");
  CHECK(contains(client.read_head().head, "Content-Length: 8\r\n"));
  CHECK(client.read_reply().body == "GET /4 ");
  CHECK(client.read_rest().empty());
}

TEST_CASE("writes that queue up wake the server once and leave as one piece") {
  int wakes = 0;
  http::responder stream{[&] { ++wakes; }};
  stream.open_stream({});
  for (const auto* piece : {"a", "b", "c"})
    stream.write(piece);
  CHECK(wakes == 1);
  CHECK(stream.take().stream_data == "abc");
  stream.write("d");
  CHECK(wakes == 2);
}

TEST_CASE("a stream for an HTTP/1.0 client ends with the connection") {
  mirror_server server;
  socket_client client{server.url};
  client.send("GET /later HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  const auto stream = server.deferred.get_future().get();
  stream->open_stream({.body = "a"});
  stream->close_stream("b");
  CHECK(contains(client.read_head().head, "Connection: close"));
  CHECK(client.read_rest() == "ab");
}

TEST_CASE("Expect: 100-continue is answered before the body, or refused without it") {
  const mirror_server server;
  socket_client client{server.url};
  client.send("POST /e HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
  CHECK(client.read_head().status == 100);
  CHECK(client.ask("hi").body == "POST /e hi");
  CHECK(client.ask("POST /e HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1001\r\n\r\n").status == 413);
}

TEST_CASE("a body past the limit gets a 413 that names it, in every encoding") {
  const mirror_server server;
  CHECK(server.ask(post_text("/", std::string(1000, 'x'))).status == 200);
  const auto gzip = [](const char* hex) {
    return post_text("/", absl::HexStringToBytes(hex), "Content-Encoding: gzip\r\n");
  };
  CHECK(server.ask(gzip("1f8b0800000000000203cb48cdc9c9070086a6103605000000")).body == "POST / hello");
  CHECK(server.ask(gzip("00112233")).status == 400);

  for (const auto& request : {
           post_text("/", std::string(1001, 'x')),
           post_text("/", std::string(20 << 20, 'x')),  // Sent in full before the reply is read.
           std::string{"POST / HTTP/1.1\r\nContent-Length: 99999999999999999999999\r\n\r\n"},
           std::string{chunked_head} + "3e8\r\n" + std::string(1000, 'x') + "\r\n1\r\n",
           gzip("1f8b0800000000000203edc13101000000c2a0da8b6f0a3fa00000000080b70126f0db0088130000"),  // 5000 bytes.
       }) {
    const auto reply = server.ask(request);
    CHECK(reply.status == 413);
    CHECK(contains(reply.body, "limit of 1000B"));
  }
}

TEST_CASE("malformed HTTP is refused and the server carries on") {
  const mirror_server server;
  const std::vector<std::pair<std::string, int>> cases{
      {"hello\r\n\r\n", 400},
      {"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400},
      {post_text("/", "a", "Transfer-Encoding: chunked\r\n"), 400},
      {"POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n", 400},
      {std::string{chunked_head} + "zz\r\n", 400},
      {std::string{chunked_head} + "1\r\nab\r\n", 400},
      {get_text("/" + std::string(9000, 'a')), 414},
      {post_text("/", "a", "Content-Encoding: zstd\r\n"), 415},
      {"GET / HTTP/1.1\r\nX: " + std::string(70'000, 'a'), 431},
      {post_text("/throw", "a"), 500},
      {"POST / HTTP/1.1\r\n\r\n", 200},
  };
  for (const auto& [request, status] : cases)
    CHECK(server.ask(request).status == status);
}

TEST_CASE("slow senders and large bodies do not hold up a small request") {
  mirror_server server{{1 << 20, std::chrono::minutes{1}}};
  std::deque<socket_client> others;
  for (int i = 0; i < 100; ++i)
    others.emplace_back(server.url).send(i % 2 == 0 ? "POST / HT" : "POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nab");
  for (int i = 0; i < 6; ++i)
    others.emplace_back(server.url).send(post_text("/busy", std::string(1 << 20, 'x')));
  CHECK(server.ask(post_text("/quick", "a")).status == 200);
  server.unblock.count_down();
  CHECK(others.back().read_reply().status == 200);
}

TEST_CASE("large bodies in memory are bounded together") {
  constexpr std::size_t body_bytes = 2 * http::small_body_bytes;
  const mirror_server server{{body_bytes, std::chrono::minutes{1}}};
  const auto request = post_text("/", std::string(body_bytes, 'x'));
  std::deque<socket_client> clients;
  for (std::size_t i = 0; i <= http::max_full_bodies; ++i)
    clients.emplace_back(server.url).send(request.substr(0, request.size() - 1));

  auto refused = clients.end();
  while (refused == clients.end()) {
    REQUIRE(server.ask(post_text("/", "small")).status == 200);
    refused = std::ranges::find_if(clients, &socket_client::has_input);
  }
  CHECK(refused->read_reply().status == 429);
}

TEST_CASE("idle and stalled connections time out, and one that waits for its reply does not") {
  mirror_server server{{1000, std::chrono::milliseconds{300}}};
  socket_client waiting{server.url};
  waiting.send(get_text("/later"));
  socket_client idle{server.url};
  CHECK(server.ask("POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nab").status == 408);
  CHECK(idle.read_rest().empty());
  server.deferred.get_future().get()->reply({.body = "late"});
  CHECK(waiting.read_reply().body == "late");
}

TEST_CASE("a body that trickles in times out like one that has stalled") {
  const mirror_server server{{100'000, std::chrono::milliseconds{100}}};
  socket_client slow{server.url};
  slow.send("POST / HTTP/1.1\r\nContent-Length: 2000\r\n\r\n");
  for (int sent = 0; sent < 2000 && !slow.has_input(); ++sent) {
    slow.send("a");
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
  CHECK(slow.read_reply().status == 408);
}

TEST_CASE("slow large bodies that keep others out time out, although they grow") {
  const mirror_server server{{std::size_t{4} << 20U, std::chrono::milliseconds{500}}};
  const auto start = post_text("/", std::string(std::size_t{4} << 20U, 'x')).substr(0, 3'750'000);
  std::deque<socket_client> clients;
  for (std::size_t i = 0; i <= http::max_full_bodies; ++i)
    clients.emplace_back(server.url).send(start);
  std::multiset<int> statuses;
  for (int round = 0; round < 40 && !clients.empty(); ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds{100});
    while (!clients.empty() && clients.front().has_input()) {
      statuses.insert(clients.front().read_reply().status);
      clients.pop_front();
    }
    for (auto& client : clients)
      client.send(std::string(2 * http::min_body_progress_bytes, 'x'));
  }
  CHECK(statuses.count(408) >= http::max_full_bodies);
}

TEST_CASE("a server that runs out of descriptors makes room and serves again") {
  const mirror_server server;
  socket_client idle{server.url};
  REQUIRE(idle.ask(get_text("/")).status == 200);
  const unique_fd model{::open("/dev/null", O_RDONLY | O_CLOEXEC)};

  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_NOFILE, &usual) == 0);
  const auto restore = [](const rlimit* limit) { ::setrlimit(RLIMIT_NOFILE, limit); };
  const std::unique_ptr<const rlimit, decltype(restore)> guard{&usual};
  const rlimit tight{256, usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &tight) == 0);
  std::vector<unique_fd> fillers;
  while (unique_fd copy{::dup(model.get())})
    fillers.push_back(std::move(copy));
  fillers.pop_back();  // For the client's end alone.

  CHECK(server.ask(get_text("/")).status == 200);
  CHECK(idle.read_rest().empty());
}

TEST_CASE("stopping sends what is queued, and later writes are harmless") {
  mirror_server server;
  socket_client client{server.url};
  client.send(get_text("/later"));
  const auto stream = server.deferred.get_future().get();
  stream->open_stream({.body = "a"});
  stream->close_stream("b");
  server.transport.reset();
  stream->write("c");
  CHECK(client.read_reply().body == "ab");
  CHECK(client.read_rest().empty());
}

TEST_CASE("a port in use is one clear sentence") {
  const auto first = must(http::listen_on("localhost", 0));
  CHECK(first.loopback);
  const auto port = static_cast<std::uint32_t>(std::stoul(first.url.substr(first.url.rfind(':') + 1)));
  CHECK(fails_with(http::listen_on("127.0.0.1", port).status(),
                   fmt::format("cannot listen on 127.0.0.1:{}: the port is already in use", port)));
}

TEST_CASE("only loopback addresses count as loopback") {
  for (const auto* text : {"127.0.0.1", "127.9.9.9", "0.0.0.0", "192.0.2.1"}) {
    sockaddr_in address{.sin_family = AF_INET};
    ::inet_pton(AF_INET, text, &address.sin_addr);
    CHECK(http::is_loopback(reinterpret_cast<sockaddr&>(address)) == contains(text, "127."));
  }
  for (const auto& [text, expected] :
       {std::pair{"::1", true}, {"::ffff:127.0.0.1", true}, {"::", false}, {"::ffff:192.0.2.1", false}}) {
    sockaddr_in6 address{.sin6_family = AF_INET6};
    ::inet_pton(AF_INET6, text, &address.sin6_addr);
    CHECK(http::is_loopback(reinterpret_cast<sockaddr&>(address)) == expected);
  }
}

TEST_CASE("an IPv6 host is served") {
  const unique_fd probe{::socket(AF_INET6, SOCK_STREAM, 0)};
  const sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  if (::bind(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    MESSAGE("SKIPPED: this host has no IPv6 loopback");
    CHECK(fails_with(http::listen_on("::1", 0).status(), "cannot listen on [::1]:0"));
    return;
  }
  for (const auto* host : {"::1", "[::1]"}) {
    const mirror_server server{{1000, std::chrono::minutes{1}}, host};
    CHECK(server.url.starts_with("http://[::1]:"));
    CHECK(server.ask(get_text("/")).status == 200);
  }
}

}  // namespace dynamo::test
