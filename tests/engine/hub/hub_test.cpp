#include "engine/hub/hub.hpp"

#include <cstdlib>
#include <future>
#include <random>
#include <set>

#include "base/files.hpp"
#include "engine/hub/settings.hpp"
#include "mock_hub.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using strings = std::vector<std::string>;

/// Sets environment variables, or unsets those with a null value, for its own lifetime.
class scoped_variables {
public:
  scoped_variables(std::initializer_list<std::pair<const char*, const char*>> variables) {
    for (const auto& [name, value] : variables) {
      const char* old = std::getenv(name);
      saved_[name] = old != nullptr ? std::optional<std::string>{old} : std::nullopt;
      set(name, value);
    }
  }
  ~scoped_variables() {
    for (const auto& [name, value] : saved_)
      set(name.c_str(), value ? value->c_str() : nullptr);
  }

private:
  static void set(const char* name, const char* value) {
    value != nullptr ? ::setenv(name, value, 1) : ::unsetenv(name);
  }

  std::map<std::string, std::optional<std::string>> saved_;
};

std::string random_bytes(std::size_t size, unsigned seed) {
  std::mt19937 random{seed};
  std::string bytes(size, '\0');
  for (auto& byte : bytes)
    byte = static_cast<char>(random());
  return bytes;
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator{folder})
    names.insert(entry.path().filename());
  return names;
}

std::string content_of(const fs::path& file) {
  return must(read_text_file(file, 1 << 20));
}

struct hub_fixture {
  scoped_variables direct{{"no_proxy", "*"}};
  scratch_folder scratch;
  mock_hub server;
  hub::settings options{.cache = scratch.path() / "hub", .endpoint = server.url(), .retry_pause = 0ms};
  fs::path repository = options.cache / "models--acme--tiny";
  fs::path snapshot = repository / "snapshots" / server.commit;
  std::string weights = random_bytes(100'000, 1);

  hub_fixture() {
    server.files = {{"config.json", "{}"},
                    {"tokenizer.json", "{ }"},
                    {"chat_template.jinja", "{{ messages }}"},
                    {"model.safetensors", weights},
                    {"consolidated.safetensors", "twin"},
                    {"README.md", "hello"}};
  }

  absl::StatusOr<model_source> resolve(const std::string& name = "acme/tiny") const {
    return resolve_model(name, model_parts::everything, options);
  }

  bool resolves_to_right_weights() const { return content_of(must(resolve()).folder / "model.safetensors") == weights; }

  /// The Range header of each request for the weights' bytes since the last call.
  strings storage_ranges() {
    strings ranges;
    for (const auto& request : server.take_requests())
      if (request.at_storage)
        ranges.push_back(request.range);
    return ranges;
  }

  void leave_partial_weights(const std::string& content) const {
    scratch.write("hub/models--acme--tiny/blobs/" + sha256_hex(weights) + ".incomplete", content);
  }

  /// As another tool would, with no record of the files that the model lacks.
  void leave_snapshot(const strings& files) const {
    scratch.write("hub/models--acme--tiny/refs/main", server.commit);
    for (const auto& file : files)
      scratch.write(snapshot.string() + "/" + file, server.files.at(file));
  }

  void answer_all(int status, const httplib::Headers& headers = {}) {
    server.intercept = [=](const auto& /*request*/, httplib::Response& response) {
      response.status = status;
      response.headers = headers;
      return true;
    };
  }

  void shard_weights(const std::string& second_shard) {
    server.files.erase("model.safetensors");
    server.files["one.safetensors"] = "first";
    server.files["two.safetensors"] = "second";
    server.files["model.safetensors.index.json"] =
        R"({"weight_map": {"a": "one.safetensors", "b": "one.safetensors", "c": )" + second_shard + "}}";
  }
};

}  // namespace

TEST_SUITE_BEGIN("hub");

