#include "transport/certificates.hpp"

#include "base/files.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

namespace fs = std::filesystem;

TEST_CASE("certificates are three files, of which the key is private") {
  const scratch_folder scratch;
  const auto folder = scratch.path() / "new/certs";
  REQUIRE(make_certificates(folder).ok());
  CHECK(check_certificates(folder).ok());
  CHECK(std::distance(fs::directory_iterator{folder}, fs::directory_iterator{}) == 3);
  CHECK(fs::status(folder / key_file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  for (const auto* name : {authority_file, certificate_file})
    CHECK(must(read_text_file(folder / name, 1 << 20)).find("PRIVATE") == std::string::npos);
}

TEST_CASE("making certificates overwrites nothing, and leaves nothing when it fails") {
  const scratch_folder folder;
  const auto key = folder.write(key_file, "precious");
  CHECK(fails_with(make_certificates(folder.path()), "node.key exists"));
  CHECK(must(read_text_file(key, 100)) == "precious");
  CHECK(std::distance(fs::directory_iterator{folder.path()}, fs::directory_iterator{}) == 1);
  CHECK(fails_with(make_certificates(key / "below"), "cannot make the folder"));
}

TEST_CASE("a folder that would fail every handshake gets its cause") {
  const scratch_folder other;
  REQUIRE(make_certificates(other.path()).ok());
  const auto foreign = [&](const char* name) { return must(read_text_file(other.path() / name, 1 << 20)); };
  const std::vector<std::array<std::string, 3>> cases{
      {authority_file, foreign(authority_file), "node.pem is not valid for a server under ca.pem"},
      {key_file, foreign(key_file), "node.key is not the key of node.pem"},
      {authority_file, "", "ca.pem is not a PEM certificate"},
      {certificate_file, "garbage", "node.pem is not a usable PEM certificate"},
  };
  for (const auto& [name, content, error] : cases) {
    const scratch_folder folder;
    REQUIRE(make_certificates(folder.path()).ok());
    folder.write(name, content);
    CHECK(fails_with(check_certificates(folder.path()), error));
  }
}

}  // namespace dynamo::test
