// Block gather and scatter. Either side may be this GPU's memory, a peer's, or pinned host memory.
#include "kernels/cuda/device/common.cuh"

namespace dynamo::cuda {
namespace {

/// Enough to fill NVLink, and few enough to leave most of the GPU to the steps.
constexpr int most_copy_blocks = 64;
constexpr int copy_threads = 512;

struct piece_list {
  const copy_piece* pieces;
  int count;
};

__global__ void __launch_bounds__(copy_threads) copy_pieces_kernel(piece_list list) {
  constexpr int in_flight = 4;
  for (auto index = static_cast<int>(blockIdx.x); index < list.count; index += static_cast<int>(gridDim.x)) {
    const copy_piece piece = list.pieces[index];
    const auto addresses = reinterpret_cast<std::uintptr_t>(piece.from) | reinterpret_cast<std::uintptr_t>(piece.to);
    const std::size_t vectors = addresses % sizeof(four_words) == 0 ? piece.bytes / sizeof(four_words) : 0;
    for (std::size_t first = thread_index(); first < vectors; first += in_flight * copy_threads) {
      four_words held[in_flight] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i)
        if (first + i * copy_threads < vectors)
          held[i] = reinterpret_cast<const four_words*>(piece.from)[first + i * copy_threads];
#pragma unroll
      for (int i = 0; i < in_flight; ++i)
        if (first + i * copy_threads < vectors)
          reinterpret_cast<four_words*>(piece.to)[first + i * copy_threads] = held[i];
    }
    for (std::size_t byte = vectors * sizeof(four_words) + thread_index(); byte < piece.bytes; byte += copy_threads)
      piece.to[byte] = piece.from[byte];
  }
}

}  // namespace

void copy_pieces(launch_queue& queue, const copy_piece* pieces, int count) {
  launch(queue, copy_pieces_kernel, dim3(count < most_copy_blocks ? count : most_copy_blocks), copy_threads, 0,
         piece_list{pieces, count});
}

}  // namespace dynamo::cuda
