/// Pure functions: no address in this file is dialled.
#include <absl/strings/escaping.h>

#include <random>

#include "media/fetcher.hpp"
#include "media/fetching/address_rule.hpp"
#include "support/environment.hpp"

namespace dynamo::media {
namespace {

using test::fails_with;
using test::must;

ip_address address_of(std::string_view text) {
  const auto address = parse_address(text);
  REQUIRE(address.has_value());
  return *address;
}

TEST_CASE("addresses that are not public are known by their kind") {
  const std::pair<std::string, std::vector<std::string>> kinds[] = {
      {"loopback", {"127.0.0.1", "127.255.255.255", "::1", "::ffff:127.0.0.1", "64:ff9b::127.0.0.1", "2002:7f00:1::"}},
      {"private",
       {"10.0.0.0", "10.255.255.255", "172.16.0.0", "172.31.255.255", "192.168.1.1", "fc00::1", "fdff::1", "fec0::1",
        "::ffff:a00:1", "2002:c0a8:101::1"}},
      {"link-local", {"169.254.0.0", "169.254.255.255", "fe80::1", "febf::1", "64:ff9b::a9fe:1"}},
      {"carrier-grade NAT", {"100.64.0.0", "100.127.255.255"}},
      {"unspecified", {"0.0.0.0", "0.1.2.3", "::", "::ffff:0.0.0.0"}},
      {"multicast", {"224.0.0.1", "239.255.255.255", "ff02::1"}},
      {"reserved",
       {"240.0.0.1", "255.255.255.255", "192.0.0.8", "192.0.2.1", "198.19.0.1", "198.51.100.1", "203.0.113.1",
        "::127.0.0.1", "::ffff:0:127.0.0.1", "64:ff9b:1::1", "100::1", "2001::1", "2001:db8::1", "3fff::1", "4000::1"}},
      {"",
       {"1.0.0.0", "9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "126.255.255.255", "128.0.0.0",
        "169.253.255.255", "169.255.0.0", "172.15.255.255", "172.32.0.0", "192.169.0.0", "223.255.255.255",
        "2001:200::1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1", "2002:b00:1::"}},
  };
  const auto by_default = must(address_rule::make({}));
  for (const auto& [kind, addresses] : kinds)
    for (const auto& text : addresses) {
      INFO(std::string{text});
      CHECK(non_public_kind(address_of(text)) == kind);
      CHECK(by_default.admits("example.com", address_of(text), 80) == kind.empty());
    }
}

TEST_CASE("the allow-list admits what it names and no more") {
  const auto admits = [](const char* entry, const char* host, const char* address, std::uint16_t port = 80) {
    return must(address_rule::make({entry})).admits(host, address_of(address), port);
  };
  CHECK(admits("Images.Internal", "images.internal.", "10.0.0.1"));
  CHECK(!admits("images.internal", "a.images.internal", "10.0.0.1"));
  CHECK(!admits("images.internal", "images.internal.example.com", "10.0.0.1"));
  CHECK(admits("minio:9000", "minio", "10.0.0.1", 9000));
  CHECK(!admits("minio:9000", "minio", "10.0.0.1", 9001));
  CHECK(admits("10.0.0.1", "any", "10.0.0.1"));
  CHECK(!admits("10.0.0.1", "10.0.0.1", "10.0.0.2"));
  CHECK(admits("10.8.0.0/13:80", "any", "10.15.255.255"));
  CHECK(!admits("10.8.0.0/13:80", "any", "10.16.0.0"));
  CHECK(!admits("10.8.0.0/13:80", "any", "10.8.0.1", 81));
  CHECK(!admits("10.0.0.0/8", "any", "64:ff9b::10.0.0.1"));
  CHECK(admits("::1", "any", "::1"));
  CHECK(admits("[::1]", "any", "::1"));
  CHECK(!admits("[::1]:81", "any", "::1"));
  CHECK(admits("[fd00::/8]:80", "any", "fd12::1"));
  CHECK(!admits("fd00::/8", "any", "fc00::1"));
  CHECK(admits("0.0.0.0/0", "any", "127.0.0.1"));
  CHECK(!admits("0.0.0.0/0", "any", "::1"));
  CHECK(!admits("::/0", "any", "127.0.0.1"));
}

TEST_CASE("a malformed entry of the allow-list is refused") {
  for (const char* entry :
       {"",           ":80",         "*",      "*.internal", "http://host", "host/path", "host:", "host:0",
        "host:65536", "a b",         "a..b",   ".internal",  "10.0.0.256",  "10.1",      "8080",  "10.0.0.0/33",
        "10.0.0.0/",  "10.0.0.0/-1", "::/129", "[::1",       "[host]",      "[::1]:x",   "::1::"})
    CHECK(fails_with(check_allowed_host(entry), fmt::format("'{}' is not a host name", entry)));
}

TEST_CASE("data URLs are read as clients write them") {
  for (const char* url : {"data:image/png;base64,+/8gYQ==", "DATA:image/jpg;BASE64,+/8gYQ", "data:;base64,-_8gYQ",
                          " data:image/png;charset=utf-8; base64, +/8g\r\nYQ==\n",
                          "data:image/png;base64,%2B%2f8gYQ%3D%3D", "data:application/octet-stream,%FB%ff%20a"}) {
    CHECK(is_data_url(url));
    CHECK(must(read_data_url(url, 4)) == "\xFB\xFF a");
    CHECK(fails_with(read_data_url(url, 3).status(), "is larger than the limit of 3"));
  }
  CHECK(must(read_data_url("data:,5%zz%4", 99)) == "5%zz%4");
  CHECK(!is_data_url("http://host/data:"));
}

TEST_CASE("any bytes survive a data URL") {
  std::mt19937 random{1};
  std::string bytes;
  for (int size = 0; size < 100; ++size) {
    CHECK(must(read_data_url("data:;base64," + absl::Base64Escape(bytes), size)) == bytes);
    CHECK(must(read_data_url("data:;base64," + absl::WebSafeBase64Escape(bytes), -1)) == bytes);
    bytes += static_cast<char>(random());
  }
}

TEST_CASE("a malformed data URL is refused with its fault") {
  const auto reading = [](const char* url) { return read_data_url(url, 99).status(); };
  CHECK(fails_with(reading("data:image/png;base64"), "is not a data URL of the form"));
  CHECK(fails_with(reading("data:;base64,YW*j"), "not valid at character 3"));
  CHECK(fails_with(reading("data:;base64,YQ==YQ=="), "not valid at character 5"));
  CHECK(fails_with(reading("data:;base64,YWJjZ"), "cut short"));
  CHECK(fails_with(reading("data:;base64,b'YQ=='"), "Python's b'...'"));
}

}  // namespace
}  // namespace dynamo::media
