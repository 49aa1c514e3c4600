// An image's way from the gateway through an encoder to a worker. The workers check each embedding that they are given.
#include <array>

#include "../virtual_graph.hpp"
#include "../virtual_images.hpp"
#include "support/captured_log.hpp"
#include "transport/error.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;
using pictures = std::vector<int>;

struct image_graph : virtual_graph {
  struct shape {
    int encoders = 1;
    int prefill = 0;
    int decode = 1;
    int cached_pictures = 8;
    int blocks = 200;
  };

  image_graph(unsigned seed, shape wanted) : virtual_graph{seed}, settings{pool_of(wanted.blocks)} {
    takes_images = true;
    settings.set_embedding_cache_bytes(wanted.cached_pictures * picture_bytes);
    settings.set_encodes(wanted.encoders == 0);
    for (int index = 0; index < wanted.encoders; ++index)
      encoders.push_back(add_encoder(settings));
    for (int index = 0; index < wanted.prefill + wanted.decode; ++index)
      workers.push_back(add_worker(index < wanted.prefill ? pb::PREFILL : pb::DECODE, settings));
    start();
  }

  /// Prompts of one `opening` begin alike.
  const outcome& ask(const pictures& shown, token_id opening = 0) {
    return send(picture_sequence(prompts.size() + 1, counting(4, 100 * opening), shown));
  }

  const outcome& send(pb::Sequence sequence) {
    prompts.emplace_back(sequence.prompt().begin(), sequence.prompt().end());
    return *answers.emplace_back(&submit(std::move(sequence)));
  }

  const outcome& answer(const pictures& shown, token_id opening = 0) {
    const auto& result = ask(shown, opening);
    run_until([&] { return result.finish != pb::UNFINISHED; });
    run_for(200ms);
    return result;
  }

  void check_all_whole() {
    run_until([&] { return std::ranges::count(answers, pb::UNFINISHED, &outcome::finish) == 0; });
    for (std::size_t index = 0; index < answers.size(); ++index)
      CHECK_MESSAGE(answers[index]->tokens == prompts[index], answers[index]->error.message());
    run_for(3 * lease);
    CHECK(is_idle());
  }

  replica_id busy_encoder() {
    run_until([&] { return !encoded.empty(); });
    run_for(1ms);
    return *std::ranges::find_if(encoders, [&](replica_id id) { return load(id).active_requests() > 0; });
  }

  captured_log log;
  pb::WorkerSettings settings;
  std::vector<replica_id> encoders;
  std::vector<replica_id> workers;
  std::vector<std::vector<token_id>> prompts;
  std::vector<const outcome*> answers;
};

/// Encoded, cached and skipped.
std::array<unsigned, 3> how_served(const outcome& result) {
  const auto& images = result.prefill.encoding();
  return {images.encoded_images(), images.cached_images(), images.skipped_images()};
}

TEST_CASE("an image is encoded once, then comes from the cache, and is skipped where its KV is cached") {
  for (const auto shape : {image_graph::shape{0, 0}, {0, 1}, {1, 0}, {2, 1}}) {
    CAPTURE(shape.encoders);
    CAPTURE(shape.prefill);
    image_graph graph{1, shape};
    CHECK(how_served(graph.answer({7, 8})) == std::array{2U, 0U, 0U});
    CHECK(how_served(graph.answer({8, 9}, 1)) == std::array{1U, 1U, 0U});
    CHECK(how_served(graph.answer({7, 8})) == std::array{0U, 0U, 2U});
    CHECK(how_served(graph.answer({7, 9})) == std::array{0U, 1U, 1U});
    CHECK(graph.encoded.size() == 3);
    graph.check_all_whole();
  }
}

TEST_CASE("requests that want one image at once share its encoding, even with no cache, unless their salts differ") {
  image_graph graph{1, {.encoders = 2, .decode = 3, .cached_pictures = 0}};
  for (int opening = 0; opening < 6; ++opening)
    graph.ask({7}, opening);
  auto salted = picture_sequence(100, {1}, {7});
  salted.set_cache_salt("another tenant");
  graph.send(salted);
  graph.check_all_whole();
  CHECK(graph.encoded == pictures{7, 7});
  CHECK(how_served(graph.answer({7}, 9)) == std::array{1U, 0U, 0U});
}

TEST_CASE("a request's images are spread over the encoders, and text passes them by") {
  image_graph graph{1, {.encoders = 3}};
  CHECK(graph.answer({1, 2, 3}).prefill.encoding().encoders_size() == 3);
  for (const auto encoder : graph.encoders)
    graph.kill(encoder);
  const auto& text = graph.answer({}, 1);
  CHECK(text.tokens == graph.prompts.back());
  CHECK_FALSE(text.prefill.has_encoding());
  CHECK(fails_with(from_proto(graph.answer({4}, 2).error), "image 1 of 1 cannot be encoded: the model's encode node"));
}

TEST_CASE("the router finds the worker that holds an image, and equal placeholders are no hit") {
  image_graph graph{1, {.decode = 4}};
  const auto twin = [&](int picture) -> const outcome& {
    auto sequence = picture_sequence(graph.prompts.size() + 1, {1}, {7});
    sequence.mutable_images(0)->set_key("7 " + std::to_string(picture));  // The same tokens and values.
    const auto& result = graph.send(sequence);
    graph.run_for(1s);
    return result;
  };
  std::vector<replica_id> holders;
  for (int picture = 0; picture < 4; ++picture) {
    const auto& first = twin(picture);
    CHECK(first.prefill.cached_tokens() == 0);
    holders.push_back(first.prefill.decode_worker());
  }
  CHECK(std::set(holders.begin(), holders.end()).size() > 1);
  for (const int picture : {2, 0, 3, 3, 1}) {
    const auto& again = twin(picture);
    CHECK(again.prefill.decode_worker() == holders[picture]);
    CHECK(how_served(again) == std::array{0U, 0U, 1U});
  }
}

