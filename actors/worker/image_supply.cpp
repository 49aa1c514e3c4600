#include "actors/worker/image_supply.hpp"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "actors/encoder/embedding_messages.hpp"
#include "actors/encoder/encoder_choice.hpp"
#include "base/log.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

/// Before the encoders that have all been tried are asked again.
constexpr std::chrono::milliseconds retry_pause{200};

}  // namespace

image_supply::image_supply(worker_parts& parts, const home_thread& home, bulk_transport& transport,
                           const pb::WorkerSettings& settings, image_hardware hardware)
    : parts_{parts}, context_{parts.context}, reader_{context_, home, transport, hardware.landing, parts.lease} {
  if (hardware.tower)
    tower_.emplace(context_, settings, std::move(hardware.tower), home.post);
}

void image_supply::describe(pb::Load& load) const {
  if (tower_)
    tower_->queue().describe(*load.mutable_encoder());
}

void image_supply::open(const pb::Job& job) {
  const auto& sequence = job.sequence();
  if (sequence.images().empty())
    return;
  auto& opened = requests_[sequence.id()] = {.images = {sequence.images().begin(), sequence.images().end()},
                                             .encoders = {job.encoders().begin(), job.encoders().end()},
                                             .since = context_.now() - from_seconds(sequence.waited_ms() / 1000)};
  opened.encoders.resize(opened.images.size());
  opened.common.set_cache_salt(sequence.cache_salt());
  *opened.common.mutable_hints() = sequence.hints();
  opened.common.set_gateway(job.gateway());
  opened.common.set_router(job.router());
  opened.common.set_sequence(sequence.id());
}

void image_supply::on_topology() {
  routes_.reset();
  reader_.on_topology();
  if (tower_)
    tower_->on_topology();
  for (auto& entry : fetches_) {
    auto& run = entry.second.current;
    if (run.id == 0)
      continue;
    if (const auto* encoder = context_.members().find(run.encoder))
      run.drains = encoder->state() == pb::Replica::DRAINING;
    else
      lose(entry, "it has left the graph", /*died=*/!run.drains);
  }
}

image_supply::fetch_entry* image_supply::find_attempt(replica_id encoder, std::uint64_t id) {
  const auto found = by_attempt_.find(id);
  if (found == by_attempt_.end())
    return nullptr;
  auto& entry = *fetches_.find(found->second);
  return entry.second.current.encoder == encoder ? &entry : nullptr;
}

void image_supply::receive(replica_id from, const std::string& bytes) {
  pb::EmbeddingMessage message;
  if (!message.ParseFromString(bytes))
    return;
  if (message.has_hello()) {
    reader_.on_hello(from, message.hello());
  } else if (message.has_renew()) {
    for (const auto id : message.renew().ids())
      if (auto* entry = find_attempt(from, id))
        entry->second.current.expires = context_.now() + parts_.lease;
  } else if (auto* launched = find_attempt(from, message.started())) {
    launched->second.current.started = true;
    launched->second.stranded_since.reset();
  } else if (auto* offered = find_attempt(from, message.offer().id())) {
    on_offer(*offered, message.offer());
  } else if (auto* closed = find_attempt(from, message.closed().id())) {
    const auto outcome = from_proto(message.closed().error());
    if (auto& read = closed->second.current.unconfirmed; outcome.ok() && read)
      finish(*closed, *std::move(read));
    else
      on_refusal(*closed, outcome);
  }
}

void image_supply::on_offer(fetch_entry& entry, const pb::EmbeddingOffer& offer) {
  auto& run = entry.second.current;
  run.started = false;  // The image has done the encoder no harm.
  const auto& image = requests_.at(entry.first.sequence).images[entry.first.image];
  const auto bytes = sizeof(float) * image.tokens() * parts_.engine.limits().embedding_width;
  std::size_t offered = 0;
  for (const auto& each : offer.extents())
    offered += each.bytes();
  if (offered != bytes) {
    lose(entry, fmt::format("it offers {} bytes, and the image takes {}", offered, bytes));
    return;
  }
  // The entry outlasts the read, since `end_attempt` cancels that.
  reader_.read(run.encoder, offer, bytes, [this, &entry, was_cached = offer.was_cached()](auto values) {
    if (!values.ok()) {
      lose(entry, message_of(values.status()));
      return;
    }
    auto& read = entry.second.current;
    read.unconfirmed = image_embeddings{*std::move(values), read.encoder, was_cached};
    tell_of_embeddings(context_, read.encoder, [&](auto& message) { message.set_done(read.id); });
  });
}