TEST_CASE_FIXTURE(hub_fixture, "a folder is used as it is, and a bad path or name is never sent to the hub") {
  const auto folder = scratch.write("my model@2/config.json", "{}").parent_path();
  CHECK(must(resolve(folder)).folder == folder);
  CHECK(must(resolve(folder)).revision.empty());
  const scoped_variables home{{"HOME", scratch.path().c_str()}};
  CHECK(must(resolve("~/my model@2")).folder == folder);

  CHECK(fails_with(resolve(folder / "config.json").status(), "is a file"));
  CHECK(fails_with(resolve(scratch.write("m.gguf", "GGUF")).status(), "GGUF is not supported"));
  for (const auto* name : {"/no/such", "./tiny", "../tiny", "~/tiny", "a/b/c", "acme/tiny/", "acme/tiny.gguf"})
    CHECK(fails_with(resolve(name).status(), "does not exist"));
  for (const auto* name : {"", "acme/ti ny", "acme/..", "acme--tiny", "acme/tiny?x", "acme/tiny@", "acme/tiny@../../x",
                           "acme/tiny@/x", "acme/tiny\r\nX: y", "https://huggingface.co/acme/tiny"})
    CHECK(fails_with(resolve(name).status(), "neither a folder nor a hub name"));
  CHECK(server.take_requests().empty());
}

TEST_CASE_FIXTURE(hub_fixture, "a text encoder comes with its pooling, and without other copies of its weights") {
  server.files["config.json"] = R"({"model_type": "bert"})";
  server.files["modules.json"] = R"([{"type": "x.Pooling", "path": ".."}, {"type": "x.Pooling", "path": "1_Pooling"}])";
  server.files["1_Pooling/config.json"] = R"({"pooling_mode": "cls"})";
  server.files["sentence_bert_config.json"] = R"({"max_seq_length": 8})";
  server.files["pytorch_model.bin"] = "twin";
  SUBCASE("into an empty cache") {}
  SUBCASE("into a snapshot that transformers left") {
    leave_snapshot({"config.json", "tokenizer.json", "model.safetensors"});
  }
  const auto folder = must(resolve()).folder;
  CHECK(names_in(folder) == std::set<std::string>{"1_Pooling", "chat_template.jinja", "config.json",
                                                  "model.safetensors", "modules.json", "sentence_bert_config.json",
                                                  "tokenizer.json"});
  CHECK(content_of(folder / "1_Pooling/config.json") == server.files["1_Pooling/config.json"]);
  server.take_requests();
  must(resolve());
  CHECK(server.take_requests().empty());
}

TEST_CASE_FIXTURE(hub_fixture,
                  "a download fills the standard layout with the needed files, and is then used as it is") {
  SUBCASE("from the hub") {}
  SUBCASE("from a mirror") {
    server.plain = true;
  }
  const auto model = must(resolve());
  CHECK(model.folder == snapshot);
  CHECK(model.revision == server.commit);
  CHECK(names_in(snapshot) ==
        std::set<std::string>{"chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"});
  for (const auto& file : names_in(snapshot))
    CHECK((content_of(snapshot / file) == server.files.at(file)));
  CHECK(fs::read_symlink(snapshot / "model.safetensors") == "../../blobs/" + sha256_hex(weights));
  CHECK(names_in(repository / "blobs").size() == 4);
  CHECK(content_of(repository / "refs/main") == server.commit);
  CHECK(server.take_requests().back().file == "model.safetensors");

  CHECK(must(resolve()).folder == snapshot);
  CHECK(must(resolve("acme/tiny@" + server.commit)).folder == snapshot);
  CHECK(server.take_requests().empty());
}

TEST_CASE_FIXTURE(hub_fixture, "text_only takes no weights, and they are added later from the same commit") {
  must(resolve_model("acme/tiny", model_parts::text_only, options));
  CHECK_FALSE(fs::exists(snapshot / "model.safetensors"));
  server.take_requests();
  must(resolve_model("acme/tiny", model_parts::text_only, options));
  CHECK(server.take_requests().empty());

  SUBCASE("while the hub has that commit") {
    server.branch = "renamed";
  }
  SUBCASE("or from the new one if history was rewritten") {
    server.commit = std::string(40, 'b');
  }
  CHECK(resolves_to_right_weights());
  CHECK(must(resolve()).revision == server.commit);
}

TEST_CASE_FIXTURE(hub_fixture, "config_only takes one file, and the rest can follow") {
  must(resolve_model("acme/tiny", model_parts::config_only, options));
  CHECK(fs::exists(snapshot / "config.json"));
  CHECK(std::distance(fs::directory_iterator{snapshot}, {}) == 1);
  server.take_requests();
  must(resolve_model("acme/tiny", model_parts::config_only, options));
  CHECK(server.take_requests().empty());
  CHECK(resolves_to_right_weights());
  CHECK(fs::exists(snapshot / "tokenizer.json"));
}

