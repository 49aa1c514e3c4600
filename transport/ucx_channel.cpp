// A read is made of gets only over RDMA. Elsewhere UCX 1.13 emulates them, with code that crashes the source when an
// answer to a dead reader fails or is dropped. So the reader lists the pieces that it wants in one active message, and
// gets one in return for each. They are eager, since a worker cannot be destroyed while a rendezvous is open.

#include "transport/ucx_channel.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "transport/staged_copies.hpp"

namespace dynamo {
namespace {

constexpr int polls_in_a_turn = 16;
// A piece that fits one segment of its transport spares UCX a copy.
constexpr std::size_t tcp_piece = 252 << 10;
constexpr std::size_t other_piece = 8 << 10;

enum message_kind : std::uint8_t { request_message, piece_message };

/// The header of both kinds of message.
struct label {
  std::uint64_t read = 0;
  std::uint64_t piece = 0;
};

/// UCX operations that use the memory of whatever holds this.
struct operations {
  std::size_t in_flight = 0;
  ucs_status_t status = UCS_OK;

  ucp_request_param_t params() {
    return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
            .cb = {.send = finish},
            .user_data = this};
  }

  void send(ucp_ep_h to, message_kind kind, const label& header, std::span<const std::byte> body) {
    auto how = params();
    how.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    how.flags = UCP_AM_SEND_FLAG_EAGER;
    if (kind == request_message)
      how.flags |= UCP_AM_SEND_FLAG_REPLY;
    track(ucp_am_send_nbx(to, kind, &header, sizeof header, body.data(), body.size(), &how));
  }

  void get(ucp_ep_h from, ucp_rkey_h key, std::uint64_t address, std::span<std::byte> target) {
    const auto how = params();
    track(ucp_get_nbx(from, target.data(), target.size(), address, key, &how));
  }

  void track(ucs_status_ptr_t request) {
    if (UCS_PTR_IS_PTR(request))
      ++in_flight;
    else
      note(UCS_PTR_STATUS(request));
  }

  void note(ucs_status_t result) {
    if (status == UCS_OK)
      status = result;
  }

  static void finish(void* request, ucs_status_t result, void* self) {
    ucp_request_free(request);
    --static_cast<operations*>(self)->in_flight;
    static_cast<operations*>(self)->note(result);
  }
};

struct pending_read {
  std::vector<bulk_copy> pieces;
  std::size_t asked = 0;
  std::size_t unanswered = 0;  ///< Of all its pieces.
  std::size_t batch = 0;       ///< The pieces in one request.
  std::deque<label> headers;
  staged_copies landed;  ///< Pieces that have yet to go to the device.
  bulk_transport::completion done;
  operations work;
};

struct pending_answer {
  std::vector<label> headers;
  staged_copies staged;
  operations work;
};

std::vector<bulk_copy> cut_into_pieces(std::span<const bulk_copy> copies, std::size_t largest_piece) {
  std::vector<bulk_copy> pieces;
  for (const auto& [from, to, bytes] : copies)
    for (std::size_t done = 0; done < bytes; done += largest_piece)
      pieces.push_back({.from = from + done, .to = to + done, .bytes = std::min(bytes - done, largest_piece)});
  return pieces;
}

class real_channel final : public ucx_channel {
public:
  explicit real_channel(const ucx_memory& memory) : memory_{memory} {}
  real_channel(const real_channel&) = delete;
  real_channel& operator=(const real_channel&) = delete;

  ~real_channel() override {
    if (worker_ == nullptr)
      return;
    disconnect();
    ucp_worker_destroy(worker_);
    for (const auto& [id, read] : reads_)
      read.done(check_ucx(read.work.status, "read from the peer"));
  }

  absl::Status open() {
    DYNAMO_ASSIGN_OR_RETURN(worker_, create_worker(memory_.context));
    DYNAMO_RETURN_IF_ERROR(listen<&real_channel::on_request>(request_message));
    DYNAMO_RETURN_IF_ERROR(listen<&real_channel::on_piece>(piece_message));
    return check_ucx(ucp_worker_get_efd(worker_, &events_), "wait for events");
  }

