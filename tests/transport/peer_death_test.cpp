#include <functional>
#include <map>

#include "support/environment.hpp"
#include "transport/peer_process.hpp"

namespace dynamo::test {
namespace {

using death = std::function<void(const peer_process& reader, const peer_process& source, peer_process& victim)>;

const std::map<std::string, death> deaths{
    {"before any read", [](auto&, auto&, auto& victim) { victim.kill(); }},
    {"idle",
     [](auto& reader, auto& source, auto& victim) {
       CHECK(reader.read(source));
       victim.kill();
     }},
    {"while connecting",
     [](auto& reader, auto& source, auto& victim) {
       source.freeze();
       reader.keep_reading(source);
       if (&victim == &source)
         source.thaw();
       victim.kill();
       if (&victim != &source)
         source.thaw();
     }},
    {"with a request unanswered",
     [](auto& reader, auto& source, auto& victim) {
       CHECK(reader.read(source));
       source.freeze();
       reader.keep_reading(source);
       victim.kill();
       if (&victim != &source)
         source.thaw();
     }},
    {"in mid-transfer",
     [](auto& reader, auto& source, auto& victim) {
       reader.keep_reading(source);
       CHECK(reader.read(source));
       victim.kill();
     }},
    {"after freezing in mid-transfer",
     [](auto& reader, auto& source, auto& victim) {
       reader.keep_reading(source);
       CHECK(reader.read(source));
       victim.freeze();
       (&victim == &source ? reader : source).holds();  // Gives the survivor a turn.
       victim.kill();
     }},
};

/// One process outlives a series of peers, and all the while shares reads with a bystander.
void outlive_peers(const std::string& transports, bool as_source) {
  CAPTURE(transports);
  const peer_process survivor{transports};
  const peer_process bystander{transports};
  const auto& steady_reader = as_source ? bystander : survivor;
  const auto& steady_source = as_source ? survivor : bystander;
  steady_reader.meet(steady_source);

  const auto round = [&] {
    for (const auto& [name, die] : deaths) {
      INFO("killed ", name);
      peer_process victim{transports};
      const auto& reader = as_source ? victim : survivor;
      const auto& source = as_source ? survivor : victim;
      reader.meet(source);
      die(reader, source, victim);
      REQUIRE(steady_reader.read(steady_source));
      survivor.forget(victim);
    }
    REQUIRE(survivor.comes_to_rest());
    return survivor.holds();
  };
  const auto first = round();
  const auto second = round();
  CHECK(second.descriptors == first.descriptors);
  CHECK(second.shared_mappings == first.shared_mappings);
  CHECK(second.heap_bytes < first.heap_bytes + (256 << 10));  // One channel takes megabytes.
}

}  // namespace

TEST_CASE("a source keeps nothing of readers that were killed, and goes on serving others") {
  for (const auto* transports : {"", "sysv,self", "tcp", "sysv,self,tcp"})
    outlive_peers(transports, /*as_source=*/true);
}

TEST_CASE("a reader keeps nothing of sources that were killed, and goes on reading from others") {
  for (const auto* transports : {"", "sysv,self", "tcp", "sysv,self,tcp"})
    outlive_peers(transports, /*as_source=*/false);
}

TEST_CASE("a source comes to rest after its reader has given up reads or forgotten it") {
  for (const std::string transports : {"", "sysv,self", "tcp", "sysv,self,tcp"}) {
    CAPTURE(transports);
    const peer_process source{transports};
    const peer_process reader{transports};
    for (int i = 0; i < 2; ++i) {
      reader.meet(source);
      reader.keep_reading(source);
      CHECK(reader.read(source));
      reader.abort_reads(source);
      CHECK(reader.read(source));
      reader.abort_reads(source);
      CHECK(source.comes_to_rest());
      CHECK(reader.comes_to_rest());

      CHECK(reader.read(source));
      source.freeze();
      reader.keep_reading(source);
      reader.abort_reads(source);
      source.thaw();
      CHECK(reader.read(source));
      CHECK(source.comes_to_rest());

      reader.keep_reading(source);
      CHECK(reader.read(source));
      source.forget(reader);
      reader.forget(source);
      CHECK(source.comes_to_rest());
    }
  }
}

}  // namespace dynamo::test