TEST_CASE_FIXTURE(hub_fixture, "image settings are asked for only if the model has a vision tower") {
  server.files["preprocessor_config.json"] = "{  }";
  SUBCASE("a text model") {
    CHECK(!fs::exists(must(resolve()).folder / "preprocessor_config.json"));
  }
  SUBCASE("a vision model") {
    server.files["config.json"] = R"({"vision_config": {}})";
    CHECK(fs::remove(must(resolve()).folder / "preprocessor_config.json"));
    CHECK(content_of(must(resolve()).folder / "preprocessor_config.json") == "{  }");
  }
  server.take_requests();
  CHECK(resolves_to_right_weights());
  CHECK(server.take_requests().empty());
}

TEST_CASE_FIXTURE(hub_fixture, "a revision may hold slashes") {
  server.branch = "refs/pr/7";
  CHECK(must(resolve("acme/tiny@refs/pr/7")).revision == server.commit);
  CHECK(content_of(repository / "refs/refs/pr/7") == server.commit);
  CHECK(fails_with(resolve("acme/tiny@v9").status(), "has no revision v9"));
}

TEST_CASE_FIXTURE(hub_fixture, "the shards that the index names are fetched, and a deleted one again") {
  shard_weights(R"("two.safetensors")");
  must(resolve());
  CHECK(storage_ranges().size() == 2);
  must(resolve());
  CHECK(server.take_requests().empty());
  fs::remove(fs::canonical(snapshot / "two.safetensors"));
  must(resolve());
  CHECK(storage_ranges().size() == 1);
  CHECK(content_of(snapshot / "two.safetensors") == "second");
}

TEST_CASE_FIXTURE(hub_fixture, "a snapshot that another tool began") {
  leave_snapshot({"config.json", "tokenizer.json", "model.safetensors"});
  const auto leave_tree = [&](const std::string& files) {
    scratch.write("hub/models--acme--tiny/trees/" + server.commit + ".json",
                  R"({"format_version": 1, "files": {)" + files + "}}");
  };
  SUBCASE("is completed") {
    leave_tree(R"("chat_template.jinja": {})");
    CHECK(fs::exists(must(resolve()).folder / "chat_template.jinja"));
    CHECK(storage_ranges().empty());
  }
  SUBCASE("needs no request if its file list shows it to be whole") {
    leave_tree(R"("config.json": {}, "README.md": {})");
    CHECK(must(resolve()).folder == snapshot);
    CHECK(server.take_requests().empty());
  }
  SUBCASE("is used after one try if the hub is down") {
    answer_all(503);
    CHECK(must(resolve()).folder == snapshot);
    CHECK(server.take_requests().size() == 1);
  }
}

TEST_CASE_FIXTURE(hub_fixture, "offline, the cache is used or the missing file is named") {
  options.offline = true;
  CHECK(fails_with(resolve().status(), "HF_HUB_OFFLINE is set"));
  leave_snapshot({"config.json", "tokenizer.json"});
  CHECK(fails_with(resolve().status(), "has no model.safetensors"));
  leave_snapshot({"model.safetensors"});
  CHECK(resolves_to_right_weights());
  CHECK(server.take_requests().empty());
}

TEST_CASE_FIXTURE(hub_fixture, "dropped connections are resumed for as long as they bring new bytes") {
  server.drop_after_bytes = 20'000;
  CHECK(resolves_to_right_weights());
  CHECK(storage_ranges() == strings{"", "bytes=20000-", "bytes=40000-", "bytes=60000-", "bytes=80000-"});
}

TEST_CASE_FIXTURE(hub_fixture, "a download that gets no further ends, and the next one continues it") {
  server.drop_after_bytes = 30'000;
  server.ignores_ranges = true;
  CHECK(fails_with(resolve().status(), "start again to resume"));
  CHECK(std::ssize(storage_ranges()) == options.attempts);
  CHECK_FALSE(fs::exists(snapshot / "model.safetensors"));

  server.drop_after_bytes = std::string::npos;
  SUBCASE("with ranges") {
    server.ignores_ranges = false;
  }
  SUBCASE("without") {}
  CHECK(resolves_to_right_weights());
  CHECK(storage_ranges() == strings{"bytes=30000-"});
}

TEST_CASE_FIXTURE(hub_fixture, "a stalled download is given up and resumed") {
  server.stalls_once = true;
  options.stall_timeout = 500ms;
  CHECK(resolves_to_right_weights());
  CHECK(storage_ranges().back() == "bytes=50000-");
}

