#include "graph/cli/doctor.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "base/units.hpp"
#include "engine/gpu/checked_gpu.hpp"
#include "graph/cli/console.hpp"
#include "graph/cli/tool_support.hpp"
#include "graph/file/wording.hpp"
#include "graph/supervisor/cores.hpp"
#include "kernels/cpu/backend.hpp"
#include "transport/ucx.hpp"
#include "transport/ucx_settings.hpp"

namespace dynamo::cli {
namespace {

/// What is found goes into both forms at once.
struct diagnosis {
  json facts = json::object();
  std::string text;
  absl::Status status;

  void say(std::string_view label, const std::string& words) {
    text += fmt::format("{:<12}{}\n", label, graph_file::printable(words));
  }
};

void examine_cpu(diagnosis& found) {
  const auto host = host_cores::detect();
  const auto cores = std::min<std::ptrdiff_t>(std::ssize(host.cores), host.quota);
  const auto simd = cpu_instruction_sets().front();
  const auto bf16 = fastest_cpu_bf16_unit();
  const std::uint64_t memory = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  found.facts["cpu"] = {
      {"cores", cores}, {"simd", simd}, {"bf16", bf16.empty() ? json{} : json(bf16)}, {"memory_bytes", memory}};
  found.say("CPU", fmt::format("{} core{}, {}{}{}, {} of memory", cores, cores == 1 ? "" : "s", simd,
                               bf16.empty() ? "" : " and ", bf16, format_bytes(memory)));
}

void check_kernels(const cuda_module& cuda, int gpu, diagnosis& found) {
  const auto verdict = check_gpu(cuda, gpu, all_checks(), /*thorough=*/true);
  auto& checks = found.facts["gpus"][gpu]["checks"];
  for (const auto& [name, path, error] : verdict.findings) {
    checks.push_back({{"name", name},
                      {"fast_path", path.empty() ? json{} : json(path)},
                      {"error", error.ok() ? json(*error) : json{}},
                      {"failure", error.ok() ? json{} : json(message_of(error.status()))}});
    found.say("", fmt::format(
                      "{}{}{}: {}", name, path.empty() ? "" : ", with ", path,
                      error.ok() ? fmt::format("ok, off by {:.2g}", *error) : "FAILED: " + message_of(error.status())));
  }
  found.status.Update(verdict.status);
}

void examine_gpus(diagnosis& found, bool checks, const std::string& between_hosts) {
  const auto& cuda = find_cuda();
  found.facts["gpus"] = found.facts["links"] = json::array();
  found.facts["cuda"] =
      cuda.ok() ? json{{"versions", cuda->module->versions()}} : json{{"problem", message_of(cuda.status())}};
  if (!cuda.ok())
    return found.say("GPUs", "none: " + message_of(cuda.status()));
  found.say("CUDA", cuda->module->versions());
  for (int index = 0; index < std::ssize(cuda->gpus); ++index) {
    const auto& gpu = cuda->gpus[index];
    const auto capability = fmt::format("{}.{}", gpu.capability / 10, gpu.capability % 10);
    found.facts["gpus"].push_back({{"name", gpu.name},
                                   {"capability", capability},
                                   {"memory_bytes", gpu.memory_bytes},
                                   {"multiprocessors", gpu.multiprocessors},
                                   {"fabric", gpu.has_fabric},
                                   {"peers", gpu.peers}});
    found.say(fmt::format("GPU {}", index),
              fmt::format("{}, {}, compute capability {}", gpu.name, format_bytes(gpu.memory_bytes), capability));
    const auto link = [&](const std::string& source, const std::string& path) {
      found.facts["links"].push_back({{"gpu", index}, {"source", source}, {"path", path}});
      found.say("", fmt::format("reads {} with {}", source, path));
    };
    std::vector<int> far;
    for (int other = 0; other < std::ssize(cuda->gpus); ++other)
      if (other != index && std::ranges::count(gpu.peers, other) == 0)
        far.push_back(other);
    if (!gpu.peers.empty())
      link(fmt::format("GPU {}", fmt::join(gpu.peers, ", ")), "peer copies and CUDA IPC");
    if (!far.empty())
      link(fmt::format("GPU {}", fmt::join(far, ", ")), "UCX through pinned memory");
    if (gpu.has_fabric)
      link("its NVLink domain", "fabric memory handles, if this user has an IMEX channel");
    link("other hosts", between_hosts);
    if (checks)
      check_kernels(*cuda->module, index, found);
  }
}

void examine_limits(diagnosis& found) {
  const auto highest = [](auto resource) {
    rlimit limit{};
    return ::getrlimit(resource, &limit) != 0 || limit.rlim_max == RLIM_INFINITY ? json{} : json(limit.rlim_max);
  };
  const auto kernel_setting = [](const char* file, std::int64_t usual) {
    std::int64_t value = 0;
    return std::ifstream{file} >> value ? value : usual;
  };
  const auto files = highest(RLIMIT_NOFILE);
  const auto locked = highest(RLIMIT_MEMLOCK);
  const auto segments = kernel_setting("/proc/sys/kernel/shmmni", 0);
  const auto ptrace_scope = kernel_setting("/proc/sys/kernel/yama/ptrace_scope", 0);
  found.facts["limits"] = {{"open_files", files},
                           {"locked_bytes", locked},
                           {"shared_memory_segments", segments},
                           {"ptrace_scope", ptrace_scope}};
  found.say("Limits", fmt::format("{} open files, {} shared memory segments",
                                  files.is_null() ? "unlimited" : files.dump(), segments));
  if (!locked.is_null())
    found.say("", fmt::format("{} of locked memory; RDMA needs enough for a KV pool", format_bytes(locked)));
  if (ptrace_scope > 0)
    found.say("",
              fmt::format("ptrace_scope is {}, so workers may have to copy host memory through UCX, which is slower",
                          ptrace_scope));
}

absl::Status run_doctor(const arguments& given) {
  if (!given.operands.empty())
    return invalid("doctor takes no file; see --help");
  const flag_reader flags{given};
  const auto host = flags.has("--advertise") ? *given.find("--advertise") : "";
  DYNAMO_ASSIGN_OR_RETURN(const auto network, find_network_devices(host));
  const auto ucx = survey_ucx(host);
  diagnosis found{.status = ucx.status()};
  found.facts["version"] = DYNAMO_VERSION;
  examine_cpu(found);
  const bool has_rdma = ucx.ok() && ucx->reaches_device && !network.rdma_ports.empty();
  examine_gpus(found, flags.has("--check"), has_rdma ? "UCX on device memory" : "UCX through pinned memory");
  if (ucx.ok()) {
    found.facts["ucx"] = {{"version", ucx->version}, {"transports", ucx->transports}, {"cuda", ucx->reaches_device}};
    found.say("UCX", fmt::format("{}, with{} CUDA support: {}", ucx->version, ucx->reaches_device ? "" : "out",
                                 fmt::join(ucx->transports, ", ")));
    if (host.empty())
      found.say("", "for the transports between hosts, give this host's address with --advertise");
  }
  examine_limits(found);
  DYNAMO_RETURN_IF_ERROR(print(flags.has("--json") ? dump_json(found.facts) + "\n" : found.text));
  return found.status;
}

}  // namespace

tool doctor_tool() {
  return {.name = "doctor",
          .summary = "Report this host's CPU, GPUs, links, UCX transports and limits",
          .usage = "\nUsage: dynamo-run doctor [OPTIONS]\n",
          .examples = "Examples:\n  dynamo-run doctor\n  dynamo-run doctor --check --advertise 10.0.0.7",
          .flags = {{"--check", "", "Compare every kernel on every GPU with its reference twin"},
                    {"--advertise", "HOST", "This host's address in a cluster, for the transports that it would use"},
                    {"--json", "", "Print the report as JSON"}},
          .run = run_doctor};
}

}  // namespace dynamo::cli