  absl::Status describe(pb::MemoryHandle& handle, pb::SourceAddress& ways) const override {
    DYNAMO_RETURN_IF_ERROR(describe_worker(worker_, memory_.networked, ways));
    handle.set_address(reinterpret_cast<std::uintptr_t>(memory_.keyed.data()));
    handle.set_bytes(memory_.keyed.size());
    handle.set_ucx_key(memory_.key);
    return absl::OkStatus();
  }

  absl::Status read(const pb::MemoryHandle& source, const pb::SourceAddress& ways, std::span<const bulk_copy> copies,
                    const bulk_transport::completion& done) override {
    if (broken_)
      disconnect();
    if (endpoint_ == nullptr)
      DYNAMO_RETURN_IF_ERROR(connect(source, ways));
    const auto id = ++last_read_;
    auto& read = reads_[id];
    read.done = done;
    const auto can_get = [&](const bulk_copy& copy) {
      return lies_within(copy.from, copy.bytes, source.bytes()) &&
             (memory_.reaches_device || !memory_.ranges.is_on_device(copy.to));
    };
    if (key_ != nullptr && std::ranges::all_of(copies, can_get)) {
      for (const auto& copy : copies)
        read.work.get(endpoint_, key_, source.address() + copy.from, memory_.ranges.at(copy.to, copy.bytes));
    } else {
      read.pieces = cut_into_pieces(copies, largest_piece_);
      read.unanswered = read.pieces.size();
      // A source holds a copy of what it sends from a GPU, so it is asked for a batch at a time.
      const bool is_staged =
          !ways.ranges(0).on_device().empty() && !copies.empty() && copies.front().from < ways.ranges(0).bytes();
      read.batch = is_staged ? staged_copies::usual_bytes / largest_piece_ : read.pieces.size();
      ask_for_more(id, read);
    }
    return absl::OkStatus();
  }

  std::string lane() const override { return lane_; }
  bool gets_into_device() const override { return key_ != nullptr && memory_.reaches_device; }

  void disconnect() override {
    for (auto& [id, read] : reads_)
      read.work.note(UCS_ERR_CANCELED);
    if (endpoint_ == nullptr)
      return;
    force_close(worker_, std::exchange(endpoint_, nullptr));
    if (key_ != nullptr)
      ucp_rkey_destroy(std::exchange(key_, nullptr));
    broken_ = false;
  }

  bool advance() override {
    bool idle = false;
    for (int i = 0; i < polls_in_a_turn && !idle; ++i)
      idle = ucp_worker_progress(worker_) == 0;
    answers_.remove_if([](const pending_answer& answer) { return answer.work.in_flight == 0; });
    bool has_sent = false;
    for (auto& [id, read] : reads_)
      has_sent = ask_for_more(id, read) || has_sent;
    std::erase_if(reads_, [](const auto& entry) {
      const auto& read = entry.second;
      const bool over = read.work.in_flight == 0 && (read.unanswered == 0 || read.work.status != UCS_OK);
      if (over)
        read.done(check_ucx(read.work.status, "read from the peer"));
      return over;
    });
    return idle && !has_sent && ucp_worker_arm(worker_) == UCS_OK;
  }