TEST_CASE("an encoder that dies, freezes, drains or is cut off in mid-request costs no token") {
  image_graph graph{1, {.encoders = 2, .prefill = 1}};
  graph.ask({7});
  const auto victim = graph.busy_encoder();
  SUBCASE("killed") {
    graph.kill(victim);
  }
  SUBCASE("frozen") {
    graph.set_frozen(victim, true);
    graph.run_until([&] { return graph.answers[0]->finish != pb::UNFINISHED; });
    graph.set_frozen(victim, false);
  }
  SUBCASE("drained") {
    graph.drain(victim);
    graph.run_until([&] { return graph.is_dead(victim); });
    CHECK(graph.encoded.size() == 1);
  }
  SUBCASE("cut off from the worker") {
    graph.set_linked(victim, graph.workers[0], false);
  }
  SUBCASE("all killed, and one on its way") {
    graph.set_expected(pb::ENCODE, true);
    for (const auto encoder : graph.encoders)
      graph.kill(encoder);
    graph.run_for(20s);
    graph.add_encoder(graph.settings);
  }
  graph.check_all_whole();
}

TEST_CASE("the last encoder drains only once the requests that queue for a worker have had their images") {
  image_graph graph{1, {.blocks = 20}};
  for (int picture = 1; picture < 8; ++picture)
    graph.ask({picture}, picture);
  graph.drain(graph.busy_encoder());
  graph.check_all_whole();
  CHECK(graph.is_dead(graph.encoders[0]));
}

TEST_CASE("an image that cannot be divided gets the step_timeout for each step that it amounts to") {
  for (const bool is_tiled : {true, false}) {
    image_graph graph{1, {.encoders = 0}};
    graph.settings.set_step_timeout_ms(scripted_tower::pace.count() / 2);
    graph.settings.set_encodes(false);
    graph.add_encoder(graph.settings);
    graph.kill(graph.workers[0]);
    graph.settings.set_step_timeout_ms(60000);
    graph.add_worker(pb::DECODE, graph.settings);
    graph.run_for(0ms);
    auto sequence = make_sequence(1, std::vector(picture_tokens, picture_token), 1);
    sequence.set_image_token(picture_token);
    auto& image = *sequence.add_images() = picture_sequence(1, {}, {picture_token}).images(0);
    image.set_grid_height(is_tiled ? 0 : 1);
    image.set_grid_width(is_tiled ? 0 : picture_tokens);
    graph.send(sequence);
    graph.run_for(1s);
    CHECK(graph.failures.size() == (is_tiled ? 1 : 0));
  }
}

TEST_CASE("an image that kills every encoder fails after three") {
  image_graph graph{1, {.encoders = 5, .prefill = 1}};
  const auto& deadly = graph.ask({7});
  for (int death = 0; death < 3; ++death) {
    const auto victim = graph.busy_encoder();
    graph.kill(victim);
    std::erase(graph.encoders, victim);
    graph.encoded.clear();
  }
  graph.run_for(1s);
  CHECK(fails_with(from_proto(deadly.error), "3 encoders have died"));
  CHECK(graph.is_idle());
  const auto& harmless = graph.answer({8}, 1);
  CHECK(harmless.tokens == graph.prompts.back());
}

TEST_CASE("an image that cannot be encoded fails its own request by its number") {
  for (const auto shape : {image_graph::shape{0, 0}, {0, 1}, {1, 0}, {1, 1}}) {
    image_graph graph{1, shape};
    const auto& good = graph.ask({7}, 1);
    const auto error = from_proto(graph.answer({8, broken_picture}).error);
    CHECK(absl::IsInvalidArgument(error));
    CHECK(fails_with(error, "image 2 of 2 is broken"));
    graph.run_for(3s);
    CHECK(good.tokens == graph.prompts[0]);
    CHECK(graph.is_idle());
  }
}

TEST_CASE("the images of a cancelled request are encoded no further") {
  image_graph graph{1, {}};
  graph.ask({1, 2, 3, 4, 5, 6, 7, 8});
  graph.busy_encoder();
  graph.gateway().cancel(1);
  graph.run_for(2s);
  CHECK(graph.encoded.size() == 1);
  CHECK(graph.is_idle());
}

TEST_CASE("any mix of images, cramped pools and faults gives every request its own embeddings") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const auto draw = [&](int count) { return static_cast<int>(random() % count); };
    image_graph graph{seed, {draw(4), draw(3), 2, draw(4), 30 + draw(40)}};
    int faults = 0;
    for (int request = 0; request < 16; ++request) {
      pictures shown(draw(4));
      std::ranges::generate(shown, [&] { return 1 + draw(8); });
      graph.ask(shown, draw(3));
      graph.run_for(std::chrono::milliseconds{draw(40)});
      for (int steps = draw(30); steps > 0; --steps)
        graph.step();
      if (faults == 2 || draw(5) != 0)
        continue;
      ++faults;
      const bool hits_encoder = !graph.encoders.empty() && draw(3) > 0;
      auto& victim = hits_encoder ? graph.encoders[draw(std::ssize(graph.encoders))] : graph.workers.back();
      const auto heir = hits_encoder ? graph.add_encoder(graph.settings) : graph.add_worker(pb::DECODE, graph.settings);
      graph.run_for(0ms);
      if (draw(2) == 0)
        graph.kill(std::exchange(victim, heir));
      else
        graph.drain(std::exchange(victim, heir));
    }
    graph.check_all_whole();
  }
}

}  // namespace
}  // namespace dynamo::test
