#include "media/fetcher.hpp"

#include <atomic>
#include <cstdlib>
#include <future>

#include "media/mock_site.hpp"

namespace dynamo::media {
namespace {

using namespace std::chrono_literals;
using test::eventually;
using test::fails_with;
using test::mock_site;
using test::must;

/// A fetcher, and a site that it is allowed.
struct fetching {
  fetching() {
    site.file("/image", "content");
    site.raw("/silent", "", mock_site::stalls);
  }

  absl::StatusOr<std::string> get(const std::string& url) {
    const auto promise = std::make_shared<std::promise<absl::StatusOr<std::string>>>();
    auto future = promise->get_future();
    const auto ticket = client.fetch(url, options, [promise](auto result) { promise->set_value(std::move(result)); });
    auto result = future.get();
    CHECK((result.ok() || result.status().code() == expected_code));
    return result;
  }

  bool fails(const std::string& url, std::string_view message) { return fails_with(get(url).status(), message); }

  absl::StatusCode expected_code = absl::StatusCode::kInvalidArgument;
  mock_site site;
  fetch_options options{.max_bytes = 1 << 20, .timeout = 60s, .allowed_hosts = {site.authority()}};
  fetcher client;
};

TEST_CASE_FIXTURE(fetching, "a file is fetched however its body is framed and its URL is written") {
  // A signature covers the query as it is written.
  const std::string signed_path = "/image?key=a%2Fb%2f&signature=c+d==";
  site.redirect("/signed", site.url(signed_path));
  for (const auto& path : {signed_path + "#part", std::string{"/signed"}}) {
    CHECK(must(get(site.url(path))) == "content");
    CHECK(site.last_request().starts_with("GET " + signed_path + " "));
  }
  CHECK(must(get(" HTTP://" + site.authority() + "/image\n")) == "content");
  site.file("/a%20b%20c", "spaced");
  CHECK(must(get(site.url("/a b%20c"))) == "spaced");
  site.raw("/chunked",
           "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
           "2\r\nab\r\n1\r\nc\r\n0\r\n\r\n");
  CHECK(must(get(site.url("/chunked"))) == "abc");
  site.raw("/old", "HTTP/1.0 200 OK\n\nto the end");
  CHECK(must(get(site.url("/old"))) == "to the end");
}

TEST_CASE_FIXTURE(fetching, "loopback is refused by default however it is spelt, and sees no connection") {
  // A connection that one request was allowed must not serve the next.
  CHECK(get(site.url("/image")).ok());
  options.allowed_hosts.clear();
  for (const char* host : {"127.0.0.1", "localhost", "2130706433", "0x7f.0.0.1", "127.1", "[::ffff:127.0.0.1]"})
    CHECK(fails("http://" + site.authority(host) + "/image", "has an address that is loopback, not public"));
  CHECK(site.connections() == 1);
}

TEST_CASE_FIXTURE(fetching, "an allowed site cannot redirect to a forbidden one") {
  mock_site forbidden;
  forbidden.file("/image", "secret");
  site.redirect("/first", "/second");
  site.redirect("/second", forbidden.url("/image"));
  CHECK(fails(site.url("/first"), "it is redirected to 127.0.0.1, which has an address that is loopback"));
  CHECK(forbidden.connections() == 0);
  options.allowed_hosts.push_back(forbidden.authority());
  CHECK(must(get(site.url("/first"))) == "secret");
}

TEST_CASE_FIXTURE(fetching, "an allowed name admits only the hops that use it") {
  options.allowed_hosts = {site.authority("LocalHost")};
  site.redirect("/by-address", site.url("/image"));
  CHECK(must(get("http://" + site.authority("localhost") + "/image")) == "content");
  CHECK(fails("http://" + site.authority("localhost") + "/by-address", "is not among the allowed hosts"));
  CHECK(site.connections() == 2);
}

TEST_CASE_FIXTURE(fetching, "redirects are followed, but not for ever") {
  int hops = 0;
  for (const int status : {301, 302, 303, 307, 308, 302}) {
    site.redirect(fmt::format("/a/{}", hops + 1), hops == 0 ? "../image" : std::to_string(hops), status);
    ++hops;
  }
  CHECK(must(get(site.url("/a/5"))) == "content");
  CHECK(fails(site.url("/a/6"), "redirected more than 5 times"));
}

TEST_CASE_FIXTURE(fetching, "only http and https are fetched, also after a redirect") {
  const test::scratch_folder folder;
  const auto path = folder.write("image.png", "local").string();
  for (const auto& url : {"file://" + path, "ftp://" + site.authority() + "/image", "gopher://" + site.authority()}) {
    CHECK(fails(url, "is not a valid http, https or data URL"));
    site.redirect("/away", url);
    CHECK(fails(site.url("/away"), "redirects to what is not an http or https URL"));
  }
  for (const auto& url :
       {std::string{}, path, site.authority() + "/image", site.url("/image\r\nX: 1"), site.url("/image") + '\0' + "x"})
    CHECK(fails(url, "is not a valid http, https or data URL"));
  CHECK(site.connections() == 3);
}

TEST_CASE_FIXTURE(fetching, "proxy variables are ignored") {
  const mock_site proxy;
  options.allowed_hosts.push_back(proxy.authority());
  const char* const names[] = {"http_proxy", "no_proxy", "NO_PROXY"};
  std::map<const char*, std::string> before;
  for (const char* name : names) {
    if (const char* value = std::getenv(name))
      before[name] = value;
    ::unsetenv(name);
  }
  ::setenv("http_proxy", proxy.url("").c_str(), 1);
  CHECK(get(site.url("/image")).ok());
  CHECK(proxy.connections() == 0);
  ::unsetenv("http_proxy");
  for (const auto& [name, value] : before)
    ::setenv(name, value.c_str(), 1);
}

TEST_CASE_FIXTURE(fetching, "bytes are capped while they are read") {
  site.file("/fits", std::string(1 << 20, 'x'));
  CHECK(must(get(site.url("/fits"))).size() == 1 << 20);
  site.raw("/declared", "HTTP/1.1 200 OK\r\nContent-Length: 1048577\r\n\r\n", mock_site::stalls);
  CHECK(fails(site.url("/declared"), "is larger than the limit of 1MiB"));
  site.raw("/endless", "HTTP/1.1 200 OK\r\n\r\n", mock_site::goes_on);
  CHECK(fails(site.url("/endless"), "is larger than the limit of 1MiB"));
  std::string headers = "HTTP/1.1 200 OK\r\n";
  for (int i = 0; i < 200; ++i)
    headers += "X: " + std::string(1000, 'x') + "\r\n";
  site.raw("/headers", headers, mock_site::stalls);
  CHECK(fails(site.url("/headers"), "more than 128KiB of headers"));
}

TEST_CASE_FIXTURE(fetching, "a stalled fetch times out, and holds up no other") {
  const auto other = client.fetch(site.url("/silent"), options, [](auto) {});
  CHECK(must(get(site.url("/image"))) == "content");
  options.timeout = 50ms;
  site.raw("/half", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", mock_site::stalls);
  CHECK(fails(site.url("/half"), "it timed out after 50 ms"));
}

TEST_CASE_FIXTURE(fetching, "errors name the cause and the host, and nothing else of the URL") {
  const test::reserved_port closed;
  const auto nobody = fmt::format("127.0.0.1:{}", closed.number);
  options.allowed_hosts.push_back(nobody);
  site.raw("/short", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf");
  site.raw("/nowhere", "HTTP/1.1 302 Found\r\n\r\n");
  site.raw("/other", "SSH-2.0-OpenSSH\r\n");
  const std::pair<std::string, std::string> cases[] = {
      {"http://me:secret@" + site.authority() + "/secret", "127.0.0.1 answered with HTTP status 404"},
      {site.url("/short"), "closed the connection before the end of the file"},
      {site.url("/nowhere"), "HTTP status 302"},
      {site.url("/other"), "does not answer in HTTP"},
      {"https://me:secret@" + site.authority() + "/image", "SSL connect error"},
      {"http://me:secret@" + nobody + "/", "127.0.0.1 cannot be connected to"},
  };
  for (const auto& [url, message] : cases) {
    const auto status = get(url + "?token=secret").status();
    CHECK(fails_with(status, message));
    CHECK(message_of(status).find("secret") == std::string::npos);
  }
}

TEST_CASE_FIXTURE(fetching, "credentials in a URL do not follow a redirect to another site") {
  mock_site other;
  other.file("/image", "content");
  options.allowed_hosts.push_back(other.authority());
  for (const auto& target : {other.url("/image"), "//" + other.authority() + "/image"}) {
    site.redirect("/away", target);
    CHECK(get("http://me:secret@" + site.authority() + "/away").ok());
    CHECK(site.last_request().find("Authorization") != std::string::npos);
    CHECK(other.last_request().find("Authorization") == std::string::npos);
  }
}

TEST_CASE_FIXTURE(fetching, "connections are bounded, and dropping a ticket frees one") {
  const auto completions = std::make_shared<std::atomic<int>>(0);
  std::vector<fetcher::ticket> tickets(fetcher::max_connections + 1);
  for (auto& ticket : tickets)
    ticket = client.fetch(site.url("/silent"), options, [completions](auto) { ++*completions; });
  REQUIRE(eventually([&] { return site.connections() >= fetcher::max_connections; }));
  options.timeout = 50ms;
  expected_code = absl::StatusCode::kResourceExhausted;
  CHECK(fails(site.url("/image"), "waiting behind other downloads"));
  CHECK(site.connections() == fetcher::max_connections);

  tickets.front().reset();
  CHECK(eventually([&] { return site.connections() == fetcher::max_connections + 1; }));
  tickets.clear();
  CHECK(eventually([&] { return site.closed_connections() == fetcher::max_connections + 1; }));
  CHECK(*completions == 0);
}

TEST_CASE_FIXTURE(fetching, "a ticket may outlive its fetcher, whose unfinished fetches get no completion") {
  bool completed = false;
  auto brief = std::make_unique<fetcher>();
  const auto ticket = brief->fetch(site.url("/silent"), options, [&](auto) { completed = true; });
  REQUIRE(eventually([&] { return site.connections() == 1; }));
  brief.reset();
  CHECK(eventually([&] { return site.closed_connections() == 1; }));
  CHECK(!completed);
}

}  // namespace
}  // namespace dynamo::media
