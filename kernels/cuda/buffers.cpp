#include "kernels/cuda/buffers.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "kernels/cuda/fabric.hpp"
#include "kernels/kv_blocks.hpp"

namespace dynamo::cuda {
namespace {

constexpr int vector_bytes = 16;
constexpr std::size_t upload_stage_bytes = std::size_t{4} << 20U;

/// cuBLASLt takes f8 inputs, and their scales, by fours.
constexpr int library_multiple = 4;

int width_on_gpu(const matrix_spec& spec) {
  return spec.type == dtype::f8 ? 1 : 2;
}

std::size_t row_bytes_on_gpu(const matrix_spec& spec) {
  return round_up(spec.columns * width_on_gpu(spec), vector_bytes);
}

}  // namespace

std::size_t row_packer::packed_bytes(const matrix_spec& spec) const {
  return spec.rows * row_bytes_on_gpu(spec) + spec.scale_bytes();
}

void row_packer::pack(const matrix_spec& spec, int first_row, std::span<const std::byte> rows,
                      std::span<std::byte> packed) const {
  const std::size_t stored_bytes = spec.columns * size_of(spec.type);
  for (std::size_t row = 0; row < rows.size() / stored_bytes; ++row) {
    const std::byte* from = &rows[row * stored_bytes];
    std::byte* to = &packed[(first_row + row) * row_bytes_on_gpu(spec)];
    if (spec.type == dtype::bf16 || spec.type == dtype::f8) {
      std::memcpy(to, from, stored_bytes);
      continue;
    }
    for (int column = 0; column < spec.columns; ++column) {
      const auto narrow = float_to_bf16(load_element(spec.type, from, column));
      std::memcpy(to + column * sizeof narrow, &narrow, sizeof narrow);
    }
  }
}

kv_view pool_on_gpu::view(int layer) const {
  const auto& place = layout_.layers[layer];
  return {memory_.get() + place.offset, place.block_stride, std::countr_zero(static_cast<unsigned>(spec_.block_size)),
          spec_.type == dtype::f32, spec_.attention};
}

absl::StatusOr<memory_owner> buffer_maker::allocate_zeros(std::size_t bytes) {
  DYNAMO_ASSIGN_OR_RETURN(auto memory, allocate_on_gpu(gpu_, bytes));
  DYNAMO_RETURN_IF_ERROR(check(cudaMemsetAsync(memory.get(), 0, bytes, stream_), "clear memory"));
  bytes_ += bytes;
  return memory;
}

absl::Status buffer_maker::upload(std::span<const std::byte> from, std::byte* to) {
  for (std::size_t done = 0; done < from.size(); done += upload_stage_bytes) {
    auto& [pinned, emptied] = stages_[uploads_++ % stages_.size()];
    if (!emptied) {
      DYNAMO_ASSIGN_OR_RETURN(pinned, allocate_pinned(gpu_, upload_stage_bytes));
      DYNAMO_ASSIGN_OR_RETURN(emptied, make_event(gpu_));
    }
    const auto bytes = std::min(from.size() - done, upload_stage_bytes);
    DYNAMO_RETURN_IF_ERROR(check(cudaEventSynchronize(emptied.get()), "take weights"));
    std::memcpy(pinned.get(), &from[done], bytes);
    DYNAMO_RETURN_IF_ERROR(
        check(cudaMemcpyAsync(to + done, pinned.get(), bytes, cudaMemcpyHostToDevice, stream_), "take weights"));
    DYNAMO_RETURN_IF_ERROR(check(cudaEventRecord(emptied.get(), stream_), "take weights"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<matrix_on_gpu>> buffer_maker::make_matrix(const matrix_spec& spec,
                                                                         std::span<const std::byte> packed) {
  const std::size_t value_bytes = spec.rows * row_bytes_on_gpu(spec);
  const std::size_t squares = divide_up(spec.columns, scale_block);
  const int scale_stride = round_up(static_cast<int>(squares), library_multiple);
  const int scale_rows = spec.type == dtype::f8 ? divide_up(spec.rows, scale_block) : 0;
  DYNAMO_ASSERT(packed.size() == spec.stack * (value_bytes + spec.scale_bytes()));
  std::vector<float> scales(std::size_t(spec.stack) * scale_rows * scale_stride);
  DYNAMO_ASSIGN_OR_RETURN(auto memory, allocate_zeros(spec.stack * value_bytes + std::span{scales}.size_bytes()));
  for (int index = 0; index < spec.stack; ++index) {
    const auto one = packed.subspan(index * (value_bytes + spec.scale_bytes()));
    DYNAMO_RETURN_IF_ERROR(upload(one.first(value_bytes), memory.get() + index * value_bytes));
    for (int row = 0; row < scale_rows; ++row)
      std::memcpy(&scales[std::size_t(index * scale_rows + row) * scale_stride],
                  &one[value_bytes + row * squares * sizeof(float)], squares * sizeof(float));
  }
  std::byte* tail = memory.get() + spec.stack * value_bytes;
  DYNAMO_RETURN_IF_ERROR(upload(std::as_bytes(std::span{scales}), tail));
  const matrix_view view{.data = memory.get(),
                         .scales = scales.empty() ? nullptr : reinterpret_cast<const float*>(tail),
                         .rows = spec.rows,
                         .columns = spec.columns,
                         .stride = static_cast<int>(row_bytes_on_gpu(spec)) / width_on_gpu(spec),
                         .scale_stride = scale_stride,
                         .stack = spec.stack,
                         .gated = spec.gated,
                         .finish = spec.finish};
  return std::make_unique<matrix_on_gpu>(std::move(memory), view);
}

absl::StatusOr<std::unique_ptr<vector_on_gpu>> buffer_maker::make_vector(std::span<const float> values) {
  DYNAMO_ASSIGN_OR_RETURN(auto memory, allocate_zeros(round_up(static_cast<int>(values.size_bytes()), vector_bytes)));
  DYNAMO_RETURN_IF_ERROR(upload(std::as_bytes(values), memory.get()));
  return std::make_unique<vector_on_gpu>(memory, reinterpret_cast<const float*>(memory.get()));
}

absl::StatusOr<std::unique_ptr<rows_on_gpu>> buffer_maker::make_rows(int rows, int columns, precision kind) {
  rows_view view{.stride = round_up(columns, vector_bytes / 2), .columns = columns, .is_full = kind == precision::full};
  DYNAMO_ASSIGN_OR_RETURN(auto memory, allocate_zeros(view.width() * view.stride * round_up(rows, library_multiple)));
  view.data = memory.get();
  return std::make_unique<rows_on_gpu>(std::move(memory), view);
}

absl::StatusOr<rows_view> buffer_maker::scratch_rows(int rows, int columns) {
  DYNAMO_ASSIGN_OR_RETURN(const auto made, make_rows(rows, columns, precision::working));
  scratch_.push_back(made->memory);
  return made->view;
}

absl::StatusOr<std::unique_ptr<pool_on_gpu>> buffer_maker::make_pool(const kv_spec& spec) {
  DYNAMO_ASSIGN_OR_RETURN(auto layout, lay_out_pool(spec, "head(keys[slot][element],values[slot][element])"));
  const std::size_t bytes = layout.blocks * layout.layers.front().block_stride;
  absl::StatusOr<memory_owner> memory = absl::UnimplementedError("");
  if (supports_fabric(gpu_))
    memory = allocate_in_fabric(gpu_, bytes);
  if (!memory.ok())
    memory = allocate_on_gpu(gpu_, bytes);
  if (absl::IsResourceExhausted(memory.status()))
    return make_error(memory.status().code(), "a kv_cache of {} is more memory than GPU {} has free beside the weights",
                      format_bytes(spec.max_bytes), gpu_);
  DYNAMO_RETURN_IF_ERROR(memory.status());
  // Copies on other streams may come at once.
  DYNAMO_RETURN_IF_ERROR(check(cudaMemsetAsync(memory->get(), 0, bytes, stream_), "clear memory"));
  DYNAMO_RETURN_IF_ERROR(check(cudaStreamSynchronize(stream_), "clear memory"));
  bytes_ += bytes;
  return std::make_unique<pool_on_gpu>(spec, std::move(layout), *std::move(memory));
}

}  // namespace dynamo::cuda
