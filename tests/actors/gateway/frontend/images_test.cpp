#include <absl/strings/escaping.h>
#include <png.h>

#include <atomic>
#include <future>

#include "actors/gateway/frontend/image_loader.hpp"
#include "actors/gateway/frontend/image_prompt.hpp"
#include "actors/gateway/frontend/image_prover.hpp"
#include "actors/gateway/http/listener.hpp"
#include "actors/gateway/http/server.hpp"
#include "actors/gateway/openai/served_api.hpp"
#include "base/files.hpp"
#include "engine/hub/hub.hpp"
#include "engine/hub/settings.hpp"
#include "support/loopback.hpp"

namespace dynamo::test {
namespace {

constexpr token_id image_pad = 260;

std::string png_of(unsigned width, unsigned height, unsigned char grey = 0) {
  png_image image{.version = PNG_IMAGE_VERSION, .width = width, .height = height, .format = PNG_FORMAT_GRAY};
  const std::vector<unsigned char> pixels(std::size_t{width} * height, grey);
  std::string file(pixels.size() + 4096, '\0');
  auto bytes = file.size();
  REQUIRE(png_image_write_to_memory(&image, file.data(), &bytes, 0, pixels.data(), 0, nullptr) != 0);
  return file.substr(0, bytes);
}

std::string data_url(const std::string& file) {
  return "data:image/png;base64," + absl::Base64Escape(file);
}

json image_part(const std::string& url, const json& detail = nullptr) {
  return {{"type", "image_url"}, {"image_url", {{"url", url}, {"detail", detail}}}};
}

json drawn(unsigned width, unsigned height, unsigned char grey = 0) {
  return image_part(data_url(png_of(width, height, grey)));
}

json text_part(const std::string& text) {
  return {{"type", "text"}, {"text", text}};
}

std::string message_with(const std::vector<json>& parts, const std::string& role = "user") {
  return R"("messages":)" + json::array({{{"role", role}, {"content", parts}}}).dump();
}

const json& expected() {
  static const auto document = must(read_json_object(source_path("tests/data/image_prompts.json")));
  return document;
}

/// Answers /held with an image once it is let go, /image at once, and the rest with 404.
class image_host final : public http::service {
public:
  image_host() {
    auto bound = must(http::listen_on("127.0.0.1", 0));
    url = bound.url;
    server_ = must(http::server::start(std::move(bound.socket), {1024, std::chrono::seconds{60}}, *this));
  }

  void handle(http::request message, const std::shared_ptr<http::responder>& client) override {
    const std::scoped_lock lock{mutex_};
    ++requests;
    if (message.path == "/held")
      held_.push_back(client);
    else
      client->reply({.status = message.path == "/image" ? 200 : 404, .body = file});
  }
  http::response describe(const http::refusal& why, const http::request& /*so_far*/) const override {
    return {why.status};
  }

  bool comes_to_hold(std::ptrdiff_t count) {
    return eventually([&] {
      const std::scoped_lock lock{mutex_};
      return std::ranges::count_if(held_, [](const auto& client) { return !client->closed(); }) == count;
    });
  }

  void let_go() {
    const std::scoped_lock lock{mutex_};
    for (const auto& client : held_)
      client->reply({.body = file});
  }

  const std::string file = png_of(64, 64);
  std::string url;
  std::atomic<int> requests = 0;

private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<http::responder>> held_;
  std::unique_ptr<http::server> server_;
};

/// The gateway over a Qwen3-VL whose text tokens are bytes, and whose image tokens cover 32x32 pixels.
struct vision_api : served {
  vision_api() {
    for (const auto& [name, content] : expected().at("qwen3_vl_files").items())
      folder.write(name, content.dump());
    spec.mutable_models(0)->set_folder(folder.path());
    reload(spec);
    say("ok");
  }

  void change(const std::function<void(pb::ImageSettings&)>& edit) {
    edit(*spec.mutable_nodes(0)->mutable_gateway()->mutable_images());
    reload(spec);
  }

