#include "transport/ucx.hpp"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "base/types.hpp"
#include "transport/proto/ucx.pb.h"
#include "transport/ucx_settings.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::milliseconds longest_spin{20};
constexpr std::chrono::microseconds stalled_pause{200};  // Short enough for a long answer to a living reader.

template <class T>
using owned = std::unique_ptr<T, std::function<void(T*)>>;

absl::Status check(ucs_status_t status, std::string_view what) {
  if (status == UCS_OK)
    return absl::OkStatus();
  return make_error(absl::StatusCode::kUnavailable, "UCX cannot {}: {}", what, ucs_status_string(status));
}

/// UCX would write its log to standard output, which may be carrying answers.
ucs_log_func_rc_t forward_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/, ucs_log_level_t level,
                              const ucs_log_component_config_t* /*component*/, const char* format, va_list arguments) {
  std::array<char, 1024> text{};
  std::vsnprintf(text.data(), text.size(), format, arguments);
  spdlog::log(level <= UCS_LOG_LEVEL_WARN ? spdlog::level::warn : spdlog::level::info, "UCX: {}", text.data());
  return UCS_LOG_FUNC_RC_STOP;
}

absl::StatusOr<owned<ucp_config_t>> read_config(const network_devices& devices) {
  ucp_config_t* raw = nullptr;
  DYNAMO_RETURN_IF_ERROR(check(ucp_config_read(nullptr, nullptr, &raw), "read its settings"));
  owned<ucp_config_t> config{raw, ucp_config_release};
  for (const auto& [name, value] : ucx_defaults(devices, std::getenv)) {
    // Before 1.17, this call knows a transport's settings only without their prefix.
    const auto key = UCP_API_VERSION < UCP_VERSION(1, 17) && name.starts_with("TCP_") ? name.substr(4) : name;
    DYNAMO_RETURN_IF_ERROR(check(ucp_config_modify(raw, key.c_str(), value.c_str()), fmt::format("set {}", name)));
  }
  return config;
}

std::uint64_t network_namespace() {
  struct stat file{};
  return ::stat("/proc/self/ns/net", &file) == 0 ? file.st_ino : 0;
}

/// Shared by the gets of one read, and reports when the last lets go of it.
class pending_read {
public:
  explicit pending_read(bulk_transport::completion done) : done_{std::move(done)} {}
  pending_read(const pending_read&) = delete;
  pending_read& operator=(const pending_read&) = delete;
  ~pending_read() { done_(check(status_, "read from the peer")); }

  /// Ends one get, given its share.
  static void finish(void* share, ucs_status_t status) {
    const std::unique_ptr<std::shared_ptr<pending_read>> read{static_cast<std::shared_ptr<pending_read>*>(share)};
    if (status != UCS_OK)
      (*read)->status_ = status;
  }

private:
  bulk_transport::completion done_;
  ucs_status_t status_ = UCS_OK;
};

class ucx_link final : public ucx_worker::link {
public:
  ucx_link(ucp_worker_h worker, std::byte* local) : worker_{worker}, local_{local} {}
  ucx_link(const ucx_link&) = delete;
  ucx_link& operator=(const ucx_link&) = delete;

  ~ucx_link() override {
    if (endpoint_ == nullptr)
      return;
    // A forced close needs no answer from the peer, so this ends even if the peer is frozen.
    const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (auto* request = ucp_ep_close_nbx(endpoint_, &force); UCS_PTR_IS_PTR(request)) {
      while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker_);
      ucp_request_free(request);
    }
    if (key_ != nullptr)
      ucp_rkey_destroy(key_);
  }

  absl::Status connect(const pb::MemoryHandle& peer) {
    remote_ = peer.address();
    pb::UcxAddress ways;
    if (!ways.ParseFromString(peer.ucx_worker()) || ways.whole().empty())
      return invalid("the peer's UCX address is malformed");
    const bool apart = ways.network_namespace() != network_namespace() && !ways.by_network().empty();
    const auto& address = apart ? ways.by_network() : ways.whole();
    const ucp_ep_params_t params{
        .field_mask =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(address.data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {[](void* self, ucp_ep_h, ucs_status_t) { static_cast<ucx_link*>(self)->broken_ = true; }, this},
    };
    DYNAMO_RETURN_IF_ERROR(check(ucp_ep_create(worker_, &params, &endpoint_), "connect to the peer"));
    return check(ucp_ep_rkey_unpack(endpoint_, peer.ucx_key().data(), &key_), "use the peer's memory key");
  }

  bool broken() const override { return broken_; }

  void read(std::span<const bulk_copy> copies, bulk_transport::completion done) override {
    const auto pending = std::make_shared<pending_read>(std::move(done));
    ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA};
    params.cb.send = [](void* request, ucs_status_t status, void* share) {
      ucp_request_free(request);
      pending_read::finish(share, status);
    };
    for (const auto& copy : copies) {
      params.user_data = new std::shared_ptr<pending_read>{pending};
      auto* request = ucp_get_nbx(endpoint_, local_ + copy.to, copy.bytes, remote_ + copy.from, key_, &params);
      if (!UCS_PTR_IS_PTR(request))
        pending_read::finish(params.user_data, UCS_PTR_STATUS(request));
    }
  }

