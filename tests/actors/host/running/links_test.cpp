#include <netinet/in.h>
#include <sys/socket.h>

#include "actors/host/connector.hpp"
#include "actors/host/running/faulty_relay.hpp"
#include "actors/host/running/test_process.hpp"
#include "actors/host/runtime.hpp"
#include "support/captured_log.hpp"
#include "transport/certificates.hpp"
#include "transport/protocol.hpp"

namespace dynamo::test {
namespace {

pb::Network with_new_certificates(const std::filesystem::path& folder) {
  REQUIRE(make_certificates(folder) == absl::OkStatus());
  pb::Network network;
  network.set_certificates(folder);
  return network;
}

/// Replica 2 is in the younger process, which dials that of replica 1 through a relay.
struct linked_pair {
  explicit linked_pair(const pb::Network& network = {}) : older{network}, younger{network} {
    older.list();
    younger.list({at_port(older.entry, relay.port())});
    REQUIRE(eventually([&] { return first->members().has(2) && second->members().has(1); }));
  }

  test_process older;
  faulty_relay relay{static_cast<std::uint16_t>(older.entry.port())};
  test_process younger;
  std::shared_ptr<witness> first = older.start(1);
  std::shared_ptr<witness> second = younger.start(2);
};

/// A process that is linked to a real one, and sends it whatever parcels the test makes.
class scripted_peer {
public:
  static constexpr host::link_id link = 77;

  explicit scripted_peer(const pb::Process& target) {
    std::promise<std::shared_ptr<host::remote_board>> joined;
    const auto join = [&](host::connection made) {
      self_->post([&, shared = std::make_shared<host::connection>(std::move(made))] {
        actors_.join(link, std::move(shared->socket), std::move(shared->bytes),
                     [&](auto found) { joined.set_value(std::move(found)); });
      });
    };
    host::connector sockets{5,
                            {.make_wire = [](int socket, bool) { return host::make_plain_wire(socket); },
                             .greeted = join,
                             .dial_failed = [&](auto&&...) { joined.set_value(nullptr); }}};
    sockets.dial({link, target.id(), {target.host(), static_cast<std::uint16_t>(target.port())}});
    board = joined.get_future().get();
    DYNAMO_ASSERT(board != nullptr);
  }