  void allow_loopback() {
    change([](auto& images) { images.add_allowed_hosts("127.0.0.1"); });
  }

  const pb::Sequence& accept(const std::vector<json>& parts) {
    reply(message_with(parts));
    return graph.last_sequence();
  }

  /// Of the second part, with a stream and without.
  void check_refusal(const json& part, const std::string& cause) {
    for (const std::string stream : {"true", "false"}) {
      const auto fields = message_with({text_part("a"), part}) + R"(,"stream":)" + stream;
      const auto error = error_of(ask(request_text(chat_path, fields)), 400);
      CHECK_MESSAGE((says(error, "`messages[0].content[1]") && says(error, cause)), error.dump());
      CHECK(error.at("param").get<std::string>().starts_with("messages[0].content[1]"));
    }
  }

  void check_ids(const json& runs_of_chats) {
    for (std::size_t i = 0; i < runs_of_chats.size(); ++i) {
      auto messages = json::array();
      for (const auto& turn : expected().at("chats").at(i)) {
        auto content = turn[1];
        for (std::size_t p = 0; content.is_array() && p < content.size(); ++p)
          content[p] = content[p].is_string() ? text_part(content[p]) : drawn(content[p][0], content[p][1]);
        messages.push_back({{"role", turn[0]}, {"content", content}});
      }
      std::vector<token_id> ids;
      for (const auto& run : runs_of_chats[i])
        ids.insert(ids.end(), run.is_array() ? run[1].get<std::size_t>() : 1,
                   (run.is_array() ? run[0] : run).get<token_id>());
      CHECK(reply(R"("messages":)" + messages.dump()).at("usage").at("prompt_tokens") == ids.size());
      const auto& sequence = graph.last_sequence();
      CHECK_MESSAGE(std::ranges::equal(sequence.prompt(), ids), "chat " << i);
      std::ptrdiff_t tokens = 0;
      for (const auto& image : sequence.images())
        tokens += image.tokens();
      CHECK(std::ranges::count(ids, sequence.image_token()) == tokens);
    }
  }

