#include "transport/rank_mesh.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/unique_fd.hpp"
#include "transport/ucx_channel.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::microseconds spin_time{2000};

/// UCX may keep the end of a message that it has called sent, and pushes it out only while it is driven. So for this
/// long after each use, a thread drives it whenever no receiver does.
constexpr std::chrono::seconds sweep_time{2};
constexpr std::chrono::milliseconds sweep_period{1};

struct envelope {
  std::uint64_t from = 0;
  std::uint64_t serial = 0;
};

class ucx_mesh final : public rank_mesh {
public:
  ucx_mesh(int member, int members, bool may_spin) : member_{member}, may_spin_{may_spin}, peers_(members) {}
  ucx_mesh(const ucx_mesh&) = delete;
  ucx_mesh& operator=(const ucx_mesh&) = delete;

  ~ucx_mesh() override {
    sweeper_ = {};
    if (worker_ == nullptr)
      return;
    for (auto& each : peers_)
      if (each.endpoint != nullptr)
        force_close(worker_, std::exchange(each.endpoint, nullptr));
    ucp_worker_destroy(worker_);
  }

  absl::Status open(const std::string& host) {
    bell_ = unique_fd{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (!bell_)
      return system_error("cannot make an event descriptor", errno);
    DYNAMO_ASSIGN_OR_RETURN(context_, ucx_context::create(memory_ranges{{std::span<std::byte>{}}}, host));
    DYNAMO_ASSIGN_OR_RETURN(worker_, create_worker(context_->shared().context));
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .cb = on_message,
        .arg = this};
    DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_worker_set_am_recv_handler(worker_, &handler), "receive messages"));
    DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_worker_get_efd(worker_, &events_), "wait for events"));
    pb::SourceAddress ways;
    DYNAMO_RETURN_IF_ERROR(describe_worker(worker_, context_->shared().networked, ways));
    address_ = ways.SerializeAsString();
    sweeper_ = std::jthread{[this](const std::stop_token& stop) { sweep(stop); }};
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void meet(std::vector<std::string> addresses) override {
    const std::lock_guard lock{mutex_};
    DYNAMO_ASSERT(addresses.size() == peers_.size());
    for (std::size_t index = 0; index < peers_.size(); ++index)
      peers_[index].address = std::move(addresses[index]);
  }

  void send(int to, std::shared_ptr<const std::string> bytes) override {
    const std::lock_guard lock{mutex_};
    auto& peer = peers_[to];
    if (status_.ok() && peer.endpoint == nullptr)
      fail(connect(peer));
    if (!status_.ok())
      return;
    auto& sending = sending_.emplace_back(outgoing{this, {std::uint64_t(member_), peer.sent++}, std::move(bytes)});
    const ucp_request_param_t how{
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .cb = {.send = on_sent},
        .user_data = &sending};
    auto* request = ucp_am_send_nbx(peer.endpoint, 0, &sending.header, sizeof sending.header, sending.bytes->data(),
                                    sending.bytes->size(), &how);
    if (UCS_PTR_IS_PTR(request)) {
      wake_receiver();
    } else {
      sending_.pop_back();
      fail(check_ucx(UCS_PTR_STATUS(request), "reach another rank"));
    }
    note_use();
  }

  absl::StatusOr<message> receive(int from) override {
    const auto spin_until = std::chrono::steady_clock::now() + (may_spin_ ? spin_time : decltype(spin_time){});
    std::unique_lock lock{mutex_};
    is_receiving_ = true;
    auto found = take(from);
    for (; !found && status_.ok(); found = take(from)) {
      if (progress())
        continue;
      is_asleep_ = std::chrono::steady_clock::now() >= spin_until && ucp_worker_arm(worker_) == UCS_OK;
      const bool sleeps = is_asleep_;
      lock.unlock();
      if (sleeps)
        await_event();
      else
        std::this_thread::yield();
      lock.lock();
      is_asleep_ = false;
    }
    is_receiving_ = false;
    note_use();
    if (!found)
      return status_;
    return *std::move(found);
  }

  void abort() override {
    const std::lock_guard lock{mutex_};
    fail(absl::CancelledError("the ranks have been given up"));
  }

  std::string lane(int member) override {
    const std::lock_guard lock{mutex_};
    return peers_[member].endpoint == nullptr ? "" : message_lane(peers_[member].endpoint);
  }