  ~scripted_peer() {
    self_->close();
    actors_.await_actors();
  }

private:
  host::runtime actors_{{}, std::nullopt};
  std::shared_ptr<host::mailbox> self_ = actors_.spawn_switchboard([](auto&&...) {});

public:
  std::shared_ptr<host::remote_board> board;
};

pb::Parcel numbered_parcel(replica_id from, replica_id to, std::uint64_t number) {
  pb::Parcel parcel;
  parcel.set_link(scripted_peer::link);
  parcel.set_to(to);
  parcel.mutable_to_worker()->mutable_header()->set_from(from);
  parcel.mutable_to_worker()->set_cancel(number);
  return parcel;
}

}  // namespace

TEST_CASE("messages cross a link in order, between the sender's arrival and its leaving") {
  const scratch_folder folder;
  pb::Network network;
  SUBCASE("in plain") {}
  SUBCASE("with TLS") {
    network = with_new_certificates(folder.path());
  }
  linked_pair pair{network};
  pair.first->send(2, 1, 5000);
  const auto third = pair.younger.start(3);
  third->on_topology = [sent = false](node_context& context) mutable {
    if (!std::exchange(sent, true))
      send_number(context, 1, 1);
  };
  pair.younger.list();  // Nor does a link need the directory once it is made.
  REQUIRE(pair.first->comes_to(3, "+[1..1]"));
  third->send(1, 2, 5000);
  pair.younger.host->stop(3);
  CHECK(pair.first->comes_to(3, "+[1..5000]-"));
  CHECK(pair.second->comes_to(1, "+[1..5000]"));

  pair.second->send(1, 1, 10);
  pair.younger.host.reset();
  CHECK(pair.first->comes_to(2, "+[1..10]-"));
}

TEST_CASE("a message larger than a socket's buffers arrives whole over TLS") {
  const scratch_folder folder;
  const linked_pair pair{with_new_certificates(folder.path())};
  pair.second->run([](node_context& context) {
    tell<pb::ToWorker>(context, 1, [](auto& message) {
      message.mutable_kv_hello()->add_ways()->mutable_memory()->set_ucx_key(std::string(16 << 20, 'k'));
    });
    send_number(context, 1, 1);
  });
  CHECK(pair.first->comes_to(2, "+[0..1]"));
}

TEST_CASE("a state that one process is given reaches the other over the link") {
  linked_pair pair;
  pair.older.entry.mutable_replicas(0)->set_state(pb::Replica::DRAINING);
  pair.older.list();
  CHECK(eventually([&] { return pair.second->members().find(1)->state() == pb::Replica::DRAINING; }));
}

TEST_CASE("after a break, both ends see the other leave and come back") {
  linked_pair pair;
  SUBCASE("both see it") {
    pair.relay.cut();
  }
  SUBCASE("one sees only a new hello") {
    pair.relay.cut_dialler();
  }
  REQUIRE(pair.first->comes_to(2, "+-+"));
  REQUIRE(pair.second->comes_to(1, "+-+"));
  pair.first->send(2, 1, 10);
  pair.second->send(1, 1, 10);
  CHECK(pair.first->comes_to(2, "+-+[1..10]"));
  CHECK(pair.second->comes_to(1, "+-+[1..10]"));
}

TEST_CASE("a stream over a link that keeps breaking has gaps only where the sender left") {
  std::atomic<bool> streaming = true;
  std::uint64_t number = 0;
  std::function<void(node_context&)> stream = [&](node_context& context) {
    for (int burst = 0; burst < 20; ++burst)
      send_number(context, 1, ++number);
    if (streaming)
      context.post_after(std::chrono::milliseconds{1}, [&] { stream(context); });
  };
  linked_pair pair;
  pair.second->run(stream);
  for (int breaks = 0; breaks < 5; ++breaks) {
    REQUIRE(eventually([&] {
      const auto story = pair.first->story(2);
      return std::ranges::count(story, '-') == breaks && story.ends_with(']');
    }));
    breaks % 2 == 0 ? pair.relay.cut() : pair.relay.cut_dialler();
  }
  streaming = false;
  const auto story = pair.first->story(2);
  CAPTURE(story);
  CHECK(story.find("][") == std::string::npos);
  CHECK(story.find("-[") == std::string::npos);
}

TEST_CASE("a silent link times out, and is made again when the partition heals") {
  pb::Network network;
  network.set_link_timeout_ms(500);
  linked_pair pair{network};
  pair.relay.stall(true);
  REQUIRE(eventually([&] { return !pair.first->members().has(2) && !pair.second->members().has(1); }));
  CHECK(pair.second->members().proto().expected_size() == 1);
  pair.relay.stall(false);
  // Again and again, since a loaded machine can outlast so short a timeout.
  CHECK(eventually([&] {
    pair.second->send(1, 1, 1);
    return pair.first->story(2).ends_with("[1..1]");
  }));
}

TEST_CASE("a host ends although its peer reads nothing") {
  linked_pair pair;
  pair.relay.stall(true);
  pair.second->run([](node_context& context) {
    tell<pb::ToWorker>(context, 1, [](auto& message) {
      message.mutable_kv_hello()->add_ways()->mutable_memory()->set_ucx_key(std::string(32 << 20, 'k'));
    });
  });
  pair.younger.host.reset();
  CHECK(pair.second->destroyed.load());
  pair.relay.stall(false);
  CHECK(pair.first->comes_to(2, "+-"));
}

TEST_CASE("linking ends by itself when a listed peer cannot be reached") {
  const reserved_port closed;
  test_process absent;
  absent.start(1);
  test_process process;
  const auto seen = process.start(2);
  std::atomic<bool> was_linking = false;
  seen->on_topology = [&](node_context& context) { was_linking = was_linking || context.members().proto().linking(); };
  process.list({at_port(absent.entry, closed.number)});
  CHECK(eventually([&] { return was_linking && !seen->members().proto().linking(); }));
  process.host.reset();
}

TEST_CASE("another protocol is refused by name at either end") {
  const captured_log log;
  test_process process;
  const auto seen = process.start(1);
  const reserved_port port;
  REQUIRE(::listen(port.socket.get(), 1) == 0);
  pb::Hello hello;
  hello.set_protocol(protocol_version + 1);
  hello.set_process(5);
  hello.set_wanted(process.entry.id());
  hello.set_link(9);
  hello.set_address(fmt::format("127.0.0.1:{}", port.number));
  hello.add_nodes("prefill");
  const auto greet = [&](const unique_fd& socket, bool dialled) {
    const auto bytes = host::make_plain_wire(socket.get());
    CHECK(must(host::greeting{hello, dialled}.advance(*bytes))->protocol() == protocol_version);
    char byte = 0;
    CHECK(::recv(socket.get(), &byte, 1, 0) == 0);
  };

  SUBCASE("it dials us") {
    process.list();
    for (int attempt = 0; attempt < 3; ++attempt)
      greet(connect_to_loopback(process.entry.port()), true);
  }
  SUBCASE("we dial it") {
    auto entry = at_port(process.entry, port.number);
    entry.set_id(hello.process());
    entry.set_born_us(1);
    entry.mutable_replicas(0)->set_id(2);
    entry.mutable_replicas(0)->set_node("prefill");
    process.list({entry});
    greet(unique_fd{::accept(port.socket.get(), nullptr, nullptr)}, false);
  }
  CHECK(log.count(
            fmt::format("prefill at {} is refused: it speaks protocol version {}, and this process speaks version {}",
                        hello.address(), protocol_version + 1, protocol_version)) == 1);
  CHECK(seen->story(2).empty());
}

TEST_CASE("parcels that make no sense are dropped, and one that cannot be read breaks the link") {
  const captured_log log;
  test_process process;
  const auto seen = process.start(1);
  process.list();
  const scripted_peer peer{process.entry};
  pb::Parcel roster;
  roster.set_link(scripted_peer::link);
  roster.mutable_roster()->add_replicas()->set_id(2);
  auto& unknown = *roster.mutable_roster()->add_replicas();
  unknown.set_id(3);
  unknown.set_role(static_cast<pb::Role>(77));
  peer.board->introduce(roster.SerializeAsString());

  auto old_link = numbered_parcel(2, 1, 10);
  old_link.set_link(scripted_peer::link - 1);
  auto wrong_kind = numbered_parcel(2, 1, 20);
  wrong_kind.mutable_to_router()->mutable_header()->set_from(2);
  for (const auto& parcel : {old_link, wrong_kind, numbered_parcel(2, 9, 30), numbered_parcel(3, 1, 40),
                             numbered_parcel(1, 1, 50), numbered_parcel(2, 1, 1)})
    peer.board->send(parcel.SerializeAsString());
  peer.board->send(numbered_parcel(2, 1, 2).SerializeAsString() + "\xff");
  peer.board->send(numbered_parcel(2, 1, 3).SerializeAsString());
  CHECK(seen->comes_to(2, "+[1..1]-"));
  CHECK(seen->story(1) == "+");
  CHECK(seen->story(3).empty());
  CHECK(log.count("takes another kind") == 1);
}

TEST_CASE("peers with a foreign certificate or none are refused, and harm no other link") {
  const captured_log log;
  const scratch_folder folder;
  const auto ours = with_new_certificates(folder.path() / "ours");
  const auto foreign = with_new_certificates(folder.path() / "foreign");
  test_process older_plain;
  older_plain.start(3);
  older_plain.list();
  linked_pair pair{ours};
  test_process with_foreign{foreign};
  test_process with_none;
  test_process with_ours{ours};
  std::filesystem::remove_all(folder.path() / "ours");  // They have been read.
  with_foreign.start(4);
  with_none.start(5);
  const auto late = with_ours.start(6);
  with_foreign.list({pair.older.entry});
  with_none.list({pair.older.entry});
  with_ours.list({pair.older.entry, older_plain.entry});
  // Three that dial, and two that are dialled again and again from one address.
  REQUIRE(eventually([&] { return log.count("will keep trying") == 3; }));
  CHECK(log.count("a connection from 127.0.0.1 is refused") == 2);
  CHECK(log.count("check that both hosts have certificates") == 5);
  CHECK(log.count("certificate verify failed") == 1);
  CHECK(pair.first->comes_to(6, "+"));
  CHECK(pair.first->story(4) + pair.first->story(5) + late->story(3) == "");

  // A peer that vanishes leaves an error with OpenSSL, on the thread that serves the other links.
  pair.relay.cut();
  REQUIRE(pair.first->comes_to(2, "+-+"));
  late->send(1, 1, 10);
  CHECK(pair.first->comes_to(6, "+[1..10]"));
}

TEST_CASE("bad certificates and addresses are errors that name them") {
  const scratch_folder folder;
  auto network = with_new_certificates(folder.path());
  folder.write(key_file, "nonsense");
  CHECK(fails_with(actor_host::create(network).status(), "node.key is not the key"));
  std::filesystem::remove(folder.path() / authority_file);
  CHECK(fails_with(actor_host::create(network).status(), "ca.pem: No such file"));

  network.Clear();
  network.set_host("ff02::1");  // A multicast group, which is no address of ours.
  CHECK(fails_with(must(actor_host::create(network))->listen(), "cannot listen on ff02::1"));
}

TEST_CASE("a host listens on its own address alone") {
  pb::Network network;
  network.set_host("127.0.0.2");
  test_process older{network};
  const auto port = older.entry.port();
  REQUIRE(older.host->listen() == absl::OkStatus());
  CHECK(older.host->describe().port() == port);

  // Binding would fail if the host had taken the port on every address.
  const unique_fd beside{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK + 2)}};
  CHECK(::bind(beside.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);

  older.start(1);
  older.list();
  test_process younger;
  const auto seen = younger.start(2);
  younger.list({older.entry});
  CHECK(seen->comes_to(1, "+"));
}

}  // namespace dynamo::test