private:
  ucp_worker_h worker_;
  std::byte* local_;
  std::uint64_t remote_ = 0;
  ucp_ep_h endpoint_ = nullptr;
  ucp_rkey_h key_ = nullptr;
  bool broken_ = false;
};

class real_ucx_worker final : public ucx_worker {
public:
  absl::Status open(std::span<std::byte> memory, const std::string& host) {
    memory_ = memory;
    DYNAMO_ASSIGN_OR_RETURN(const auto devices, find_network_devices(host));
    networked_ = !devices.interface.empty();
    DYNAMO_ASSIGN_OR_RETURN(const auto config, read_config(devices));
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                .features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP};
    ucp_context_h context = nullptr;
    DYNAMO_RETURN_IF_ERROR(check(ucp_init(&features, config.get(), &context), "start"));
    context_ = {context, ucp_cleanup};

    const ucp_mem_map_params_t range{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                     .address = memory.data(),
                                     .length = memory.size()};
    ucp_mem_h mapping = nullptr;
    DYNAMO_RETURN_IF_ERROR(check(ucp_mem_map(context, &range, &mapping), "register the memory"));
    mapping_ = {mapping, [context](ucp_mem_h mapped) { ucp_mem_unmap(context, mapped); }};

    const ucp_worker_params_t threading{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    DYNAMO_RETURN_IF_ERROR(check(ucp_worker_create(context, &threading, &worker), "create a worker"));
    worker_ = {worker, ucp_worker_destroy};
    return check(ucp_worker_get_efd(worker, &events_), "wait for events");
  }

  absl::Status describe(pb::MemoryHandle& handle) const override {
    pb::UcxAddress ways;
    ways.set_network_namespace(network_namespace());
    DYNAMO_ASSIGN_OR_RETURN(*ways.mutable_whole(), address(0));
    if (networked_) {
      DYNAMO_ASSIGN_OR_RETURN(*ways.mutable_by_network(), address(UCP_WORKER_ADDRESS_FLAG_NET_ONLY));
    }
    handle.set_ucx_worker(ways.SerializeAsString());

    std::size_t size = 0;
    void* key = nullptr;
    DYNAMO_RETURN_IF_ERROR(check(ucp_rkey_pack(context_.get(), mapping_.get(), &key, &size), "give a memory key"));
    handle.set_ucx_key(key, size);
    ucp_rkey_buffer_release(key);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<link>> connect(const pb::MemoryHandle& peer) override {
    auto result = std::make_unique<ucx_link>(worker_.get(), memory_.data());
    DYNAMO_RETURN_IF_ERROR(result->connect(peer));
    return result;
  }

  void progress_and_wait() override {
    while (ucp_worker_progress(worker_.get()) != 0)
      heard_at_ = std::chrono::steady_clock::now();
    if (ucp_worker_arm(worker_.get()) != UCS_OK) {
      // Over shared memory, answers to a reader that has died stay queued for good, and UCX will not wait while any
      // are.
      if (std::chrono::steady_clock::now() - heard_at_ > longest_spin)
        std::this_thread::sleep_for(stalled_pause);
      return;
    }
    pollfd events{.fd = events_, .events = POLLIN};
    ::poll(&events, 1, /*timeout=*/500);  // Keep-alives need a turn now and then.
  }

  void wake() override { ucp_worker_signal(worker_.get()); }

private:
  absl::StatusOr<std::string> address(std::uint32_t flags) const {
    ucp_worker_attr_t answer{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                             .address_flags = flags};
    DYNAMO_RETURN_IF_ERROR(check(ucp_worker_query(worker_.get(), &answer), "give its address"));
    std::string bytes{reinterpret_cast<const char*>(answer.address), answer.address_length};
    ucp_worker_release_address(worker_.get(), answer.address);
    return bytes;
  }

  std::span<std::byte> memory_;
  bool networked_ = false;
  owned<ucp_context> context_;
  owned<ucp_mem> mapping_;
  owned<ucp_worker> worker_;
  int events_ = -1;
  time_point heard_at_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ucx_worker>> ucx_worker::create(std::span<std::byte> memory, const std::string& host) {
  static std::once_flag logging;
  std::call_once(logging, [] { ucs_log_push_handler(forward_log); });
  auto worker = std::make_unique<real_ucx_worker>();
  DYNAMO_RETURN_IF_ERROR(worker->open(memory, host));
  return worker;
}

void reclaim_sighup_from_ucx() {
  static std::once_flag once;
  std::call_once(once, [] { ucs_debug_disable_signal(SIGHUP); });
}

}  // namespace dynamo
