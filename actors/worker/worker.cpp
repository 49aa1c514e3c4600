#include "actors/worker/worker.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "engine/scheduler/pacing.hpp"

namespace dynamo {
namespace {

/// How often leases are renewed and checked, while there are any: well within the shortest `kv_lease`.
constexpr std::chrono::milliseconds tick_period{100};

scheduler_limits limits_for(const pb::WorkerSettings& settings, const executor_info& device) {
  return {.model_revision = device.weights_fingerprint,
          .block_size = static_cast<int>(settings.block_size()),
          .total_blocks = device.kv.blocks,
          .context_length = device.context_length,
          .vocab_size = device.vocab_size,
          .max_batch = static_cast<int>(settings.max_batch()),
          .prefill_chunk = static_cast<int>(settings.prefill_chunk()),
          .largest_auto_chunk = largest_chunk(settings),
          .eviction = settings.eviction(),
          .embedding_width = device.embedding_width,
          .groups = device.kv.spread.data,
          .speculates = settings.speculates() && device.checks_guesses};
}

}  // namespace

worker::worker(std::shared_ptr<node_context> context, const pb::WorkerSettings& settings, worker_hardware hardware)
    : context_{std::move(context)},
      home_{make_home()},
      peer_pull_{settings.peer_pull()},
      engine_{limits_for(settings, hardware.device->info())},
      device_{std::move(hardware.device)},
      landing_{hardware.images.landing.memory},
      cache_{home_,
             std::move(hardware.tiers),
             {.device = engine_.pool(),
              .policy = engine_.eviction(),
              .steps = steps_,
              .block_size = engine_.limits().block_size,
              .peers = [this](replica_id peer) { return peer_pull_ ? borrower_.medium_of(peer) : nullptr; }}},
      transports_{std::move(hardware.transports)},
      life_{*context_},
      jobs_{*context_},
      pools_{cache_},
      routers_{*context_, pools_, steps_},
      watchdog_{*context_, std::chrono::milliseconds{settings.step_timeout_ms()}, "step_timeout"},
      links_{*context_,      home_,           *transports_,
             engine_.pool(), device_->info(), std::chrono::milliseconds{settings.kv_lease_ms()}},
      parts_{.context = *context_,
             .engine = engine_,
             .jobs = jobs_,
             .routers = routers_,
             .links = links_,
             .lease = std::chrono::milliseconds{settings.kv_lease_ms()}},
      exporter_{parts_},
      importer_{parts_},
      lender_{parts_, cache_},
      borrower_{parts_},
      images_{parts_, home_, transports_->first(), settings, std::move(hardware.images)},
      grammars_{std::move(hardware.vocabulary), device_->info().vocab_size} {
  engine_.set_backing(cache_);
  engine_.set_measurements(steps_);
  for (const auto& [work, seconds] : device_->info().calibration)
    steps_.add(work, seconds);
}

home_thread worker::make_home() {
  const auto then_advance = [this](std::function<void()> task) {
    return [this, task = std::move(task)] {
      task();
      advance();
    };
  };
  return {.now = [this] { return context_->now(); },
          .post = [then_advance, mailbox = context_](auto task) { mailbox->post(then_advance(std::move(task))); },
          .post_after = [then_advance, this](
                            auto delay, auto task) { context_->post_after(delay, then_advance(std::move(task))); }};
}

executor_options worker::options_for(const pb::WorkerSettings& settings) {
  const auto limits = limits_for(settings, {});
  return {.kv_cache_bytes = settings.kv_cache_bytes(),
          .kv_dtype = settings.kv_dtype(),
          .block_size = limits.block_size,
          .max_step_tokens = limits.max_step_tokens(),
          .max_step_sequences = limits.max_batch,
          .quantizes = settings.quantizes()};
}

void worker::describe(pb::Replica& record) const {
  *record.mutable_kv_format() = links_.format();
  describe(*record.mutable_load());
  if (const auto spread = device_->info().kv.spread; spread.ranks() > 1) {
    record.mutable_kv_spread()->set_tensor(spread.tensor);
    record.mutable_kv_spread()->set_data(spread.data);
  }
  record.set_max_batch(engine_.limits().max_batch);
  record.set_peer_pull(peer_pull_);
  record.set_block_bytes(links_.block_bytes());
}

void worker::describe(pb::Load& load) const {
  load.set_used_blocks(engine_.pool().used());
  load.set_cached_blocks(engine_.pool().cached());
  load.set_total_blocks(engine_.pool().total());
  load.set_guessed_tokens(engine_.guessed_tokens());
  load.set_good_guesses(engine_.good_guesses());
  cache_.describe(load);
  images_.describe(load);
}

void worker::on_topology() {
  for (const auto id : jobs_.orphans())
    cancel(id);
  jobs_.on_topology();
  routers_.on_topology();
  exporter_.on_topology();
  importer_.on_topology();
  links_.on_topology();
  borrower_.on_topology();
  images_.on_topology();
  finish_handshake();
  look_for_heir();
  advance();
}

void worker::receive(pb::ToWorker& message) {
  const auto from = message.header().from();
  switch (message.body_case()) {
    case pb::ToWorker::kJob:
      if (accept(*message.mutable_job()))
        start(*message.mutable_job());
      break;
    case pb::ToWorker::kCancel:
      cancel(message.cancel());
      break;
    case pb::ToWorker::kCredit:
      engine_.grant(message.credit().id(), static_cast<int>(message.credit().credit()));
      break;
    case pb::ToWorker::kKvHello:
      links_.on_hello(from, message.kv_hello());
      break;
    case pb::ToWorker::kKvHelloReply:
      links_.on_hello_reply(from, message.kv_hello_reply());
      finish_handshake();
      break;
    case pb::ToWorker::kKvOffer:
      if (accept(*message.mutable_kv_offer()))
        importer_.on_offer(from, message.kv_offer());
      else
        importer_.send_done(from, message.kv_offer().sequence().id());
      break;
    case pb::ToWorker::kKvWant:
      exporter_.on_want(message.kv_want());
      break;
    case pb::ToWorker::kKvBlocks:
      importer_.on_blocks(message.kv_blocks());
      break;
    case pb::ToWorker::kKvDone:
      exporter_.on_done(from, message.kv_done());
      break;
    case pb::ToWorker::kKvClosed:
      importer_.on_closed(message.kv_closed());
      break;
    case pb::ToWorker::kKvRenew:
      exporter_.on_renew(message.kv_renew());
      importer_.on_renew(message.kv_renew());
      break;
    case pb::ToWorker::kInquire:
      if (!jobs_.has(message.inquire()))
        jobs_.report_missing(from, message.inquire(), {});
      break;
    case pb::ToWorker::kWantSnapshot:
      routers_.on_snapshot_wanted(from);
      break;
    case pb::ToWorker::kCleared:
      life_.on_cleared(from);
      break;
    case pb::ToWorker::kKvAsk:
      lender_.on_ask(from, message.kv_ask());
      break;
    case pb::ToWorker::kKvLent:
      borrower_.on_lent(message.kv_lent());
      break;
    case pb::ToWorker::kKvCheck:
      lender_.on_check(from, message.kv_check());
      break;
    case pb::ToWorker::kKvChecked:
      borrower_.on_checked(message.kv_checked());
      break;
    case pb::ToWorker::kImageFile:
      if (auto* tower = images_.tower())
        tower->on_file(from, *message.mutable_image_file());
      break;
    case pb::ToWorker::kEmbeddings:
      images_.receive(from, message.embeddings());
      break;
    case pb::ToWorker::kWeightsAsk:  // These three are served before they get here.
    case pb::ToWorker::kWeightsOffer:
    case pb::ToWorker::kWeightsDone:
    case pb::ToWorker::kMedia:
    case pb::ToWorker::BODY_NOT_SET:
      break;
  }
  advance();
}

bool worker::accept(pb::Job& job) {
  auto& sequence = *job.mutable_sequence();
  const auto& device = device_->info();
  if (device.echoes)
    sequence.mutable_stop()->clear_stop_tokens();
  if (device.echoes && device.embedding_width == 0)
    sequence.clear_images();  // It returns their placeholders.
  const bool unlimited = std::int64_t{sequence.prompt_size()} + sequence.stop().max_tokens() >= device.context_length;
  if (unlimited && device.default_output > 0)
    sequence.mutable_stop()->set_max_tokens(
        std::max<std::uint32_t>(device.default_output, sequence.stop().min_tokens()));
  if (job.decode_worker() == context_->id() && !context_->members().has(job.gateway())) {
    jobs_.report_missing(job.router(), sequence.id(), {context_->id()});
    return false;
  }
  if (job.kv_source() == context_->id())
    job.set_last_resort(true);  // If it is to generate here again, no peer had room.
  if (!jobs_.open(job))
    return false;
  if (!sequence.grammar().empty() && device.echoes) {
    jobs_.fail(sequence.id(), invalid("the echo engine cannot make its reply follow a schema"));
    return false;
  }
  if (!grammars_.can_compile())
    sequence.clear_grammar();  // A simulated reply has no meaning anyway.
  if (!sequence.grammar().empty() && job.decode_worker() == context_->id())
    compile_grammar(sequence);
  images_.open(job);
  return true;
}

void worker::compile_grammar(const pb::Sequence& sequence) {
  grammars_.compile(sequence, [this, id = sequence.id()](absl::StatusOr<std::shared_ptr<token_constraint>> compiled) {
    home_.post([this, id, compiled = std::move(compiled)] {
      if (compiled.ok()) {
        engine_.constrain(id, *compiled);
      } else if (jobs_.has(id)) {
        jobs_.fail(id, compiled.status());
        cancel(id);
      }
    });
  });
}

void worker::start(pb::Job& job) {
  const auto id = job.sequence().id();
  if (job.decode_worker() != context_->id()) {
    exporter_.offer(job);
    return;
  }
  const auto status =
      engine_.add(job.sequence(), duty::generate, job.credit(), context_->now(), peer_hint_of(job, *context_));
  if (status.ok())
    jobs_.note_arrival(id);
  else
    jobs_.fail(id, status);
}

void worker::cancel(sequence_id id) {
  // First, so that a prefill worker ends the booking itself: its offer may have been lost with a link.
  jobs_.close(id);
  exporter_.cancel(id);
  importer_.cancel(id);
  grammars_.cancel(id);
  engine_.remove(id);
}

void worker::finish_handshake() {
  const auto outcome = context_->members().proto().linking() ? std::nullopt : links_.handshake();
  if (outcome && !std::exchange(handshake_over_, true) && !outcome->ok())
    context_->report_failure(*outcome);
  life_.on_topology(/*prepared=*/outcome && outcome->ok());
}

void worker::look_for_heir() {
  heir_tokens_ = 0;
  const auto& self = *context_->members().find(context_->id());
  has_decoded_ = has_decoded_ || self.role() == pb::DECODE;
  const bool has_left_decoding = has_decoded_ && self.role() == pb::PREFILL;
  if (!life_.draining() && !has_left_decoding)
    return;
  for (const auto* peer : context_->members().with_role(pb::DECODE))
    if (peer->state() == pb::Replica::READY && peer->model() == self.model() &&
        check_same_format(self.kv_format(), peer->kv_format()).ok())
      heir_tokens_ = std::max(heir_tokens_, pool_tokens(*peer));
  if (heir_tokens_ >= pool_tokens(self))
    heir_tokens_ = std::numeric_limits<std::int64_t>::max();
}

/// A moved sequence leaves its blocks in the cache. Its next attempt has this worker for its prefill worker, and finds
/// them there unless new work has evicted them, which never comes to a worker that drains.
void worker::move_sequences() {
  for (const auto id : engine_.movable()) {
    if (!jobs_.may_move(id, heir_tokens_))
      continue;
    engine_.remove(id);
    pb::SequenceUpdate update;
    update.set_id(id);
    update.set_finish(pb::MOVED);
    jobs_.add_update(std::move(update));
  }
}

/// True if there may be new work for the device.
bool worker::serve_images() {
  const bool changed = images_.advance();
  const auto failures = images_.take_failures();
  for (const auto& [id, cause] : failures) {
    if (!jobs_.has(id))
      continue;
    jobs_.fail(id, cause);
    exporter_.abandon(id);
    engine_.remove(id);
  }
  return changed || !failures.empty();
}

/// A tower shares the cores with the steps, so the two take turns, and it does the least that it can in each.
void worker::use_device() {
  auto* tower = images_.tower();
  if (is_lost_ || (tower != nullptr && tower->is_running()))
    return;
  if (launched_ == finished_) {
    const auto encode = [tower] { return tower != nullptr && tower->launch(/*most_tokens=*/1); };
    encoded_last_ = (!encoded_last_ && encode()) || (!start_step() && encode());
  }
  if (launched_ - finished_ == 1 && device_->info().steps_in_flight > 1)
    if (const auto* plan = engine_.plan_ahead(context_->now()))
      launch(*plan);
}

bool worker::start_step() {
  const auto* plan = engine_.plan_step(context_->now());
  if (plan != nullptr)
    launch(*plan);
  return plan != nullptr;
}

void worker::launch(const batch_plan& plan) {
  if (launched_ == finished_)
    watchdog_.on_launch();
  auto& next = in_flight_[launched_++ % in_flight_.size()];
  next.work = plan.work();
  next.started = context_->now();
  device_->launch(plan, [this, &next](absl::StatusOr<std::vector<sample_result>> results) {
    next.results = std::move(results);
    context_->post([this] {
      finish_step();
      advance();
    });
  });
}

void worker::finish_step() {
  const auto& [work, started, results] = in_flight_[finished_++ % in_flight_.size()];
  watchdog_.on_completion();
  steps_.add(work, to_seconds(context_->now() - started));
  if (is_lost_)
    return;
  if (!results.ok()) {
    is_lost_ = true;  // No other step starts before the supervisor ends this replica.
    context_->report_failure(results.status());
    return;
  }
  if (launched_ > finished_) {
    watchdog_.on_launch();
    in_flight_[finished_ % in_flight_.size()].started = context_->now();
  }
  for (auto& update : engine_.complete(*results, context_->now())) {
    if (update.has_prefill()) {
      auto& record = *update.mutable_prefill();
      record.set_decode_worker(context_->id());
      if (record.prefill_worker() == 0)
        record.set_prefill_worker(context_->id());
    }
    jobs_.add_update(std::move(update));
  }
}

void worker::tick() {
  tick_due_ = false;
  exporter_.tick();
  importer_.tick();
  borrower_.tick();
  links_.tick();
  images_.tick();
}

void worker::advance() {
  const auto preemptions = engine_.preemptions();
  if (heir_tokens_ > 0)
    move_sequences();
  engine_.admit(context_->now());
  while (const auto idle = engine_.idle_in_the_way()) {
    jobs_.fail(*idle, absl::ResourceExhaustedError("the worker needs the room for a request"));
    cancel(*idle);
    engine_.admit(context_->now());
  }
  importer_.request_reserved();
  serve_images();
  do {
    use_device();
    importer_.request_reserved();  // Planning may have preempted a sequence, and so made room.
  } while (serve_images());
  if (engine_.preemptions() != preemptions)
    spdlog::debug("worker {} is out of KV blocks and has preempted a sequence", context_->id());
  exporter_.announce_blocks();

  // Routers first: a client that has its last token may send its next request at once.
  const auto on_hand = engine_.on_hand();
  routers_.flush(on_hand, jobs_.take_statuses());
  load_.Clear();
  describe(load_);
  load_.set_prefill_tokens(static_cast<std::uint32_t>(on_hand.work.prompt_tokens));
  jobs_.flush(load_);
  const bool waits = exporter_.busy() || importer_.busy() || borrower_.busy() || links_.busy() || images_.busy();
  if ((waits || (heir_tokens_ > 0 && !jobs_.empty())) && !std::exchange(tick_due_, true))
    home_.post_after(tick_period, [this] { tick(); });
}

}  // namespace dynamo
