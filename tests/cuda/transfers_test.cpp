#include <future>
#include <random>

#include "engine/gpu/checked_gpu.hpp"
#include "stand_in_gpu.hpp"
#include "transport/bulk.hpp"

namespace dynamo::test {
namespace {

constexpr std::size_t range_bytes = 11 << 20;

/// A pool on a GPU, and as much host memory after it.
struct gpu_endpoint {
  gpu_endpoint(const cuda_module& cuda, int gpu, replica_id id)
      : device{must(cuda.make_backend(gpu, {}))},
        pool{must(device->make_kv_pool({dtype::f16, 1, {1, 1, 16}, 16, range_bytes}))},
        transport{must(make_bulk_transport({pool->memory(), host}, "", must(open_checked_link(gpu, pool->memory()))))} {
    transport->add_peer(id, must(transport->add_reader(id)));
  }

  absl::Status read(replica_id peer, std::vector<bulk_copy> copies) const {
    std::promise<absl::Status> done;
    transport->read(peer, std::move(copies), [&](absl::Status status) { done.set_value(std::move(status)); });
    return done.get_future().get();
  }

  std::unique_ptr<backend> device;
  std::unique_ptr<kv_pool> pool;
  std::vector<std::byte> host{range_bytes};
  std::unique_ptr<bulk_transport> transport;
};

}  // namespace

TEST_CASE("reads that outgrow the staging buffers keep their bytes, on each path") {
  for (const char* settings : {"peers=1", "peers=0", "fabric=1"}) {
    CAPTURE(std::string{settings});
    const auto* cuda = stand_in_gpu(settings);
    if (cuda == nullptr)
      return;
    gpu_endpoint source{*cuda, 2, 1};
    gpu_endpoint reader{*cuda, 3, 2};
    std::mt19937 random{5};
    std::ranges::generate(std::span{reinterpret_cast<std::uint32_t*>(source.host.data()), range_bytes / 4},
                          std::ref(random));
    REQUIRE(source.read(1, {{range_bytes, 0, range_bytes}}).ok());

    // Some pieces come from the source's host memory.
    std::vector<bulk_copy> copies;
    for (std::size_t done = 0; done < range_bytes; done += copies.back().bytes)
      copies.push_back({done + (random() % 8 == 0 ? range_bytes : 0), done,
                        std::min<std::size_t>(1 + random() % 300000, range_bytes - done)});
    reader.transport->add_peer(1, must(source.transport->add_reader(2)));
    REQUIRE(reader.read(1, copies).ok());
    REQUIRE(reader.read(2, {{0, range_bytes, range_bytes}}).ok());
    CHECK((reader.host == source.host));
  }
}

}  // namespace dynamo::test