void image_supply::on_refusal(fetch_entry& entry, const absl::Status& cause) {
  auto& open = entry.second;
  if (absl::IsInvalidArgument(cause)) {
    end_attempt(open);
    fail(entry, cause.code(), message_of(cause));
  } else if (absl::IsUnavailable(cause)) {
    end_attempt(open);
    open.obstacle = message_of(cause);
    open.stranded_since = open.stranded_since.value_or(context_.now());
  } else {
    lose(entry, message_of(cause));
  }
}

void image_supply::end_attempt(fetch& open) {
  const auto run = std::exchange(open.current, {});
  if (run.id == 0)
    return;
  by_attempt_.erase(run.id);
  reader_.cancel(run.id);
  if (tower_)
    tower_->queue().drop({run.encoder, run.id});
  else if (!run.unconfirmed)
    tell_of_embeddings(context_, run.encoder, [&](auto& message) { message.set_done(run.id); });
}

void image_supply::lose(fetch_entry& entry, const std::string& cause, bool died) {
  auto& open = entry.second;
  log_event(spdlog::level::warn, "an image's embeddings cannot come from an encoder",
            {{"encoder_id", open.current.encoder}, {"cause", cause}});
  open.deaths += died && open.current.started ? 1 : 0;
  ++open.losses;
  open.stranded_since.reset();
  end_attempt(open);
  if (open.deaths >= most_deaths)
    fail(entry, absl::StatusCode::kUnavailable,
         fmt::format("cannot be encoded: {} encoders have died while at work on it", open.deaths));
  else if (open.losses >= most_losses)
    fail(entry, absl::StatusCode::kUnavailable,
         fmt::format("cannot be encoded: an encoder has failed {} times, lastly because {}", open.losses, cause));
}

void image_supply::finish(fetch_entry& entry, image_embeddings embeddings) {
  const auto need = entry.first;
  end_attempt(entry.second);
  fetches_.erase(need);
  parts_.engine.supply_image(need, std::move(embeddings), context_.now());
}

/// The entry stays, with no further attempt, until the caller has ended its sequence.
void image_supply::fail(const fetch_entry& entry, absl::StatusCode code, const std::string& predicate) {
  const auto [sequence, image] = entry.first;
  if (std::ranges::count(failures_, sequence, &failure::first) == 0)
    failures_.emplace_back(
        sequence, make_error(code, "image {} of {} {}", image + 1, requests_.at(sequence).images.size(), predicate));
}

void image_supply::tick() {
  reader_.tick();
  if (tower_)
    return;
  std::map<replica_id, pb::EmbeddingRenew> renewals;
  for (auto& entry : fetches_) {
    if (const auto& run = entry.second.current; run.id != 0 && run.expires <= context_.now())
      lose(entry, "it has fallen silent");
    else if (run.id != 0)
      renewals[run.encoder].add_ids(run.id);
  }
  for (const auto& entry : renewals)
    tell_of_embeddings(context_, entry.first, [&](auto& message) { *message.mutable_renew() = entry.second; });
}

const pb::Replica* image_supply::choose(const fetch_entry& entry) const {
  const auto& self = *context_.members().find(context_.id());
  if (tower_)
    return &self;
  const auto& asked = requests_.at(entry.first.sequence);
  const auto digest = image_digest(asked.images[entry.first.image].key(), asked.common.cache_salt());
  const auto drawback = [&](const pb::Replica& encoder) {
    return std::tuple{entry.second.tried.contains(encoder.id()), encoder.state() != pb::Replica::READY,
                      encoder.id() != asked.encoders[entry.first.image], encoder_distance(digest, encoder.id())};
  };
  const pb::Replica* best = nullptr;
  for (const auto* encoder : context_.members().with_role(pb::ENCODE))
    if (encoder->state() != pb::Replica::STARTING && can_supply(*encoder, self) &&
        (best == nullptr || drawback(*encoder) < drawback(*best)))
      best = encoder;
  return best;
}

