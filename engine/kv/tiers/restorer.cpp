#include "engine/kv/tiers/restorer.hpp"

#include <algorithm>
#include <optional>
#include <utility>

namespace dynamo {

struct restorer::job {
  block_table* table = nullptr;  // Null once it is cancelled.
  peer_hint hint;
  std::function<void(pb::Restored)> done;
  int wanted = 0;
  time_point started;
  time_point run_started;
  std::optional<int> object_end;  // The first block that the object store lacks.
  std::array<int, pb::Tier_ARRAYSIZE> restored{};
  std::array<bool, pb::Tier_ARRAYSIZE> spent{};  // It has nothing more for this sequence.

  chain_part next(int blocks) const {
    const auto hashes = table->reusable().first(blocks);
    return {{hashes.begin(), hashes.end()}, table->computed_blocks(), table->use()};
  }
};

int restorer::expected_blocks(std::span<const block_hash> chain, const peer_hint& hint) const {
  const auto* disk = from_.disk != nullptr && from_.disk->is_readable() ? from_.disk->index() : nullptr;
  const auto lacking = std::ranges::find_if_not(chain, [&](const block_hash& hash) {
    return from_.device.contains(hash) || from_.host.pool().contains(hash) || (disk != nullptr && disk->contains(hash));
  });
  const auto here = static_cast<int>(lacking - chain.begin());
  return hint.blocks > here && is_worth_pulling(hint.peer, here, hint.blocks - here) ? hint.blocks : here;
}

bool restorer::beats_computing(const transfer_meter& source, int first, int blocks, double delay) const {
  const double seconds = delay + source.seconds_per_unit(home_.now()) * blocks * block_size_;
  if (seconds == 0 || !steps_.has_seen_prompt())
    return true;
  step_work work;
  work.add_prompt(first * block_size_, (first + blocks) * block_size_);
  return seconds <= steps_.costs().of_prompts(work);
}

bool restorer::is_worth_pulling(replica_id peer, int first, int blocks) const {
  const auto found = peers_.find(peer);
  return found == peers_.end() || beats_computing(found->second, first, blocks);
}

void restorer::note_pull(replica_id peer, int blocks, time_point::duration took) {
  const auto now = home_.now();
  if (!peers_.contains(peer))
    absl::erase_if(peers_, [now](const auto& entry) { return entry.second.seconds_per_unit(now) == 0; });
  peers_[peer].add(blocks * block_size_, took, now);
}

bool restorer::start(block_table& table, const peer_hint& hint, std::function<void(pb::Restored)> done) {
  const auto work = std::make_shared<job>(job{.table = &table,
                                              .hint = hint,
                                              .done = std::move(done),
                                              .wanted = static_cast<int>(table.reusable().size()),
                                              .started = home_.now()});
  if (!start_next(work)) {
    count_sought(*work);
    return false;
  }
  jobs_[&table] = work;
  return true;
}

void restorer::cancel(const block_table& table) {
  if (const auto entry = jobs_.extract(&table)) {
    count_sought(*entry.mapped());
    entry.mapped()->table = nullptr;
  }
}

bool restorer::start_next(const job_ptr& work) {
  const auto lacking = work->table->reusable();
  if (lacking.empty())
    return false;
  work->run_started = home_.now();
  if (!work->spent[pb::HOST]) {
    if (const auto slots = from_.host.pool().acquire_run(lacking); !slots.empty()) {
      copy_from_host(work, pb::HOST, slots);
      return true;
    }
  }
  return try_store(work, pb::DISK, from_.disk) || try_peer(work) || try_store(work, pb::OBJECT, from_.object);
}

bool restorer::try_store(const job_ptr& work, pb::Tier tier, store_tier* store) {
  if (store == nullptr || work->spent[tier] || !store->is_readable())
    return false;
  const auto lacking = work->table->reusable();
  const int first = work->table->computed_blocks();
  if (store->index() == nullptr && !work->object_end) {
    if (!beats_computing(accounts_[tier].meter, first, static_cast<int>(lacking.size()),
                         lookups_.seconds_per_unit(home_.now())))
      return false;
    store->find({lacking.begin(), lacking.end()}, [this, work, first, store](int blocks) {
      if (store->is_readable())  // A fault is no measure of its speed.
        lookups_.add(1, home_.now() - work->run_started, home_.now());
      work->object_end = first + blocks;
      go_on(work);
    });
    return true;
  }
  const int blocks = store->index() != nullptr ? store->index()->run_of(lacking) : work->object_end.value_or(0) - first;
  if (blocks <= 0 || !beats_computing(accounts_[tier].meter, first, blocks))
    return false;
  store->load(work->next(blocks), [this, work, tier](const host_tier::slots& slots) {
    if (!slots.empty() && work->table != nullptr) {
      copy_from_host(work, tier, slots);
      return;
    }
    from_.host.pool().release(slots);
    work->spent[tier] = true;
    go_on(work);
  });
  return true;
}

bool restorer::try_peer(const job_ptr& work) {
  const int first = work->table->computed_blocks();
  const int blocks = std::min(work->hint.blocks - first, static_cast<int>(work->table->reusable().size()));
  if (blocks <= 0 || work->spent[pb::PEER] || !is_worth_pulling(work->hint.peer, first, blocks))
    return false;
  auto* medium = from_.peers(work->hint.peer);
  if (medium != nullptr)
    copy_to_device(work, pb::PEER, *medium, blocks, {});
  return medium != nullptr;
}

void restorer::copy_from_host(const job_ptr& work, pb::Tier origin, const host_tier::slots& slots) {
  copy_to_device(work, origin, from_.host.medium(), static_cast<int>(slots.size()), slots);
}

/// The copy holds its targets itself, so that nobody else gets one while a byte could still land in it.
void restorer::copy_to_device(const job_ptr& work, pb::Tier origin, block_medium& medium, int blocks,
                              host_tier::slots slots) {
  auto part = work->next(blocks);
  const auto reserved = work->table->blocks().subspan(part.first, blocks);
  block_medium::batch batch;
  for (int index = 0; index < blocks; ++index) {
    from_.device.retain(reserved[index]);
    batch.push_back({.hash = part.hashes[index], .here = reserved[index], .there = slots.empty() ? 0 : slots[index]});
  }
  medium.read(
      std::move(batch),
      home_.bring([this, work, origin, part = std::move(part), slots = std::move(slots),
                   targets = std::vector<block_id>{reserved.begin(), reserved.end()}](const transfer_result& result) {
        for (int index = 0; index < result.blocks; ++index)
          from_.device.publish(targets[index], part.hashes[index], part.stamp(index));
        if (work->table != nullptr)
          work->table->reuse_cached();
        from_.device.release(targets);
        from_.host.pool().release(slots);

        auto& source = accounts_[origin];
        const auto took = home_.now() - work->run_started;
        const bool failed = !result.status.ok() && !absl::IsNotFound(result.status);
        source.failures += failed ? 1 : 0;
        source.restored_blocks += result.blocks;
        source.seconds += to_milliseconds(took) / 1000;
        if (result.blocks > 0)
          source.meter.add(result.blocks * block_size_, took, home_.now());
        if (result.blocks > 0 && origin == pb::PEER)
          note_pull(work->hint.peer, result.blocks, took);
        work->restored[origin] += result.blocks;
        work->spent[origin] = failed || result.blocks == 0;
        go_on(work);
      }));
}

void restorer::go_on(const job_ptr& work) {
  if (work->table == nullptr || start_next(work))
    return;
  pb::Restored record;
  record.set_host_tokens(work->restored[pb::HOST] * block_size_);
  record.set_disk_tokens(work->restored[pb::DISK] * block_size_);
  record.set_object_tokens(work->restored[pb::OBJECT] * block_size_);
  record.set_peer_tokens(work->restored[pb::PEER] * block_size_);
  record.set_ms(to_milliseconds(home_.now() - work->started));
  cancel(*work->table);
  work->done(std::move(record));
}

void restorer::count_sought(const job& work) {
  int lacking = work.wanted;
  for (const auto tier : {pb::HOST, pb::DISK, pb::PEER, pb::OBJECT}) {
    if (tier != pb::PEER || work.hint.blocks > 0)
      accounts_[tier].sought_blocks += lacking;
    lacking -= work.restored[tier];
  }
}

}  // namespace dynamo