TEST_CASE_FIXTURE(hub_fixture, "whatever an earlier run left ends as the right file") {
  std::mt19937 random{7};
  strings leftovers{weights, weights + "more", random_bytes(weights.size(), 2)};
  for (unsigned i = 0; i < 10; ++i) {
    const auto size = random() % weights.size();
    leftovers.push_back(i % 2 == 0 ? weights.substr(0, size) : random_bytes(size, 3 + i));
  }
  for (const auto& leftover : leftovers) {
    fs::remove_all(repository / "blobs" / sha256_hex(weights));
    leave_partial_weights(leftover);
    server.ignores_ranges = random() % 3 == 0;
    server.drop_after_bytes = server.ignores_ranges ? std::string::npos : 20'000 + random() % weights.size();
    CHECK(resolves_to_right_weights());
  }
}

TEST_CASE_FIXTURE(hub_fixture, "damaged weights never reach the snapshot") {
  SUBCASE("a wrong byte") {
    server.tamper = [](std::string& content) { content[500] ^= 1; };
    CHECK(fails_with(resolve().status(), "wrong SHA-256"));
  }
  SUBCASE("too many bytes") {
    server.tamper = [](std::string& content) { content += "more"; };
    CHECK(fails_with(resolve().status(), "than the 100000 bytes"));
  }
  SUBCASE("too few bytes") {
    server.ignores_ranges = true;
    server.tamper = [](std::string& content) { content.resize(10); };
    CHECK(fails_with(resolve().status(), "ended after 10 of 100000 bytes"));
  }
  CHECK_FALSE(fs::is_symlink(snapshot / "model.safetensors"));
  server.tamper = nullptr;
  CHECK(resolves_to_right_weights());
}

TEST_CASE_FIXTURE(hub_fixture, "concurrent starts download each file once") {
  std::vector<std::future<absl::StatusOr<model_source>>> starts(4);
  for (auto& start : starts)
    start = std::async(std::launch::async, [&] { return resolve(); });
  for (auto& start : starts)
    CHECK(must(start.get()).folder == snapshot);
  CHECK(storage_ranges().size() == 1);
  CHECK(resolves_to_right_weights());
}

TEST_CASE_FIXTURE(hub_fixture, "the token goes to the hub alone") {
  options.token = "hf_secret";
  must(resolve());
  const auto requests = server.take_requests();
  CHECK(requests.back().at_storage);
  for (const auto& request : requests)
    CHECK(request.authorization == (request.at_storage ? "" : "Bearer hf_secret"));
}

TEST_CASE_FIXTURE(hub_fixture, "each refusal names its cause, and no secret") {
  CHECK(fails_with(resolve("acme/absent").status(), "neither a folder nor a model on 127.0.0.1"));
  CHECK(server.take_requests().size() == 1);
  answer_all(401, {{"X-Error-Code", "GatedRepo"}});
  CHECK(fails_with(resolve().status(), "is gated"));
  answer_all(403);
  CHECK(fails_with(resolve().status(), "denies access"));
  answer_all(404);
  CHECK(fails_with(resolve().status(), "no config.json"));
  answer_all(200);
  CHECK(fails_with(resolve().status(), "check HF_ENDPOINT"));
  answer_all(302, {{"Location", "/again"}});
  CHECK(fails_with(resolve().status(), "redirected more than"));
  answer_all(302, {{"Location", "file://" + scratch.write("private", "x").string()}});
  CHECK(fails_with(resolve().status(), "no HTTP URL"));

  answer_all(401);
  options.token = "hf_secret";
  options.endpoint.insert(std::string_view{"http://"}.size(), "user:secret@");
  CHECK(fails_with(resolve().status(), "refused your token"));
  CHECK(message_of(resolve().status()).find("secret") == std::string::npos);
  options.token = "hf_secret\r\nX: y";
  CHECK(fails_with(resolve().status(), "no token has"));
  CHECK(message_of(resolve().status()).find("secret") == std::string::npos);
  options.endpoint = server.url().substr(std::string_view{"http://"}.size());
  CHECK(fails_with(resolve().status(), "must begin with https://"));
  CHECK_FALSE(fs::exists(options.cache));
}

TEST_CASE_FIXTURE(hub_fixture, "a busy hub is asked a few times") {
  answer_all(429);
  CHECK(fails_with(resolve().status(), "HTTP 429"));
  CHECK(std::ssize(server.take_requests()) == options.attempts);
  std::atomic<int> count = 0;
  server.intercept = [&](const auto& /*request*/, httplib::Response& response) {
    if (++count % 5 != 1)
      return false;
    response.status = 503;
    return true;
  };
  CHECK(resolves_to_right_weights());
}