bool image_supply::start(fetch_entry& entry) {
  auto& open = entry.second;
  const auto now = context_.now();
  const auto* encoder = choose(entry);
  if (encoder == nullptr) {
    wait_for_encoder(entry);
    return false;
  }
  if (!open.tried.insert(encoder->id()).second) {
    open.tried.clear();
    open.not_before = now + retry_pause;
    if (now - open.stranded_since.value_or(now) > patience)
      fail(entry, absl::StatusCode::kUnavailable, "cannot be encoded: " + open.obstacle);
    return false;
  }
  open.current = {.id = ++last_id_,
                  .encoder = encoder->id(),
                  .expires = now + parts_.lease,
                  .drains = encoder->state() == pb::Replica::DRAINING};
  by_attempt_.emplace(last_id_, entry.first);
  const auto& asked = requests_.at(entry.first.sequence);
  auto wanted = asked.common;
  wanted.set_id(last_id_);
  *wanted.mutable_image() = asked.images[entry.first.image];
  wanted.set_waited_ms(to_milliseconds(now - asked.since));
  wanted.set_suspect(open.deaths > 0);
  if (tower_)
    tower_->want(context_.id(), wanted);
  else
    tell_of_embeddings(context_, encoder->id(), [&](auto& message) { message.mutable_want()->Swap(&wanted); });
  return true;
}

void image_supply::wait_for_encoder(fetch_entry& entry) {
  const auto& members = context_.members();
  if (!routes_)
    routes_.emplace(members);
  const auto& model = members.find(context_.id())->model();
  bool sleeps = false;
  bool is_expected = members.proto().linking();
  bool is_starting = false;
  bool differs = false;
  for (const auto& group : routes_->groups()) {
    if (group.sample->role() != pb::ENCODE || group.sample->model() != model)
      continue;
    sleeps |= group.sleeps;
    is_expected |= group.is_expected;
    is_starting |= group.has_starting || (group.is_expected && group.sample->id() != 0);
    differs |= !group.usable.empty();
  }
  const auto now = context_.now();
  auto& since = entry.second.stranded_since;
  if (!since || (sleeps && is_starting))  // A start ends within its own timeout, and then the pool sleeps no more.
    since = now;
  const auto limit = sleeps ? 2 * patience : patience;
  const bool may_come = sleeps || is_expected || is_starting;
  if (may_come && now - *since <= limit)
    return;
  fail(entry, absl::StatusCode::kUnavailable,
       fmt::format("cannot be encoded: {}{}",
                   differs ? "the model's encoders have other weights than its workers"
                           : "the model's encode node has no replica that is ready and can be reached",
                   may_come ? fmt::format(", after {}s", limit.count()) : ""));
}

bool image_supply::take_own_news() {
  const auto all = tower_->queue().take_news();
  for (const auto& news : all) {
    auto* entry = find_attempt(news.id.first, news.id.second);
    if (entry != nullptr && news.what == encode_news::kind::ready)
      finish(*entry, {tower_->queue().values_of(news.id), context_.id(), news.was_cached});
    else if (entry != nullptr && news.what == encode_news::kind::refused)
      on_refusal(*entry, news.cause);
  }
  return !all.empty();
}

bool image_supply::advance() {
  bool changed = tower_ && take_own_news();
  if (requests_.empty())
    return changed;
  const auto now = context_.now();
  const auto needs = parts_.engine.needed_images(now);
  const std::set<image_need> needed{needs.begin(), needs.end()};
  for (auto next = fetches_.begin(); next != fetches_.end();) {
    const auto current = next++;
    if (!needed.contains(current->first)) {
      end_attempt(current->second);
      fetches_.erase(current);
    }
  }
  std::erase_if(requests_, [this](const auto& entry) { return !parts_.jobs.has(entry.first); });
  for (const auto& need : needs) {
    if (!requests_.contains(need.sequence) || std::ranges::count(failures_, need.sequence, &failure::first) > 0)
      continue;
    if (auto& entry = *fetches_.try_emplace(need).first; entry.second.current.id == 0 && entry.second.not_before <= now)
      changed |= start(entry);
  }
  if (tower_) {
    changed |= take_own_news();
    tower_->ask_for_files();
  }
  return changed;
}

}  // namespace dynamo
