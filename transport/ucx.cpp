#include "transport/ucx.hpp"

#include <spdlog/spdlog.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>

#include "transport/ucx_channel.hpp"
#include "transport/ucx_settings.hpp"

namespace dynamo {
namespace {

template <class T>
using owned = std::unique_ptr<T, std::function<void(T*)>>;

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
  DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_config_read(nullptr, nullptr, &raw), "read its settings"));
  owned<ucp_config_t> config{raw, ucp_config_release};
  for (const auto& [name, value] : ucx_defaults(devices, std::getenv)) {
    // Before 1.17, this call knows a transport's settings only without their prefix.
    const auto key = UCP_API_VERSION < UCP_VERSION(1, 17) && name.starts_with("TCP_") ? name.substr(4) : name;
    DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_config_modify(raw, key.c_str(), value.c_str()), fmt::format("set {}", name)));
  }
  return config;
}

bool takes_cuda_memory(ucp_context_h context) {
  ucp_context_attr_t abilities{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  return ucp_context_query(context, &abilities) == UCS_OK && (abilities.memory_types >> UCS_MEMORY_TYPE_CUDA & 1U) != 0;
}

/// Naming a transport that UCX lacks draws a warning, so this asks a context that has all that it can find.
bool has_cuda_support() {
  static const bool answer = [] {
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_context_h context = nullptr;
    return ucp_init(&features, nullptr, &context) == UCS_OK &&
           takes_cuda_memory(owned<ucp_context>{context, ucp_cleanup}.get());
  }();
  return answer;
}

class real_context final : public ucx_context {
public:
  absl::Status open(const memory_ranges& memory, const std::string& host) {
    memory_.ranges = memory;
    DYNAMO_ASSIGN_OR_RETURN(auto devices, find_network_devices(host));
    devices.reads_gpus = memory.device() != nullptr && has_cuda_support();
    memory_.networked = !devices.interface.empty();
    DYNAMO_ASSIGN_OR_RETURN(const auto config, read_config(devices));
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                                .features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                                .mt_workers_shared = 1};
    ucp_context_h context = nullptr;
    DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_init(&features, config.get(), &context), "start"));
    context_ = {context, ucp_cleanup};
    memory_.context = context;
    memory_.reaches_device = takes_cuda_memory(context);
    // A key pins its range, and the later ones may be large and mostly unused. A device refuses read-only memory.
    if (const auto status = give_key(memory.list().front()); !status.ok())
      spdlog::info("peers will read this memory by messages: {}", message_of(status));
    return open_channel().status();  // Settings that cannot work should fail the start.
  }

  absl::StatusOr<std::unique_ptr<ucx_channel>> open_channel() const override { return open_ucx_channel(memory_); }

  const ucx_memory& shared() const override { return memory_; }

private:
  absl::Status give_key(std::span<std::byte> range) {
    const bool is_on_device = memory_.ranges.device() != nullptr;
    if (range.empty() || (is_on_device && !memory_.reaches_device))
      return absl::OkStatus();
    auto* context = context_.get();
    const ucp_mem_map_params_t params{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                      .address = range.data(),
                                      .length = range.size(),
                                      .memory_type = is_on_device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
    ucp_mem_h mapping = nullptr;
    DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_mem_map(context, &params, &mapping), "register the memory"));
    mapping_ = {mapping, [context](ucp_mem_h mapped) { ucp_mem_unmap(context, mapped); }};

    std::size_t size = 0;
    void* key = nullptr;
    DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_rkey_pack(context, mapping, &key, &size), "give a memory key"));
    memory_.key.assign(static_cast<const char*>(key), size);
    memory_.keyed = range;
    ucp_rkey_buffer_release(key);
    return absl::OkStatus();
  }

  ucx_memory memory_;
  owned<ucp_context> context_;
  owned<ucp_mem> mapping_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ucx_context>> ucx_context::create(const memory_ranges& memory, const std::string& host) {
  static std::once_flag logging;
  std::call_once(logging, [] { ucs_log_push_handler(forward_log); });
  auto context = std::make_unique<real_context>();
  DYNAMO_RETURN_IF_ERROR(context->open(memory, host));
  return context;
}

absl::StatusOr<ucx_facts> survey_ucx(const std::string& host) {
  DYNAMO_ASSIGN_OR_RETURN(const auto context, ucx_context::create(memory_ranges{{std::span<std::byte>{}}}, host));
  ucx_facts facts{.version = ucp_get_version_string(), .reaches_device = has_cuda_support()};
  std::istringstream lines{printed_by([&](std::FILE* to) { ucp_context_print_info(context->shared().context, to); })};
  // As "#      resource 1  :  md 1  dev 1  flags -- tcp/eth0".
  for (std::string line; std::getline(lines, line);)
    if (line.find("resource") != std::string::npos && line.find('/') != std::string::npos)
      facts.transports.push_back(line.substr(line.rfind(' ') + 1));
  return facts;
}

void reclaim_sighup_from_ucx() {
  static std::once_flag once;
  std::call_once(once, [] { ucs_debug_disable_signal(SIGHUP); });
}

}  // namespace dynamo
