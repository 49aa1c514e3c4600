#include "transport/ucx_worker.hpp"

#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace dynamo {
namespace {

std::uint64_t network_namespace() {
  struct stat file{};
  return ::stat("/proc/self/ns/net", &file) == 0 ? file.st_ino : 0;
}

absl::StatusOr<std::string> address_of(ucp_worker_h worker, std::uint32_t flags) {
  ucp_worker_attr_t answer{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                           .address_flags = flags};
  DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_worker_query(worker, &answer), "give its address"));
  std::string bytes{reinterpret_cast<const char*>(answer.address), answer.address_length};
  ucp_worker_release_address(worker, answer.address);
  return bytes;
}

}  // namespace

absl::Status check_ucx(ucs_status_t status, std::string_view what) {
  if (status == UCS_OK)
    return absl::OkStatus();
  return make_error(absl::StatusCode::kUnavailable, "UCX cannot {}: {}", what, ucs_status_string(status));
}

absl::StatusOr<ucp_worker_h> create_worker(ucp_context_h context) {
  const ucp_worker_params_t threading{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_worker_create(context, &threading, &worker), "create a worker"));
  return worker;
}

absl::Status describe_worker(ucp_worker_h worker, bool networked, pb::SourceAddress& ways) {
  ways.set_network_namespace(network_namespace());
  DYNAMO_ASSIGN_OR_RETURN(*ways.mutable_whole(), address_of(worker, 0));
  if (networked) {
    DYNAMO_ASSIGN_OR_RETURN(*ways.mutable_by_network(), address_of(worker, UCP_WORKER_ADDRESS_FLAG_NET_ONLY));
  }
  return absl::OkStatus();
}

absl::StatusOr<ucp_ep_h> connect_worker(ucp_worker_h worker, const pb::SourceAddress& ways,
                                        ucp_err_handler_t on_broken) {
  if (ways.whole().empty())
    return absl::UnavailableError("the peer has given no UCX address");
  const bool apart = ways.network_namespace() != network_namespace() && !ways.by_network().empty();
  const auto& address = apart ? ways.by_network() : ways.whole();
  const ucp_ep_params_t params{
      .field_mask =
          UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = on_broken,
  };
  ucp_ep_h endpoint = nullptr;
  DYNAMO_RETURN_IF_ERROR(check_ucx(ucp_ep_create(worker, &params, &endpoint), "connect to the peer"));
  return endpoint;
}

void force_close(ucp_worker_h worker, ucp_ep_h endpoint) {
  const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  if (auto* request = ucp_ep_close_nbx(endpoint, &force); UCS_PTR_IS_PTR(request)) {
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
      ucp_worker_progress(worker);
    ucp_request_free(request);
  }
}

std::string printed_by(const std::function<void(std::FILE*)>& print) {
  char* text = nullptr;
  std::size_t size = 0;
  auto* stream = ::open_memstream(&text, &size);
  if (stream == nullptr)
    return "";
  print(stream);
  std::fclose(stream);
  std::string copy{text, size};
  std::free(text);
  return copy;
}

std::string message_lane(ucp_ep_h endpoint) {
  std::istringstream lines{printed_by([&](std::FILE* to) { ucp_ep_print_info(endpoint, to); })};
  for (std::string line; std::getline(lines, line);) {
    // As "#   lane[0]:  2:tcp/eth0.0 md[1]  -> md[1]/tcp/sysdev[255] am am_bw#0", where ".0" numbers the path.
    const auto slash = line.find('/');
    if (line.find("lane[") == std::string::npos || slash == std::string::npos ||
        (line + ' ').find(" am ") == std::string::npos)
      continue;
    const auto start = line.rfind(':', slash) + 1;
    const auto name = line.substr(start, line.find(' ', slash) - start);
    return name.substr(0, name.rfind('.'));
  }
  return "";
}

}  // namespace dynamo
