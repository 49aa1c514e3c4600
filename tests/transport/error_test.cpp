#include "transport/error.hpp"

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("an error crosses processes whatever bytes its message holds") {
  const auto sent = absl::PermissionDeniedError("half a character: \xE2\x80");
  pb::SequenceUpdate received;
  REQUIRE(received.ParseFromString(failed_update(1, sent).SerializeAsString()));
  CHECK(from_proto(received.error()) == sent);
}

}  // namespace dynamo::test
