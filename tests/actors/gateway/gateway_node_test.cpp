#include <functional>
#include <thread>

#include "../virtual_graph.hpp"
#include "actors/gateway/scripted_dispatcher.hpp"
#include "actors/stage/stage_node.hpp"
#include "support/environment.hpp"
#include "text/image_token.hpp"
#include "transport/error.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

namespace {

virtual_graph::options limited_to(unsigned sequences) {
  auto chosen = virtual_graph::routed_by();
  chosen.gateway.set_max_sequences(sequences);
  return chosen;
}

/// Ten minutes of work for a sim worker.
const outcome& submit_idle(virtual_graph& graph, sequence_id id) {
  auto sequence = make_sequence(id, counting(10), 120'000);
  sequence.mutable_hints()->set_idle(true);
  return graph.submit(sequence);
}

/// A replica of gateway -> guard -> router -> decode, whose ids are 1 to 4. It keeps the jobs that it sends, and its
/// tasks until they are asked for.
struct recording_context final : node_context {
  explicit recording_context(replica_id own) : self{own} {
    pb::Topology all;
    for (const auto& [name, role] :
         {std::pair{"gateway", pb::GATEWAY}, {"guard", pb::STAGE}, {"router", pb::ROUTER}, {"decode", pb::DECODE}}) {
      if (all.replicas_size() > 0) {
        auto& edge = *all.add_edges();
        edge.set_from(all.replicas().rbegin()->node());
        edge.set_to(name);
      }
      auto replica = replica_of(all.replicas_size() + 1, name, role);
      replica.clear_model();
      *all.add_replicas() = replica;
    }
    graph = topology{all};
  }

  replica_id id() const override { return self; }
  time_point now() const override { return {}; }
  sequence_id fresh_id() override { return ++last_id; }
  const topology& members() const override { return graph; }
  void send(replica_id /*to*/, pb::ToGateway message) override { to_gateways.push_back(std::move(message)); }
  void send(replica_id to, pb::ToWorker message) override { to_workers.emplace_back(to, std::move(message)); }
  void send(replica_id /*to*/, pb::ToRouter message) override {
    if (message.has_job())
      jobs.push_back(std::move(message));
  }
  void post(std::function<void()> task) override { tasks.push_back(std::move(task)); }
  void post_after(time_point::duration /*delay*/, std::function<void()> task) override { post(std::move(task)); }
  void report_ready() override {}
  void report_drained() override {}
  void report_failure(const absl::Status& /*cause*/) override {}

  void run_tasks() {
    for (; !tasks.empty(); tasks.pop_front())
      tasks.front()();
  }

  replica_id self;
  topology graph;
  sequence_id last_id = 100;
  std::vector<pb::ToRouter> jobs;
  std::vector<pb::ToGateway> to_gateways;
  std::vector<std::pair<replica_id, pb::ToWorker>> to_workers;
  std::deque<std::function<void()>> tasks;
};

/// What reaches the router if `jobs` come all at once to a stage that rewrites each prompt.
std::vector<pb::ToRouter> through_stage(std::vector<pb::ToRouter> jobs) {
  const auto context = std::make_shared<recording_context>(2);
  const auto rewrite = [](const std::string& /*id*/, std::string& prompt, int& /*max_tokens*/) {
    prompt += '!';
    return absl::OkStatus();
  };
  stage_node stage{context, rewrite, {{"", {}}}, 0ms, [&](auto task) { context->post(std::move(task)); }};
  for (auto& job : jobs)
    stage.receive(job);
  context->run_tasks();
  return context->jobs;
}

}  // namespace

TEST_CASE("a paused reader stops its worker within the credit window") {
  virtual_graph graph{1};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(300));
  graph.start();
  const auto& result = graph.submit(1, counting(500));
  graph.gateway().set_paused(1, true);
  graph.run_for(1s);
  CHECK(result.tokens.size() == sequence_tracker::credit_window);
  graph.gateway().set_paused(1, false);
  graph.run_for(0ms);
  CHECK(result.tokens == counting(500));
}

TEST_CASE("a wait for a topology ends at its deadline or with a stop") {
  virtual_graph graph{1};
  graph.start();
  const auto never = [](const topology&) { return false; };
  const auto distant = std::chrono::steady_clock::now() + 1h;
  CHECK(graph.gateway().await(std::not_fn(never), distant, {}));
  CHECK_FALSE(graph.gateway().await(never, std::chrono::steady_clock::now() + 1ms, {}));
  const std::jthread waiter{
      [&](const std::stop_token& stop) { CHECK_FALSE(graph.gateway().await(never, distant, stop)); }};
}

TEST_CASE("sequences past the limit are refused at once") {
  virtual_graph graph{1, limited_to(2)};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.start();
  graph.submit(1, counting(5));
  graph.submit(2, counting(5));
  CHECK(fails_with(from_proto(graph.submit(3, counting(5)).error), "max_sequences"));
  graph.run_for(0ms);
  const auto& later = graph.submit(4, counting(5));
  graph.run_for(0ms);
  CHECK(later.tokens == counting(5));
}