TEST_CASE_FIXTURE(hub_fixture, "a model that lacks a needed file is refused by name") {
  server.files.erase("tokenizer.json");
  CHECK(fails_with(resolve().status(), "has no tokenizer.json"));
  CHECK(storage_ranges().empty());
  server.files["tokenizer.json"] = "{ }";
  server.files.erase("model.safetensors");
  CHECK(fails_with(resolve().status(), "has no safetensors weights"));
  shard_weights(R"("three.safetensors")");
  CHECK(fails_with(resolve().status(), "has no three.safetensors"));
}

TEST_CASE_FIXTURE(hub_fixture, "a cache that cannot take the model is named") {
  const auto roomy = std::exchange(options.cache, scratch.write("a file", ""));
  CHECK(fails_with(resolve().status(), "cannot write " + options.cache.string()));
  options.cache = roomy;
  answer_all(200, {{"X-Repo-Commit", server.commit}, {"X-Linked-Etag", "e"}, {"X-Linked-Size", "900000000000000000"}});
  CHECK(fails_with(resolve().status(), "make room"));
}

TEST_CASE_FIXTURE(hub_fixture, "names from the server are never used as paths") {
  const auto outside = (scratch.path() / "outside").string();
  for (const auto& name : strings{"../../../outside", outside, "..", ""}) {
    answer_all(200, {{"X-Repo-Commit", name}, {"X-Linked-Etag", "e"}, {"X-Linked-Size", "0"}});
    CHECK(fails_with(resolve().status(), "no valid commit, etag and size"));
    answer_all(200, {{"X-Repo-Commit", server.commit}, {"X-Linked-Etag", '"' + name + '"'}, {"X-Linked-Size", "0"}});
    CHECK(fails_with(resolve().status(), "no valid commit, etag and size"));
  }
  server.intercept = nullptr;
  for (const auto& shard :
       strings{R"("../../../../outside.safetensors")", '"' + outside + R"(.safetensors")", R"("README.md")", "7"}) {
    fs::remove_all(repository);
    shard_weights(shard);
    CHECK(fails_with(resolve().status(), "names a shard that is not"));
  }
  CHECK(names_in(scratch.path()) == std::set<std::string>{"hub"});
}

TEST_CASE_FIXTURE(hub_fixture, "the environment is read as huggingface_hub reads it") {
  const auto endpoint = server.url() + "/";
  const scoped_variables base{
      {"HOME", scratch.path().c_str()},    {"XDG_CACHE_HOME", nullptr},        {"HF_HOME", ""},
      {"HF_HUB_CACHE", nullptr},           {"HUGGINGFACE_HUB_CACHE", nullptr}, {"HF_TOKEN", nullptr},
      {"HUGGING_FACE_HUB_TOKEN", nullptr}, {"HF_TOKEN_PATH", nullptr},         {"HF_HUB_OFFLINE", "0"},
      {"HF_ENDPOINT", endpoint.c_str()}};
  scratch.write(".cache/huggingface/token", "hf_from_file\r\n");
  CHECK(must(resolve_model("acme/tiny", model_parts::text_only)).folder ==
        scratch.path() / ".cache/huggingface/hub/models--acme--tiny/snapshots" / server.commit);
  CHECK(server.take_requests().front().authorization == "Bearer hf_from_file");

  const scoped_variables xdg{{"XDG_CACHE_HOME", "~/xdg"}};
  CHECK(hub::settings_from_environment().cache == scratch.path() / "xdg/huggingface/hub");
  const scoped_variables home{{"HF_HOME", "~/hf"}};
  CHECK(hub::settings_from_environment().cache == scratch.path() / "hf/hub");
  const scoped_variables rest{{"HF_HUB_CACHE", "~/models"},
                              {"HF_TOKEN", "hf_variable"},
                              {"HF_HUB_OFFLINE", "True"},
                              {"HF_HUB_DOWNLOAD_TIMEOUT", "7"},
                              {"HF_HUB_ETAG_TIMEOUT", "9000000000000000000"},
                              {"SSL_CERT_FILE", nullptr},
                              {"CURL_CA_BUNDLE", "bundle.pem"}};
  const auto read = hub::settings_from_environment();
  CHECK(read.cache == scratch.path() / "models");
  CHECK(read.token == "hf_variable");
  CHECK(read.offline);
  CHECK((read.stall_timeout == 7s));
  CHECK((read.describe_timeout == 24h));
  CHECK(read.ca_file == "bundle.pem");
}

TEST_SUITE_END();

}  // namespace dynamo::test
