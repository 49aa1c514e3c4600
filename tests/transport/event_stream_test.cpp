#include "transport/web/event_stream.hpp"

#include <random>

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("any split of an event stream gives the same events") {
  const std::string_view whole =
      ": ping\n\ndata: {\"a\":1}\r\n\r\nevent: x\nid: 7\ndata:two\ndata:  lines\n\ndata: cut";
  std::mt19937 random{1};
  for (int round = 0; round < 200; ++round) {
    web::event_stream stream;
    std::vector<std::string> events;
    for (auto rest = whole; !rest.empty();) {
      const auto piece = rest.substr(0, 1 + random() % 12);
      rest.remove_prefix(piece.size());
      for (auto& event : must(stream.feed(piece)))
        events.push_back(std::move(event));
    }
    REQUIRE(events == std::vector<std::string>{"{\"a\":1}", "two\n lines"});
  }
  CHECK(fails_with(web::event_stream{}.feed("<html>\n").status(), "something else"));
}

}  // namespace dynamo::test