TEST_CASE("a sequence's place is free by the time of its last update") {
  virtual_graph graph{1, limited_to(1)};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.start();
  const outcome* next = nullptr;
  const auto on_update = [&](const pb::SequenceUpdate& update) {
    if (update.finish() != pb::UNFINISHED)
      next = &graph.submit(2, counting(5));
  };
  REQUIRE(graph.gateway().submit({{make_sequence(1, counting(5)), on_update}}).ok());
  graph.run_for(0ms);
  REQUIRE(next != nullptr);
  CHECK(next->tokens == counting(5));

  graph.submit(3, counting(5));
  graph.gateway().cancel(3);
  CHECK(graph.submit(4, counting(5)).finish == pb::UNFINISHED);
}

TEST_CASE("a request is admitted with all its choices or none") {
  virtual_graph graph{1, limited_to(2)};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(4));
  graph.start();
  const auto choice = [](sequence_id id, int length) {
    return dispatcher::submission{make_sequence(id, counting(length)), [](const auto&) { FAIL("it has started"); }};
  };
  CHECK(fails_with(graph.gateway().submit({choice(1, 5), choice(2, 17)}), "KV pool holds only 16"));
  graph.submit(3, counting(5));
  CHECK(absl::IsResourceExhausted(graph.gateway().submit({choice(4, 5), choice(5, 5)})));
  graph.run_for(0ms);
  CHECK(graph.is_idle());
}

TEST_CASE("a stream outlives its worker while there is another, up to a limit") {
  for (const int workers : {1, 2, 5}) {
    virtual_graph graph{1};
    for (int i = 0; i < workers; ++i)
      graph.add_worker(pb::DECODE, virtual_graph::pool_of(300));
    graph.start();
    const auto& result = graph.submit(1, counting(500));
    for (int deaths = 0; deaths < std::min(workers, 3); ++deaths) {
      graph.run_until([&] { return std::ssize(result.tokens) >= 100 * (deaths + 1); });
      graph.kill(result.prefill.decode_worker());
    }
    graph.run_for(1s);
    CHECK(result.tokens == counting(static_cast<int>(result.tokens.size())));
    CHECK(fails_with(from_proto(result.error), workers == 5 ? "3 workers have died" : "no other can take over"));
    CHECK(graph.gateway().can_serve("").ok() == (workers == 5));
    CHECK(graph.is_idle());
  }
}

TEST_CASE("idle sequences have places and a lifetime of their own") {
  virtual_graph graph{1, limited_to(1)};
  const auto worker = graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
  graph.start();
  graph.set_frozen(worker, true);
  const auto& first = submit_idle(graph, 100);
  for (sequence_id id = 1; id < gateway_node::max_idle_sequences; ++id)
    CHECK(submit_idle(graph, 100 + id).finish == pb::UNFINISHED);
  CHECK(absl::IsResourceExhausted(from_proto(submit_idle(graph, 1).error)));
  const auto& real = graph.submit(make_sequence(2, counting(5), 3));
  CHECK(graph.load(virtual_graph::gateway_id).active_requests() == 1);

  graph.run_for(sequence_tracker::idle_lifetime + 1ms);
  CHECK(absl::IsDeadlineExceeded(from_proto(first.error)));
  graph.set_frozen(worker, false);
  graph.run_for(1s);
  CHECK(real.finish == pb::LENGTH);
  CHECK(graph.is_idle());
  CHECK(submit_idle(graph, 3).finish == pb::UNFINISHED);
}

TEST_CASE("an idle sequence is not sent again, and holds up no drain") {
  for (const int workers : {1, 2}) {
    for (const bool dies : {false, true}) {
      virtual_graph graph{1};
      for (int i = 0; i < workers; ++i)
        graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
      graph.start();
      const auto& result = submit_idle(graph, 1);
      graph.run_until([&] { return !result.tokens.empty(); });
      const auto worker = result.prefill.decode_worker();
      if (dies)
        graph.kill(worker);
      else
        graph.drain(worker);
      graph.run_for(1s);
      CHECK(absl::IsUnavailable(from_proto(result.error)));
      CHECK(graph.is_dead(worker));
      CHECK(graph.is_idle());
    }
  }
}

TEST_CASE("idle sequences between requests do not send all of those one way") {
  virtual_graph graph{1};
  graph.add_router();
  graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
  graph.start();
  const auto& first = graph.submit(1, counting(5));
  submit_idle(graph, 2);
  const auto& second = graph.submit(3, counting(5));
  graph.run_for(1s);
  CHECK(first.prefill.routing().router() != second.prefill.routing().router());
}

