#include "actors/host/connector.hpp"

#include <sys/socket.h>

#include <array>
#include <map>

#include "support/environment.hpp"
#include "support/loopback.hpp"

namespace dynamo::test {
namespace {

/// A listening connector, and what became of each link.
class station {
public:
  explicit station(host::process_id id)
      : sockets{id,
                {.make_wire = [](int socket, bool) { return host::make_plain_wire(socket); },
                 .greeted =
                     [this](host::connection made) {
                       std::array<char, 16> rest{};
                       const auto count = made.bytes->read(rest).value_or(0);
                       note(made.theirs.link(),
                            fmt::format("greeted {}{}", made.theirs.process(), std::string{rest.data(), count}));
                     },
                 .dial_failed = [this](host::link_id link, const std::string& cause) { note(link, cause); }}},
        address{must(sockets.listen("127.0.0.1"))} {}

  std::string outcome(host::link_id link) {
    const std::lock_guard lock{mutex_};
    return outcomes_[link];
  }

  std::string await(host::link_id link) {
    REQUIRE(eventually([&] { return !outcome(link).empty(); }));
    return outcome(link);
  }

private:
  void note(host::link_id link, const std::string& text) {
    const std::lock_guard lock{mutex_};
    outcomes_[link] = text;
  }

  std::mutex mutex_;
  std::map<host::link_id, std::string> outcomes_;

public:
  host::connector sockets;
  host::endpoint address;
};

void send_text(const unique_fd& socket, std::string_view text) {
  REQUIRE(::send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL) == std::ssize(text));
}

}  // namespace

TEST_CASE("a dial reaches only the process that it names") {
  station dialler{1};
  station other{2};
  dialler.sockets.dial({.link = 10, .process = 3, .address = other.address});
  CHECK(dialler.await(10) == "another process has that port now");
  dialler.sockets.dial({.link = 11, .process = 2, .address = other.address});
  CHECK(dialler.await(11) == "greeted 2");
  CHECK(other.await(11) == "greeted 1");
  CHECK(other.outcome(10).empty());
}

TEST_CASE("a silent peer holds up no other dial") {
  const reserved_port closed;
  const reserved_port silent;
  REQUIRE(::listen(silent.socket.get(), 1) == 0);
  station dialler{1};
  station other{2};
  const auto idler = connect_to_loopback(other.address.port);
  // One after another, these would outlast the test's patience.
  for (host::link_id link = 100; link < 140; ++link)
    dialler.sockets.dial({.link = link, .process = 3, .address = {"127.0.0.1", silent.number}});
  dialler.sockets.dial({.link = 10, .process = 2, .address = other.address});
  dialler.sockets.dial({.link = 11, .process = 4, .address = {"127.0.0.1", closed.number}});
  CHECK(dialler.await(10) == "greeted 2");
  CHECK(dialler.await(11) == "cannot connect: Connection refused");
  CHECK(dialler.await(100) == "it does not answer");
}

TEST_CASE("a hello may come in pieces, and what follows it is left unread") {
  station other{2};
  const auto socket = connect_to_loopback(other.address.port);
  // Spelt out, since no version may change it: protocol 9, from process 1, for process 2, link 10, an unknown field.
  send_text(socket, "DYN");
  send_text(socket, {"L\x00\x0a\x08\x09\x10\x01", 7});
  send_text(socket, "\x18\x02\x20\x0a\x78\x01 rest");
  CHECK(other.await(10) == "greeted 1 rest");
}

TEST_CASE("what is not a hello gets no answer") {
  station other{2};
  using namespace std::string_view_literals;
  for (const auto text : {"GET / HTTP/1.1\r\n\r\n"sv, "DYNL\x00\x02\xff\xff"sv, "DYNL\x00\x00"sv}) {
    const auto socket = connect_to_loopback(other.address.port);
    send_text(socket, text);
    char byte = 0;
    CHECK(::recv(socket.get(), &byte, 1, 0) <= 0);
  }
}

}  // namespace dynamo::test
