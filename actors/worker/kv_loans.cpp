#include "actors/worker/kv_loans.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "actors/worker_status.hpp"
#include "base/log.hpp"

namespace dynamo {

pb::KvLoan kv_lender::locate(std::uint64_t id, const block_chain& hashes) const {
  const auto& device = parts_.engine.pool();
  pb::KvLoan loan;
  loan.set_id(id);
  loan.set_device_serial(device.serial());
  loan.set_host_serial(cache_.host_pool().serial());
  for (const auto& hash : hashes) {
    if (const auto block = device.find(hash))
      loan.add_places(*block);
    else if (const auto slot = cache_.host_pool().find(hash))
      loan.add_places(device.total() + *slot);
    else
      break;
  }
  return loan;
}

void kv_lender::on_ask(replica_id from, const pb::KvLoan& ask) {
  const auto hashes = unpack_hashes(ask.hashes());
  cache_.renew_pins(hashes);
  auto loan = locate(ask.id(), hashes);
  const auto lend_later = [this, from, id = ask.id(), hashes] { lend(from, locate(id, hashes)); };
  if (!loan.places().empty() || !cache_.raise_from_disk(hashes, lend_later))
    lend(from, std::move(loan));
}

void kv_lender::lend(replica_id to, pb::KvLoan loan) {
  if (!parts_.context.members().has(to))
    return;
  parts_.links.greet(to);
  tell<pb::ToWorker>(parts_.context, to, [&](auto& message) { *message.mutable_kv_lent() = std::move(loan); });
}

void kv_lender::on_check(replica_id from, const pb::KvLoan& loan) {
  const auto& device = parts_.engine.pool();
  const auto changed = std::find_if_not(loan.places().begin(), loan.places().end(), [&](block_id place) {
    return place < device.total() ? device.unchanged_since(place, loan.device_serial())
                                  : cache_.host_pool().unchanged_since(place - device.total(), loan.host_serial());
  });
  tell<pb::ToWorker>(parts_.context, from, [&](auto& message) {
    message.mutable_kv_checked()->set_id(loan.id());
    message.mutable_kv_checked()->mutable_places()->Assign(loan.places().begin(), changed);
  });
}

block_medium* kv_borrower::medium_of(replica_id peer) {
  if (!parts_.context.members().has(peer))
    return nullptr;
  auto& known = lenders_.try_emplace(peer, *this, peer).first->second;
  return known.gate.is_open(parts_.context.now()) ? &known : nullptr;
}

void kv_borrower::on_topology() {
  const auto& members = parts_.context.members();
  for (auto next = loans_.begin(); next != loans_.end();)
    if (const auto& [id, open] = *next++; !members.has(open.peer) && !open.reading)
      fail(id, absl::UnavailableError("it has left the graph"));
  // One that is still being read is kept, for the one line that says so.
  std::erase_if(lenders_, [&](const auto& entry) { return !members.has(entry.first) && loans_.empty(); });
}

void kv_borrower::ask(replica_id peer, const block_medium::batch& blocks, block_medium::completion done) {
  auto& open = loans_[++last_id_];
  open = {.peer = peer, .done = std::move(done), .due = parts_.context.now() + patience_for(0)};
  block_chain hashes;
  for (const auto& block : blocks) {
    hashes.push_back(block.hash);
    open.targets.push_back(block.here);
  }
  tell<pb::ToWorker>(parts_.context, peer, [&](auto& message) {
    message.mutable_kv_ask()->set_id(last_id_);
    message.mutable_kv_ask()->set_hashes(pack_hashes(hashes));
  });
}

void kv_borrower::on_lent(const pb::KvLoan& lent) {
  const auto found = loans_.find(lent.id());
  if (found == loans_.end())
    return;
  auto& open = found->second;
  DYNAMO_ASSERT(lent.places_size() <= std::ssize(open.targets));
  if (lent.places().empty()) {
    finish(lent.id(), 0);
  } else if (!parts_.links.can_read(open.peer)) {
    fail(lent.id(), absl::FailedPreconditionError("it has not passed the handshake"));
  } else {
    open.reading = true;
    open.due = parts_.context.now() + patience_for(lent.places_size() * parts_.links.block_bytes());
    parts_.links.read(open.peer, lent.places(), std::span{open.targets}.first(lent.places_size()),
                      [this, lent](const absl::Status& status) { on_read(lent, status); });
  }
}

void kv_borrower::on_read(const pb::KvLoan& lent, const absl::Status& status) {
  if (!status.ok()) {
    fail(lent.id(), status);
    return;
  }
  auto& open = loans_.at(lent.id());
  open.reading = false;
  open.due = parts_.context.now() + patience_for(0);
  tell<pb::ToWorker>(parts_.context, open.peer, [&](auto& message) { *message.mutable_kv_check() = lent; });
}

void kv_borrower::on_checked(const pb::KvLoan& checked) {
  if (loans_.contains(checked.id()))
    finish(checked.id(), checked.places_size());
}

void kv_borrower::tick() {
  const auto now = parts_.context.now();
  for (auto next = loans_.begin(); next != loans_.end();) {
    auto& [id, open] = *next++;
    if (open.due > now)
      continue;
    if (open.reading) {
      open.due = time_point::max();
      parts_.links.abort_reads(open.peer);
    } else {
      fail(id, absl::DeadlineExceededError("it does not answer"));
    }
  }
}

void kv_borrower::finish(std::uint64_t id, int blocks) {
  const auto open = std::move(loans_.extract(id).mapped());
  lenders_.at(open.peer).gate.on_success();
  const bool is_whole = blocks == std::ssize(open.targets);
  open.done({blocks, is_whole ? absl::OkStatus() : absl::NotFoundError("the peer has no more")});
}

void kv_borrower::fail(std::uint64_t id, const absl::Status& cause) {
  const auto open = std::move(loans_.extract(id).mapped());
  auto& failed = lenders_.at(open.peer);
  failed.gate.on_failure(parts_.context.now());
  if (failed.outage.is_new(parts_.context.now()))
    log_event(spdlog::level::warn, "a prefix cannot be pulled from a peer, and is computed here",
              {{"peer", open.peer}, {"cause", message_of(cause)}});
  open.done({.status = absl::UnavailableError(cause.message())});
}

}  // namespace dynamo
