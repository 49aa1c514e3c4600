// Devices, streams, events and graphs.
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "machine.hpp"

using work_list = std::vector<std::function<void()>>;

struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
  int gpu = 0;
  std::mutex running;
  std::mutex changing;
  std::deque<std::function<void()>> queue;
  std::uint64_t queued = 0;
  std::atomic<std::uint64_t> done = 0;
  std::optional<work_list> captured;
};

struct CUevent_st {
  std::shared_ptr<CUstream_st> stream;
  std::uint64_t position = 0;
};

struct CUgraph_st {
  work_list work;
};

struct CUgraphExec_st {
  std::shared_ptr<const work_list> work;
};

namespace dynamo::stand_in {
namespace {

thread_local int chosen_gpu = -1;
std::array<std::atomic<bool>, 8> has_failed;

struct stream_list {
  std::mutex mutex;
  std::set<std::shared_ptr<CUstream_st>> all;
};

stream_list& streams() {
  static auto* list = new stream_list;
  return *list;
}

cudaError_t health_of(int gpu) {
  return has_failed[gpu] ? cudaErrorIllegalAddress : cudaSuccess;
}

cudaError_t run_to(CUstream_st& stream, std::uint64_t position) {
  const gpu_access access{stream.gpu};
  while (stream.done < position) {
    const std::lock_guard one_at_a_time{stream.running};
    std::unique_lock lock{stream.changing};
    if (stream.done >= position)
      break;
    const auto work = std::move(stream.queue.front());
    stream.queue.pop_front();
    lock.unlock();
    if (!has_failed[stream.gpu])
      work();
    ++stream.done;
  }
  return health_of(stream.gpu);
}

std::uint64_t end_of(CUstream_st& stream) {
  const std::lock_guard lock{stream.changing};
  return stream.queued;
}

}  // namespace

void misuse(const char* what) {
  std::fprintf(stderr, "the GPU stand-in: assertion failed: %s\n", what);
  std::abort();
}

std::string setting(std::string_view name) {
  const char* all = std::getenv("DYNAMO_STAND_IN");
  for (std::string_view rest = all == nullptr ? "" : all; !rest.empty();) {
    const auto item = rest.substr(0, rest.find(','));
    if (item.starts_with(name) && item.substr(name.size()).starts_with('='))
      return std::string{item.substr(name.size() + 1)};
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
  }
  return "";
}

int setting(std::string_view name, int usual) {
  const auto text = setting(name);
  return text.empty() ? usual : std::stoi(text);
}

int current_gpu() {
  require(chosen_gpu >= 0, "a thread has not chosen its GPU, and would make a context on the first");
  return chosen_gpu;
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  require(stream != nullptr && stream->gpu == current_gpu(), "work goes to a stream of another GPU");
  const std::lock_guard lock{stream->changing};
  if (stream->captured) {
    stream->captured->push_back(std::move(work));
  } else {
    stream->queue.push_back(std::move(work));
    ++stream->queued;
  }
  return health_of(stream->gpu);
}

void drain_gpu() {
  std::unique_lock lock{streams().mutex};
  const auto all = streams().all;
  lock.unlock();
  for (const auto& stream : all)
    if (stream->gpu == current_gpu())
      run_to(*stream, end_of(*stream));
}

}  // namespace dynamo::stand_in

using namespace dynamo::stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDeviceCount(int* count) {
  *count = setting("gpus", 4);
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= setting("gpus", 4))
    return cudaErrorInvalidDevice;
  chosen_gpu = gpu;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {.name = "stand-in on the CPU"};
  properties->major = setting("capability", 90) / 10;
  properties->minor = setting("capability", 90) % 10;
  properties->totalGlobalMem = std::size_t(setting("memory", 256)) << 20U;
  properties->multiProcessorCount = setting("multiprocessors", 2);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 0;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorIllegalAddress)
    return "an illegal memory access was encountered";
  if (error == cudaErrorPeerAccessUnsupported)
    return "peer access is not supported between these two devices";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the stand-in";
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return health_of(current_gpu());
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned /*flags*/, int /*priority*/) {
  const auto stream = std::make_shared<CUstream_st>();
  stream->gpu = current_gpu();
  *made = stream.get();
  const std::lock_guard lock{streams().mutex};
  streams().all.insert(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  require(!stream->captured, "a stream is awaited while it is captured");
  return run_to(*stream, end_of(*stream));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto error = cudaStreamSynchronize(stream);
  const std::lock_guard lock{streams().mutex};
  streams().all.erase(stream->shared_from_this());
  return error;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return health_of(current_gpu());
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  require(!stream->captured, "an event is recorded into a graph");
  *event = {stream->shared_from_this(), end_of(*stream)};
  return health_of(stream->gpu);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (!event->stream)
    return cudaSuccess;
  if (const auto file = setting("fault"); !file.empty() && ::unlink(file.c_str()) == 0)
    has_failed[event->stream->gpu] = true;
  return run_to(*event->stream, event->position);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const std::lock_guard lock{stream->changing};
  stream->captured.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock{stream->changing};
  auto work = std::exchange(stream->captured, std::nullopt).value();
  if (is_broken("graph_results"))
    work.erase(work.begin());
  *graph = is_broken("graphs") ? nullptr : new CUgraph_st{std::move(work)};
  return *graph == nullptr ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long /*flags*/) {
  *runnable = new CUgraphExec_st{std::make_shared<work_list>(graph->work)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return enqueue(stream, [work = runnable->work] {
    for (const auto& each : *work)
      each();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  delete runnable;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
