#include "engine/kv/tiers/store_tier.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/log.hpp"

namespace dynamo {
namespace {

constexpr int loads_at_once = 2;
constexpr std::size_t most_unwritten_chains = 1024;
constexpr std::size_t most_holes = 4096;

}  // namespace

store_tier::store_tier(const home_thread& home, std::string_view key, const disk_store& store, host_tier& host,
                       const eviction_policy& policy)
    : home_{home}, key_{key}, medium_{*store.medium}, host_{host} {
  if (store.capacity == 0)
    return;
  auto& index = index_.emplace(store.capacity, policy);
  for (const auto& hash : store.found) {
    const auto id = index.allocate();
    index.publish(id, hash, {});
    index.release(id);
  }
}

void store_tier::note_fault(fault_gate* gate, const absl::Status& cause) {
  ++failures_;
  const auto now = home_.now();
  if (gate != nullptr)
    gate->on_failure(now);
  const auto warn = [&](std::string_view message) {
    log_event(spdlog::level::warn, message, {{"tier", key_}, {"cause", message_of(cause)}});
  };
  if (absl::IsDataLoss(cause)) {
    warn("a stored KV block is damaged, and is computed again");
  } else if (gate == nullptr) {
    if (losses_.is_new(now))
      warn("a KV tier has lost blocks, which are computed again");
  } else if (outage_.is_new(now)) {
    warn("a KV tier is failing, and is passed over until it works");
    is_logged_as_failing_ = true;
  }
}

void store_tier::note_success(fault_gate& gate) {
  const bool has_recovered = gate.has_failed();
  gate.on_success();
  if (has_recovered && std::exchange(is_logged_as_failing_, false))
    log_event(spdlog::level::info, "a KV tier works again", {{"tier", key_}});
}

std::function<bool()> store_tier::watch(int blocks, std::function<void()> give_up) {
  const auto settled = std::make_shared<bool>(false);
  const auto patience = patience_for(blocks * host_.sizes().block_bytes);
  home_.post_after(patience, [this, settled, patience, give_up = std::move(give_up)] {
    if (std::exchange(*settled, true))
      return;
    ++overdue_;
    note_fault(&reads_, make_error(absl::StatusCode::kDeadlineExceeded, "it has not answered within {:.0f} ms",
                                   to_milliseconds(patience)));
    give_up();
    start_loads();
  });
  return [this, settled] {
    const bool late = std::exchange(*settled, true);
    overdue_ -= late ? 1 : 0;
    return !late;
  };
}

void store_tier::find(const block_chain& hashes, std::function<void(int)> done) {
  auto is_in_time = watch(0, [done] { done(0); });
  medium_.find(hashes, home_.bring([this, is_in_time = std::move(is_in_time),
                                    done = std::move(done)](const transfer_result& result) {
    if (!is_in_time())
      return;
    if (!result.status.ok() && !absl::IsNotFound(result.status))
      note_fault(&reads_, result.status);
    done(result.blocks);
  }));
}

void store_tier::load(chain_part part, std::function<void(host_tier::slots)> done) {
  loads_.push_back({std::move(part), std::move(done)});
  start_loads();
}

void store_tier::start_loads() {
  while (!loads_.empty() && (loading_ < loads_at_once || !is_readable())) {
    auto request = std::move(loads_.front());
    loads_.pop_front();
    if (is_readable())
      start_load(std::move(request));
    else
      home_.post([done = std::move(request.done)] { done({}); });
  }
}

void store_tier::start_load(load_request request) {
  int count = std::min(request.part.size(), host_.sizes().batch);
  std::vector<block_id> held;
  if (index_) {
    held = index_->acquire_run(std::span{request.part.hashes}.first(count));
    count = static_cast<int>(held.size());
  }
  ++loading_;
  auto is_in_time = watch(count, [done = request.done] { done({}); });
  auto batch = request.part.slice(0, count);
  host_.load(medium_, std::move(batch),
             [this, held, is_in_time = std::move(is_in_time), request = std::move(request)](
                 host_tier::slots slots, const absl::Status& status) {
               --loading_;
               if (index_)
                 index_->release(held);
               if (is_in_time()) {
                 on_loaded(request.part, static_cast<int>(slots.size()), status);
                 request.done(std::move(slots));
               } else {
                 host_.pool().release(slots);
               }
               start_loads();
             });
}

void store_tier::on_loaded(const chain_part& part, int blocks, const absl::Status& status) {
  if (status.ok()) {
    if (blocks > 0)
      note_success(reads_);
    return;
  }
  if (!absl::IsNotFound(status) && !absl::IsDataLoss(status)) {
    note_fault(&reads_, status);
    return;
  }
  if (index_ || absl::IsDataLoss(status))
    note_fault(nullptr, status);
  // The rest is computed now, and written afresh: whatever befell this block may have befallen those too.
  const auto lost = std::span{part.hashes}.subspan(blocks);
  if (!index_) {
    if (holes_.size() >= most_holes)
      holes_.clear();
    holes_.insert(lost.front());
    return;
  }
  for (const auto& hash : lost)
    index_->forget(hash);
  medium_.erase({lost.begin(), lost.end()});
}

void store_tier::keep(chain_part chain) {
  if (unwritten_.size() >= most_unwritten_chains) {
    note_fault(nullptr, absl::ResourceExhaustedError("it does not keep up with the writes"));
    return;
  }
  unwritten_.push_back(std::move(chain));
  if (unwritten_.size() == 1)
    start_writing();
}

void store_tier::start_writing() {
  const auto& chain = unwritten_.front();
  if (index_) {
    for (int index = 0; index < chain.size(); ++index) {
      if (const auto id = index_->acquire(chain.hashes[index])) {
        kept_.push_back(*id);
        index_->touch(chain.hashes[index], chain.stamp(index));
      }
    }
  }
  if (index_ || !writes_.is_open(home_.now())) {
    home_.post([this] { write_from(0); });
    return;
  }
  medium_.find(chain.hashes, home_.bring([this](const transfer_result& result) {
    if (!result.status.ok() && !absl::IsNotFound(result.status))
      note_fault(&writes_, result.status);
    const auto& hashes = unwritten_.front().hashes;
    const auto hole = std::find_if(hashes.begin(), hashes.begin() + result.blocks,
                                   [this](const block_hash& hash) { return holes_.contains(hash); });
    write_from(static_cast<int>(hole - hashes.begin()));
  }));
}

void store_tier::write_from(int next) {
  const auto& chain = unwritten_.front();
  const auto is_stored = [&](int index) { return index_ && index_->contains(chain.hashes[index]); };
  while (next < chain.size() && is_stored(next))
    ++next;
  int count = 0;
  while (count < host_.sizes().batch && next + count < chain.size() && !is_stored(next + count))
    ++count;
  if (count == 0 || !writes_.is_open(home_.now())) {
    finish_writing();
    return;
  }
  const auto part = chain.slice(next, count);
  host_.save(part, [this, part](const host_tier::slots& slots) { write(part, slots); });
}

void store_tier::write(const chain_part& part, const host_tier::slots& slots) {
  block_medium::batch batch;
  block_chain evicted;
  for (std::size_t index = 0; index < slots.size() && (!index_ || index_->available() > 0); ++index) {
    if (index_ && index_->free() == 0)
      evicted.push_back(index_->evict());
    batch.push_back({.hash = part.hashes[index], .here = slots[index], .there = index_ ? index_->allocate() : 0});
  }
  if (batch.empty()) {
    host_.pool().release(slots);
    finish_writing();
    return;
  }
  if (!evicted.empty())
    medium_.erase(evicted);
  medium_.write(batch, home_.bring([this, part, slots, batch](const transfer_result& result) {
    host_.pool().release(slots);
    written_ += result.blocks;
    for (int index = 0; index < std::ssize(batch); ++index) {
      holes_.erase(batch[index].hash);
      if (index_)
        kept_.push_back(batch[index].there);
      if (index_ && index < result.blocks)
        index_->publish(batch[index].there, batch[index].hash, part.stamp(index));
    }
    if (result.status.ok())
      note_success(writes_);
    else
      note_fault(&writes_, result.status);
    write_from(part.first - unwritten_.front().first + result.blocks);
  }));
}

void store_tier::finish_writing() {
  if (index_)
    index_->release(std::exchange(kept_, {}));
  unwritten_.pop_front();
  if (!unwritten_.empty())
    start_writing();
}

}  // namespace dynamo
