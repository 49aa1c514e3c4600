#include "actors/weights/weights_stream.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "actors/weights/weights_search.hpp"
#include "base/checksum.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

constexpr std::size_t piece_bytes = std::size_t{8} << 20U;
constexpr std::size_t pieces_in_flight = 2;

}  // namespace

weights_source::weights_source(node_context& context, snapshot image, std::string key, std::string host)
    : context_{context}, image_{std::move(image)}, key_{std::move(key)}, host_{std::move(host)} {}

void weights_source::on_ask(replica_id from, const std::string& key) {
  if (key != key_) {
    answer(from, absl::FailedPreconditionError("it has other weights"));
  } else if (readers_.size() >= max_readers && !readers_.contains(from)) {
    answer(from, absl::ResourceExhaustedError("it is busy"));
  } else {
    readers_.insert(from);
    if (!thread_)
      thread_.emplace();
    thread_->post([this, from] {
      auto memory = add_reader(from);
      if (absl::IsResourceExhausted(memory.status()))  // That code would say that this source is only busy.
        memory = absl::InternalError(memory.status().message());
      context_.post([this, from, memory = std::move(memory)] { answer(from, memory); });
    });
  }
}

void weights_source::on_done(replica_id from) {
  if (readers_.erase(from) == 0 || !thread_)
    return;
  thread_->post([this, from, last = readers_.empty()] {
    if (last)
      transport_.reset();
    else if (transport_)
      transport_->remove_reader(from);
  });
}

void weights_source::on_topology() {
  for (const auto reader : std::vector(readers_.begin(), readers_.end()))
    if (find_weights_partner(context_.members(), reader) == nullptr)
      on_done(reader);
}

absl::StatusOr<pb::MemoryHandle> weights_source::add_reader(replica_id reader) {
  if (!transport_) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): this transport is only read from.
    const std::span memory{const_cast<std::byte*>(image_.payload.data()), image_.payload.size()};
    DYNAMO_ASSIGN_OR_RETURN(transport_, make_bulk_transport(memory, host_));
  }
  return transport_->add_reader(reader);
}

void weights_source::answer(replica_id to, const absl::StatusOr<pb::MemoryHandle>& memory) {
  pb::ToWorker message;
  auto& offer = *message.mutable_weights_offer();
  if (memory.ok()) {
    pb::WeightsLabel label;
    label.set_manifest(std::string{image_.manifest});
    label.set_checksum(image_.payload_checksum);
    offer.set_manifest(label.SerializeAsString());
    *offer.mutable_memory() = *memory;
  } else {
    *offer.mutable_refusal() = to_proto(memory.status());
  }
  context_.send(to, std::move(message));
}

weights_reader::weights_reader(replica_id peer, std::string host, std::chrono::milliseconds timeout)
    : peer_{peer}, host_{std::move(host)}, timeout_{timeout} {}

template <class Condition>
absl::Status weights_reader::await(const std::stop_token& stop, Condition reached) {
  std::unique_lock lock{mutex_};
  const bool in_time = changed_.wait_for(lock, stop, timeout_, [&] { return reached() || !failure_.ok(); });
  if (stop.stop_requested())
    return absl::CancelledError("the load was stopped");
  if (!in_time)
    return make_error(absl::StatusCode::kDeadlineExceeded, "it has stalled for the kv_lease of {}ms", timeout_.count());
  return reached() ? absl::OkStatus() : failure_;
}

absl::Status weights_reader::fetch(snapshot_draft& draft, const std::stop_token& stop) {
  pb::WeightsOffer offer;
  DYNAMO_RETURN_IF_ERROR(await(stop, [&] {
    offer = offer_.value_or(offer);
    return offer_.has_value();
  }));
  DYNAMO_RETURN_IF_ERROR(from_proto(offer.refusal()));
  pb::WeightsLabel label;
  if (!label.ParseFromString(offer.manifest()) || offer.memory().bytes() == 0)
    return absl::DataLossError("its offer is malformed");
  DYNAMO_ASSIGN_OR_RETURN(const auto payload, draft.reserve(label.manifest(), offer.memory().bytes()));
  DYNAMO_RETURN_IF_ERROR(read(offer.memory(), payload, stop));
  return checksum(payload) == label.checksum() ? absl::OkStatus()
                                               : absl::DataLossError("what it sent fails the checksum");
}

bool weights_reader::found_busy() {
  const std::lock_guard lock{mutex_};
  return offer_ && absl::IsResourceExhausted(from_proto(offer_->refusal()));
}

absl::Status weights_reader::read(const pb::MemoryHandle& memory, std::span<std::byte> payload,
                                  const std::stop_token& stop) {
  // Its end aborts the reads in flight, so nothing lands after this returns.
  DYNAMO_ASSIGN_OR_RETURN(const auto transport, make_bulk_transport(payload, host_));
  transport->add_peer(peer_, memory);
  const auto landed = [this](const absl::Status& status) {
    const std::lock_guard lock{mutex_};
    landed_pieces_ += status.ok() ? 1 : 0;
    failure_.Update(status);
    changed_.notify_all();
  };
  const std::size_t pieces = (payload.size() + piece_bytes - 1) / piece_bytes;
  for (std::size_t asked = 0, awaited = 1; awaited <= pieces; ++awaited) {
    for (; asked < std::min(pieces, awaited - 1 + pieces_in_flight); ++asked) {
      const std::size_t offset = asked * piece_bytes;
      transport->read(peer_, {{offset, offset, std::min(piece_bytes, payload.size() - offset)}}, landed);
    }
    DYNAMO_RETURN_IF_ERROR(await(stop, [&] { return landed_pieces_ >= awaited; }));
  }
  return absl::OkStatus();
}

void weights_reader::on_offer(const pb::WeightsOffer& offer) {
  const std::lock_guard lock{mutex_};
  offer_ = offer;
  changed_.notify_all();
}

void weights_reader::fail(const absl::Status& cause) {
  const std::lock_guard lock{mutex_};
  failure_.Update(cause);
  changed_.notify_all();
}

}  // namespace dynamo