private:
  struct peer_state {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    std::uint64_t sent = 0;
    std::uint64_t taken = 0;
    std::map<std::uint64_t, std::string> inbox;  // UCX keeps no order between its lanes.
  };

  struct outgoing {
    ucx_mesh* mesh;
    envelope header;
    std::shared_ptr<const std::string> bytes;
  };

  static ucs_status_t on_message(void* self, const void* header, std::size_t header_bytes, void* body,
                                 std::size_t bytes, const ucp_am_recv_param_t* arrival) {
    auto& mesh = *static_cast<ucx_mesh*>(self);
    if (envelope copy; header_bytes == sizeof copy && (arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      std::memcpy(&copy, header, sizeof copy);
      if (copy.from < mesh.peers_.size())
        mesh.peers_[copy.from].inbox.try_emplace(copy.serial, static_cast<const char*>(body), bytes);
    }
    return UCS_OK;
  }

  static void on_sent(void* request, ucs_status_t status, void* sent) {
    ucp_request_free(request);
    static_cast<outgoing*>(sent)->bytes.reset();
    on_broken(static_cast<outgoing*>(sent)->mesh, nullptr, status);
  }

  static void on_broken(void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<ucx_mesh*>(self)->fail(check_ucx(status, "reach another rank"));
  }

  absl::Status connect(peer_state& peer) {
    pb::SourceAddress ways;
    if (!ways.ParseFromString(peer.address))
      return invalid("another rank's address is malformed");
    DYNAMO_ASSIGN_OR_RETURN(peer.endpoint, connect_worker(worker_, ways, {on_broken, this}));
    return absl::OkStatus();
  }

  void fail(const absl::Status& status) {
    status_.Update(status);
    if (!status.ok())
      wake_receiver();
  }

  void wake_receiver() const {
    if (is_asleep_)
      ::eventfd_write(bell_.get(), 1);
  }

  void await_event() const {
    std::array<pollfd, 2> events{{{.fd = events_, .events = POLLIN}, {.fd = bell_.get(), .events = POLLIN}}};
    ::poll(events.data(), events.size(), -1);
    if (eventfd_t rings = 0; events[1].revents != 0)
      ::eventfd_read(bell_.get(), &rings);
  }

  std::optional<message> take(int from) {
    const int end = from == anyone ? static_cast<int>(peers_.size()) : from + 1;
    for (int index = std::max(from, 0); index < end; ++index) {
      if (auto next = peers_[index].inbox.extract(peers_[index].taken)) {
        ++peers_[index].taken;
        return message{index, std::move(next.mapped())};
      }
    }
    return std::nullopt;
  }

  bool progress() {
    const bool has_worked = ucp_worker_progress(worker_) != 0;
    sending_.remove_if([](const outgoing& each) { return !each.bytes; });
    return has_worked;
  }

  bool needs_sweeping() const { return !sending_.empty() || std::chrono::steady_clock::now() < sweep_until_; }

  void note_use() {
    const auto now = std::chrono::steady_clock::now();
    if (std::exchange(sweep_until_, now + sweep_time) <= now)
      used_.notify_one();
  }

  void sweep(const std::stop_token& stop) {
    std::unique_lock lock{mutex_};
    while (used_.wait(lock, stop, [this] { return status_.ok() && needs_sweeping(); }) && !stop.stop_requested()) {
      while (!is_receiving_ && progress()) {
      }
      used_.wait_for(lock, stop, sweep_period, [] { return false; });
    }
  }

  int member_;
  bool may_spin_;
  std::unique_ptr<ucx_context> context_;
  std::string address_;
  unique_fd bell_;
  int events_ = -1;

  std::mutex mutex_;
  std::condition_variable_any used_;
  ucp_worker_h worker_ = nullptr;
  std::vector<peer_state> peers_;
  std::list<outgoing> sending_;
  absl::Status status_;
  bool is_receiving_ = false;
  bool is_asleep_ = false;
  time_point sweep_until_;
  std::jthread sweeper_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<rank_mesh>> rank_mesh::open(int member, int members, const std::string& host,
                                                           bool may_spin) {
  auto mesh = std::make_unique<ucx_mesh>(member, members, may_spin);
  DYNAMO_RETURN_IF_ERROR(mesh->open(host));
  return mesh;
}

}  // namespace dynamo