  scratch_folder folder;
  pb::GraphSpec spec = one_model_graph();
};

}  // namespace

TEST_CASE_FIXTURE(vision_api, "chats with images get the token ids of Qwen3-VL's processor") {
  check_ids(expected().at("qwen3_vl"));
}

TEST_CASE_FIXTURE(vision_api, "chats with images get the token ids of SmolVLM's processor") {
  auto offline = hub::settings_from_environment();
  offline.offline = true;
  const auto model = resolve_model("HuggingFaceTB/SmolVLM-256M-Instruct", model_parts::text_only, offline);
  if (!model.ok())
    return skip(message_of(model.status()));
  spec.mutable_models(0)->set_folder(model->folder);
  reload(spec);
  check_ids(expected().at("smolvlm"));
}

TEST_CASE_FIXTURE(vision_api, "a template that renders only lists takes strings, also empty ones") {
  spec.mutable_models(0)->set_chat_template(
      "{% for m in messages %}{{ m.content[0].type[0] }}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}");
  reload(spec);
  reply(R"("messages":[{"role":"user","content":"hi"},{"role":"assistant"},{"role":"user","content":[]}])");
  CHECK(std::ranges::equal(graph.last_sequence().prompt(), std::string_view{"thitt"}));
}

TEST_CASE_FIXTURE(vision_api, "every choice has the images and their files, which are keyed by content and recipe") {
  const auto file = png_of(128, 64);
  const json plain{{"type", "image_url"}, {"image_url", data_url(file)}};
  reply(message_with({drawn(128, 64), plain, drawn(128, 64, 1), image_part(data_url(file), "low")}) + R"(,"n":2)");
  for (const std::size_t choice : {0, 1}) {
    const auto& images = graph.sequence(choice).images();
    REQUIRE(images.size() == 4);
    CHECK((images[0].tokens() == 8 && images[0].grid_width() == 4 && images[0].grid_height() == 2));
    CHECK(images[3].tokens() == 8);
    CHECK(images[0].key() == images[1].key());
    CHECK(images[0].key() != images[2].key());
    REQUIRE(graph.image_files(choice).size() == 4);
    CHECK(*graph.image_files(choice)[3] == file);
  }
  const auto brief = image_part(data_url(png_of(512, 512)), "low");
  const auto shrunk = accept({brief}).images(0);
  CHECK(shrunk.tokens() == 64);
  CHECK(shrunk.key() != accept({drawn(512, 512)}).images(0).key());
  change([](auto& images) { images.set_max_tokens(2); });
  CHECK(accept({plain}).images(0).tokens() == 2);
  CHECK(accept({brief}).images(0).tokens() <= 2);
}

TEST_CASE_FIXTURE(vision_api, "an image token that a user types stays text") {
  const std::string typed = "<|image_pad|>";
  for (const bool with_image : {false, true}) {
    const auto& prompt = accept({text_part(typed), with_image ? drawn(64, 64) : text_part("a")}).prompt();
    CHECK(std::ranges::count(prompt, image_pad) == (with_image ? 4 : 0));
    CHECK_FALSE(std::ranges::search(prompt, typed).empty());
  }
  const auto in_halves = message_with({text_part("<|image"), text_part("_pad|>"), drawn(64, 64)});
  CHECK(says(error_of(ask(request_text(chat_path, in_halves)), 400), "spells '<|image_pad|>' 2 times"));
}

TEST_CASE_FIXTURE(vision_api, "a bad image gets a 400 that names it, the cause and the key of a limit") {
  image_host host;
  check_refusal({{"type", "image_url"}}, "must be of the form");
  check_refusal({{"type", "image_url"}, {"image_url", {{"url", 7}}}}, "must be of the form");
  check_refusal(image_part("x", "huge"), "must be auto, low, high or original");
  check_refusal({{"type", "input_audio"}}, "'input_audio'");
  check_refusal({{"type", "video_url"}}, "'video_url'");
  check_refusal(image_part("data:image/png;base64,@@@@"), "base64");
  check_refusal(image_part(data_url("hello")), "is not a JPEG, PNG or WebP file");
  check_refusal(image_part(data_url(png_of(64, 64).substr(0, 70))), "truncated PNG");
  check_refusal(image_part("picture.png"), "not a valid http, https or data URL");
  check_refusal(drawn(201, 1), "aspect ratio");
  check_refusal(image_part(host.url + "/image"), "(the gateway's image_hosts)");
  CHECK(host.requests == 0);
  const auto unshown = error_of(ask(request_text(chat_path, message_with({drawn(8, 8)}, "system"))), 400);
  CHECK(says(unshown, "`messages[0].content[0]` has no place in the prompt"));

  allow_loopback();
  check_refusal(image_part(host.url + "/other"), "404");
  change([](auto& images) { images.set_fetch_timeout_ms(20); });
  check_refusal(image_part(host.url + "/held"), "(the gateway's image_fetch_timeout)");
  CHECK(graph.submitted() == 0);
  accept({drawn(64, 64)});
  change([](auto& images) { images.set_max_pixels(4095); });
  check_refusal(drawn(64, 64), "(the gateway's max_image_pixels)");
  change([](auto& images) { images.set_max_bytes(20); });
  check_refusal(drawn(8, 8), "(the gateway's max_image_bytes)");
  CHECK(last_logged().at("error_type") == "validation");
}

TEST_CASE_FIXTURE(vision_api, "nothing is fetched for a request that fails a cheap check") {
  image_host host;
  allow_loopback();
  const auto part = image_part(host.url + "/image");
  const auto refusal = [&](const std::string& fields) { return error_of(ask(request_text(chat_path, fields)), 400); };
  CHECK(says(refusal(message_with(std::vector<json>(17, part))), "`messages[0].content[16]` is past the limit of 16"));
  CHECK(says(refusal(message_with({part}) + R"(,"top_p":7)"), "top_p"));
  CHECK(says(refusal(message_with({part, text_part(std::string(3000, 'a'))})), "maximum context length"));
  CHECK(says(refusal(message_with({part}) + R"(,"max_tokens":1000000)"), "maximum context length"));
  reload(one_model_graph());
  check_refusal(part, "this model takes only text");
  CHECK(host.requests == 0);
}

TEST_CASE_FIXTURE(vision_api, "an overflow of the context says how much the images take") {
  const auto large = drawn(1024, 1024);
  auto error = error_of(ask(request_text(chat_path, message_with({large, large}))), 400);
  CHECK(error.at("code") == "context_length_exceeded");
  CHECK(says(error, "images take 2048 of"));
  error = error_of(ask(request_text(chat_path, message_with({large}) + R"(,"max_completion_tokens":1500)")), 400);
  CHECK(error.at("param") == "max_completion_tokens");
  CHECK(says(error, "images take 1024 of"));
}

TEST_CASE_FIXTURE(vision_api, "a request's URLs are fetched side by side and once each, and hold up nobody") {
  image_host host;
  allow_loopback();
  const auto first = image_part(host.url + "/held?1");
  auto client = begin(message_with({first, image_part(host.url + "/held?2"), first}));
  REQUIRE(host.comes_to_hold(2));
  reply();
  const auto key = accept({image_part(data_url(host.file))}).images(0).key();

  change([](auto& images) { images.set_max_tokens(1); });  // It ends as it began.
  host.let_go();
  CHECK(client.read_reply().status == 200);
  CHECK(host.requests == 2);
  REQUIRE(graph.last_sequence().images_size() == 3);
  for (const auto& image : graph.last_sequence().images())
    CHECK(image.key() == key);
}

TEST_CASE_FIXTURE(vision_api, "fetches end when their client leaves, another image fails, or the gateway stops") {
  image_host host;
  allow_loopback();
  const auto held = image_part(host.url + "/held");
  {
    const auto client = begin(message_with({held}));
    REQUIRE(host.comes_to_hold(1));
  }
  CHECK(host.comes_to_hold(0));
  CHECK(last_logged().at("error_type") == "cancelled");

  error_of(ask(request_text(chat_path, message_with({held, image_part(data_url("x"))}))), 400);
  CHECK(host.comes_to_hold(0));

  auto client = begin(message_with({held}));
  REQUIRE(host.comes_to_hold(1));
  frontends->stop_loading_images();
  CHECK(says(error_of(client.read_reply(), 503), "shutting down"));
  error_of(ask(request_text(chat_path, message_with({drawn(8, 8)}))), 503);
  CHECK(host.comes_to_hold(0));
  CHECK(graph.submitted() == 0);
}

TEST_CASE_FIXTURE(vision_api, "a request with images is refused and cancelled like another once they have loaded") {
  graph.answer_with({});
  {
    const auto client = begin(message_with({drawn(8, 8)}));
    graph.sequence(0);
  }
  CHECK(graph.gets_cancelled(0));
  graph.refuse_with(absl::ResourceExhaustedError("full"));
  error_of(ask(request_text(chat_path, message_with({drawn(8, 8)}))), 429);
}

TEST_CASE_FIXTURE(vision_api, "the timing says how the images were served, and their next turn is not prepared") {
  auto update = tokens_of(std::string(40, 'a'), pb::LENGTH);
  auto& encoding = *update.mutable_prefill()->mutable_encoding();
  encoding.set_encoded_images(1);
  encoding.set_cached_images(2);
  encoding.set_skipped_images(3);
  encoding.set_ms(4.5);
  encoding.add_encoders(6);
  graph.answer_with({update});
  const std::string nvext = R"("nvext":{"extra_fields":["timing"],"agent_hints":{"speculative_prefill":true}})";
  CHECK(reply(message_with({drawn(8, 8)}) + "," + nvext).at("nvext").at("timing").at("encoding").dump() ==
        R"({"encoded_images":1,"cached_images":2,"skipped_images":3,"wait_time_ms":4.5,"encoder_ids":[6]})");
  reply(message_with({text_part("<|image_pad|>")}) + "," + nvext);
  CHECK_FALSE(graph.sequence(1).hints().idle());
  CHECK(graph.sequence(2).hints().idle());
  CHECK(std::ranges::count(graph.sequence(2).prompt(), image_pad) == 0);
}

TEST_CASE_FIXTURE(vision_api, "a trace tells different images apart from the piece in which they begin") {
  const auto file = folder.path() / "trace.jsonl";
  spec.mutable_nodes(0)->mutable_gateway()->set_record_trace(file);
  reload(spec);
  for (const unsigned char grey : {1, 1, 2})
    accept({text_part(std::string(37, 'a')), drawn(64, 64), drawn(128, 128, grey)});
  gateway->stop();
  gateway = nullptr;
  frontends = nullptr;
  graph.forget_all();  // The last owner of the recorder.

  std::vector<json> lines;
  const auto text = must(read_text_file(file, 1 << 20));
  for (const auto line : absl::StrSplit(text, '\n', absl::SkipEmpty{}))
    lines.push_back(json::parse(line));
  REQUIRE(lines.size() == 3);
  const auto& images = lines[0].at("images");
  CHECK((images[0].at("at") == 44 && images[0].at("tokens") == 4));
  CHECK((images[1].at("at") == 50 && images[1].at("tokens") == 16));
  CHECK(lines[1].at("images") == images);
  CHECK(lines[1].at("hash_ids") == lines[0].at("hash_ids"));
  CHECK(lines[2].at("images")[0] == images[0]);
  CHECK(lines[2].at("images")[1].at("id") != images[1].at("id"));
  for (std::size_t piece = 0; piece < lines[0].at("hash_ids").size(); ++piece)
    CHECK((lines[2].at("hash_ids")[piece] == lines[0].at("hash_ids")[piece]) == (piece < 3));
}

TEST_CASE("a file that has been proved lately is not decoded again") {
  image_prover prover{2};
  for (const unsigned width : {1, 2, 1, 3, 1})
    CHECK(must(prover.prove(png_of(width, 5), 100)) == media::image_size{static_cast<int>(width), 5});
  CHECK(prover.decoded_files() == 3);
  CHECK(prover.prove(png_of(2, 5), 100).ok());
  CHECK(prover.decoded_files() == 4);
}

TEST_CASE("a loader refuses what would pass its limits, until there is room again") {
  image_host host;
  auto settings = image_settings_of({});
  settings.add_allowed_hosts("127.0.0.1");
  settings.set_max_images(1);
  settings.set_max_bytes(1000);
  image_loader loader{{.requests = 1, .bytes = 3000}};
  using outcome = absl::StatusOr<std::vector<loaded_image>>;
  const auto load = [&](const std::string& url) -> outcome {
    const auto result = std::make_shared<std::promise<void>>();
    outcome images;
    DYNAMO_ASSIGN_OR_RETURN(const auto ticket, loader.load({{"a", url}}, settings, [&images, result](outcome loaded) {
      images = std::move(loaded);
      result->set_value();
    }));
    result->get_future().wait();
    return images;
  };

  auto ticket = must(loader.load({{"a", host.url + "/held"}}, settings, [](const outcome&) {}));
  CHECK(fails_with(load(host.url + "/image").status(), "the limit of 1 requests"));
  ticket = nullptr;

  CHECK(must(load(data_url(host.file) + std::string(2000, ' '))).at(0).file->capacity() < 2 * host.file.size());

  std::vector<outcome> kept;
  for (const auto& url : {data_url(host.file), host.url + "/image"}) {
    do
      kept.push_back(load(url));
    while (kept.back().ok() && kept.size() < 1000);
    CHECK(absl::IsResourceExhausted(kept.back().status()));
    CHECK(kept.size() > 10);
    CHECK((kept.size() - 1) * host.file.size() <= 3000);
    kept.clear();
  }
}

}  // namespace dynamo::test