TEST_CASE("hints and the salt reach the router through a stage, also after a failover and a drain") {
  recording_context context{1};
  sequence_tracker tracker{context};
  tracker.configure(virtual_graph::routed_by().gateway);
  tracker.on_topology(std::make_shared<const service_view>(context.members(), 1));
  auto sequence = make_sequence(1, {'a'});
  sequence.mutable_text()->set_prompt("a");
  sequence.set_cache_salt("tenant");
  auto& hints = *sequence.mutable_hints();
  hints.set_strict_priority(1);
  hints.set_priority(2);
  hints.set_expected_output(3);
  hints.set_pin_ms(4);
  tracker.submit(sequence, [](const auto& update) { CHECK(update.finish() == pb::UNFINISHED); }, true);

  pb::Lost lost;
  lost.set_id(context.last_id);
  tracker.on_lost(lost);
  for (auto update : {tokens_of("b"), tokens_of("", pb::MOVED)}) {
    update.set_id(context.last_id);
    tracker.on_update(4, update);
  }
  const auto arrived = through_stage(context.jobs);
  REQUIRE(arrived.size() == 3);
  for (const auto& each : arrived) {
    CHECK(each.job().sequence().prompt_size() == 2);
    CHECK(each.job().sequence().hints().SerializeAsString() == hints.SerializeAsString());
    CHECK(each.job().sequence().cache_salt() == "tenant");
  }
}

TEST_CASE("an image's file is handed out until the last sequence that has it is gone") {
  recording_context context{1};
  sequence_tracker tracker{context};
  tracker.configure(virtual_graph::routed_by().gateway);
  tracker.on_topology(std::make_shared<const service_view>(context.members(), 1));
  std::weak_ptr<const std::string> kept;
  for (const sequence_id id : {1, 2}) {
    auto sequence = make_sequence(id, {'a'});
    std::vector<std::shared_ptr<const std::string>> files;
    for (const std::string& key : {std::string{"shared"}, std::to_string(id), std::string{"shared"}}) {
      sequence.add_images()->set_key(key);
      files.push_back(std::make_shared<const std::string>("file " + key));
    }
    kept = files[1];
    tracker.submit(sequence, [](const auto& /*update*/) {}, true, files);
  }
  const auto answer_to = [&](const std::string& key) {
    tracker.on_image_wanted(7, key);
    const auto& [to, message] = context.to_workers.back();
    CHECK((to == 7 && message.image_file().key() == key));
    return message.image_file().content();
  };
  CHECK(answer_to("1") == "file 1");
  tracker.cancel(1);
  CHECK(answer_to("1").empty());
  CHECK(answer_to("shared") == "file shared");

  auto update = tokens_of("", pb::MOVED);
  update.set_id(context.last_id);
  tracker.on_update(4, update);
  CHECK(answer_to("2") == "file 2");
  update = tokens_of("b", pb::LENGTH);
  update.set_id(context.last_id);
  tracker.on_update(4, update);
  CHECK(answer_to("shared").empty());
  CHECK(kept.expired());
}

TEST_CASE("a stage may rewrite the text around images, but not their tokens") {
  const auto folder = source_path("tests/data/tokenizers/qwen");
  const auto vocabulary = must(tokenizer::load(folder));
  const std::string pad = "<|im_start|>";
  const image_token token{pad};
  const auto typed = token.escape(pad);
  const auto original = typed + pad + pad + " and " + pad;
  const std::vector<std::pair<std::string, bool>> rewrites{{"Look: " + original + "!", true},
                                                           {pad + pad + " " + pad, true},
                                                           {original + " " + pad, false},
                                                           {typed + pad + " " + pad + pad, false},
                                                           {"nothing", false}};
  for (const auto& [rewritten, passes] : rewrites) {
    pb::ToRouter job;
    job.add_path(3);
    auto& sequence = *job.mutable_job()->mutable_sequence() =
        make_sequence(1, must(token.encode(*vocabulary, original)));
    sequence.mutable_text()->set_prompt(original);
    sequence.set_image_token(*vocabulary->find(pad));
    sequence.add_images()->set_tokens(2);
    sequence.add_images()->set_tokens(1);
    const auto context = std::make_shared<recording_context>(2);
    const auto rewrite = [text = rewritten](const std::string& /*id*/, std::string& prompt, int& /*max_tokens*/) {
      prompt = text;
      return absl::OkStatus();
    };
    stage_node stage{context, rewrite, {{"", folder}}, 0ms, [&](auto task) { context->post(std::move(task)); }};
    stage.receive(job);
    context->run_tasks();
    REQUIRE(context->jobs.size() == (passes ? 1 : 0));
    if (passes)
      CHECK(std::ranges::count(context->jobs[0].job().sequence().prompt(), *vocabulary->find(pad)) == 3);
    else
      CHECK(fails_with(from_proto(context->to_gateways.at(0).report().updates(0).error()), "no longer match"));
  }
}

TEST_CASE("a stage takes idle sequences last") {
  std::vector<pb::ToRouter> jobs(5);
  for (sequence_id id = 1; auto& each : jobs) {
    each.add_path(3);
    auto& sequence = *each.mutable_job()->mutable_sequence();
    sequence.mutable_hints()->set_idle(id % 2 == 0);
    sequence.set_id(id++);
  }
  std::vector<sequence_id> order;
  for (const auto& each : through_stage(jobs))
    order.push_back(each.job().sequence().id());
  CHECK(order == std::vector<sequence_id>{1, 3, 5, 2, 4});
}

}  // namespace dynamo::test