  int events() const override { return events_; }

private:
  template <auto Handler>
  absl::Status listen(message_kind kind) {
    const ucp_am_handler_param_t params{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = kind,
        .cb =
            [](void* self, const void* header, std::size_t header_bytes, void* body, std::size_t bytes,
               const ucp_am_recv_param_t* arrival) {
              if (label copy; header_bytes == sizeof copy && (arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
                std::memcpy(&copy, header, sizeof copy);
                (static_cast<real_channel*>(self)->*Handler)(copy, body, bytes, *arrival);
              }
              return UCS_OK;
            },
        .arg = this};
    return check_ucx(ucp_worker_set_am_recv_handler(worker_, &params), "receive messages");
  }

  void on_request(const label& header, void* body, std::size_t bytes, const ucp_am_recv_param_t& arrival) {
    if ((arrival.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) == 0)
      return;
    std::vector<std::span<const std::byte>> pieces;
    bool is_on_device = false;  // All are, or none.
    for (std::size_t i = 0; i < bytes / sizeof(bulk_copy); ++i) {
      bulk_copy copy;
      std::memcpy(&copy, static_cast<const std::byte*>(body) + i * sizeof copy, sizeof copy);
      const auto piece = memory_.ranges.find(copy.from, copy.bytes);
      if (!piece || (i > 0 && is_on_device != memory_.ranges.is_on_device(copy.from)))
        return;
      is_on_device = memory_.ranges.is_on_device(copy.from);
      pieces.emplace_back(*piece);
    }
    auto& answer = answers_.emplace_back();
    if (is_on_device && !answer.staged.download(memory_.ranges.device(), pieces).ok())
      std::ranges::fill(pieces, std::span<const std::byte>{});  // Pieces of the wrong size fail the read at once.
    answer.headers.resize(pieces.size());
    for (std::size_t i = 0; i < pieces.size() && answer.work.status == UCS_OK; ++i) {
      answer.headers[i] = {.read = header.read, .piece = header.piece + i};
      answer.work.send(arrival.reply_ep, piece_message, answer.headers[i], pieces[i]);
    }
  }

  /// Keeps two batches under way. True if it has asked for any.
  bool ask_for_more(std::uint64_t id, pending_read& read) {
    const auto before = read.asked;
    const auto answered = read.pieces.size() - read.unanswered;
    while (read.work.status == UCS_OK && read.asked < read.pieces.size() && read.asked - answered <= read.batch) {
      const auto some =
          std::span{read.pieces}.subspan(read.asked, std::min(read.batch, read.pieces.size() - read.asked));
      read.work.send(endpoint_, request_message, read.headers.emplace_back(label{id, read.asked}), std::as_bytes(some));
      read.asked += some.size();
    }
    return read.asked > before;
  }

  void on_piece(const label& header, void* body, std::size_t bytes, const ucp_am_recv_param_t& /*arrival*/) {
    const auto found = reads_.find(header.read);
    if (found == reads_.end() || found->second.work.status != UCS_OK)
      return;
    auto& read = found->second;
    if (header.piece >= read.pieces.size() || bytes != read.pieces[header.piece].bytes) {
      read.work.note(UCS_ERR_MESSAGE_TRUNCATED);
      return;
    }
    --read.unanswered;
    const auto offset = read.pieces[header.piece].to;
    std::byte* target = memory_.ranges.at(offset, bytes).data();
    std::memcpy(memory_.ranges.is_on_device(offset) ? read.landed.add_upload(target, bytes) : target, body, bytes);
    if ((read.landed.is_full() || read.unanswered == 0) && !read.landed.upload(memory_.ranges.device()).ok())
      read.work.note(UCS_ERR_IO_ERROR);
  }

  static void on_broken(void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    auto& channel = *static_cast<real_channel*>(self);
    channel.broken_ = true;
    for (auto& [id, read] : channel.reads_)
      read.work.note(status);
  }

  absl::Status connect(const pb::MemoryHandle& source, const pb::SourceAddress& ways) {
    DYNAMO_ASSIGN_OR_RETURN(endpoint_, connect_worker(worker_, ways, {on_broken, this}));
    lane_ = message_lane(endpoint_);
    largest_piece_ = lane_.starts_with("tcp/") ? tcp_piece : other_piece;
    if (source.ucx_key().empty() || (!lane_.starts_with("rc_") && !lane_.starts_with("dc_")))
      return absl::OkStatus();
    return check_ucx(ucp_ep_rkey_unpack(endpoint_, source.ucx_key().data(), &key_), "use the peer's memory key");
  }

  const ucx_memory& memory_;
  ucp_worker_h worker_ = nullptr;
  int events_ = -1;

  // At the source.
  std::list<pending_answer> answers_;

  // At the reader.
  ucp_ep_h endpoint_ = nullptr;
  std::string lane_;
  ucp_rkey_h key_ = nullptr;  // Set if reads can be made of gets.
  std::size_t largest_piece_ = other_piece;
  bool broken_ = false;
  std::uint64_t last_read_ = 0;
  std::map<std::uint64_t, pending_read> reads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ucx_channel>> open_ucx_channel(const ucx_memory& memory) {
  auto channel = std::make_unique<real_channel>(memory);
  DYNAMO_RETURN_IF_ERROR(channel->open());
  return channel;
}

}  // namespace dynamo
