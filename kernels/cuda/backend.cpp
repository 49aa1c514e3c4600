#include "kernels/cuda/backend.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/attention.hpp"
#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/products.hpp"
#include "kernels/cuda/step_queue.hpp"

namespace dynamo::cuda {
namespace {

constexpr int least_capability = 80;
constexpr int f8_scaling_capability = 90;  // cuBLASLt has scales for 128 x 128 blocks on Hopper alone.

rows_view dense_floats(const void* data, int columns) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), columns, columns, /*is_full=*/true};
}

number_array numbers_of(const rows_view& rows) {
  return {rows.data, !rows.is_full};
}

class cuda_backend final : public stream_backend {
public:
  cuda_backend(int index, gpu_facts facts, fast_paths paths, stream_owner own)
      : gpu_{index},
        facts_{std::move(facts)},
        stream_{std::move(own)},
        maker_{index, stream_.get()},
        products_{index, paths},
        attention_{paths.tensor_attention},
        queue_{index, stream_.get()} {}

  ~cuda_backend() override {
    queue_.synchronize();
    if (use_gpu(gpu_).ok())
      cudaStreamSynchronize(stream_.get());  // Uploads need no fence.
  }

  int gpu() const override { return gpu_; }
  cudaStream_t stream() const override { return stream_.get(); }
  std::string description() const override { return fmt::format("cuda:{} ({})", gpu_, facts_.name); }

  absl::StatusOr<gpu_memory> memory() const override {
    DYNAMO_RETURN_IF_ERROR(use_gpu(gpu_));
    std::size_t free = 0;
    std::size_t total = 0;
    DYNAMO_RETURN_IF_ERROR(check(cudaMemGetInfo(&free, &total), "say how much memory is free"));
    return gpu_memory{total, free, maker_.bytes()};
  }

  std::string matrix_layout() const override { return packer_.matrix_layout(); }
  bool keeps_f8() const override { return packer_.keeps_f8(); }
  std::size_t packed_bytes(const matrix_spec& spec) const override { return packer_.packed_bytes(spec); }

  void pack(const matrix_spec& spec, int first_row, std::span<const std::byte> rows,
            std::span<std::byte> packed) const override {
    packer_.pack(spec, first_row, rows, packed);
  }

  absl::Status reserve(const step_limits& limits) override {
    const auto tiling = tile_sizes::of(limits.attention, facts_.multiprocessors);
    DYNAMO_RETURN_IF_ERROR(queue_.reserve(maker_, limits, tiling));
    DYNAMO_RETURN_IF_ERROR(products_.reserve(maker_, std::max(limits.tokens, limits.samples)));
    DYNAMO_RETURN_IF_ERROR(attention_.reserve(maker_, limits.attention, tiling));
    DYNAMO_RETURN_IF_ERROR(experts_.reserve(maker_, limits));
    DYNAMO_ASSIGN_OR_RETURN(drawn_, maker_.scratch<token_id>(limits.samples));
    DYNAMO_ASSIGN_OR_RETURN(spare_logits_, maker_.scratch<float>(std::size_t(limits.samples) * limits.vocab_size));
    return absl::OkStatus();
  }

  absl::Status reserve_patches(const patch_limits& limits) override {
    patch_kv_.shape = {limits.heads, limits.heads, limits.head_size};
    patch_kv_.block_stride = sizeof(std::uint16_t) * limits.heads * patch_kv_.shape.stored_size();
    DYNAMO_ASSIGN_OR_RETURN(patch_kv_.data, maker_.scratch<std::byte>(limits.patches * patch_kv_.block_stride));
    return reserve({.tokens = limits.patches, .attention = patch_kv_.shape});
  }

  absl::StatusOr<std::unique_ptr<device_matrix>> make_matrix(const matrix_spec& spec,
                                                             std::span<const std::byte> packed) override {
    DYNAMO_ASSIGN_OR_RETURN(auto matrix, maker_.make_matrix(spec, packed));
    products_.expect(matrix->view);
    return matrix;
  }

  absl::StatusOr<std::unique_ptr<device_vector>> make_vector(std::span<const float> values) override {
    return maker_.make_vector(values);
  }

  absl::StatusOr<std::unique_ptr<activations>> make_activations(int max_rows, int columns, precision kind) override {
    return maker_.make_rows(max_rows, columns, kind);
  }

  absl::StatusOr<std::unique_ptr<kv_pool>> make_kv_pool(const kv_spec& spec) override {
    queue_.set_block_size(spec.block_size);
    return maker_.make_pool(spec);
  }

  void begin_step(const step_inputs& step) override {
    step_ = step;
    counts_ = row_counts{step};
    queue_.begin(step);
  }

  void embed(const device_matrix& table, activations& out) override {
    cuda::embed(queue_, counts_[row_set::all], {view_of(table), queue_.view().rows, drawn_, nullptr, view_of(out)});
  }

  void inject(int level, activations& x) override {
    const auto rows = static_cast<int>(step_.image_rows.size());
    if (rows == 0)
      return;
    const int columns = view_of(x).columns;
    const auto all_levels = dense_floats(queue_.view().embeddings, static_cast<int>(step_.embeddings.size() / rows));
    copy_rows(queue_, rows,
              {.from = all_levels.from(0, level * columns),
               .to = view_of(x),
               .columns = columns,
               .to_rows = queue_.view().image_rows,
               .adds = level > 0});
  }

  void normalize(row_set rows, const activations& in, normalization norm, activations& out) override {
    cuda::normalize(queue_, counts_[rows], {view_of(in), view_of(out), view_of(norm)});
  }

  void add_and_normalize(row_set rows, activations& residual, normalization norm, activations& x) override {
    cuda::normalize(queue_, counts_[rows], {view_of(residual), view_of(x), view_of(norm), /*adds=*/true});
  }

  void linear(row_set rows, const activations& in, const device_matrix& weights, const device_vector* bias,
              activations& out) override {
    if (queue_.is_sound())
      queue_.note(products_.run(queue_, counts_[rows], view_of(in), view_of(weights), view_of(bias), view_of(out)));
  }

  void linear_by_head(row_set rows, const activations& in, const device_matrix& stack, activations& out) override {
    multiply_rows(queue_, {view_of(in), view_of(stack), nullptr, view_of(out), counts_[rows]});
  }

  void add(row_set rows, const activations& addend, activations& x) override {
    copy_rows(queue_, counts_[rows],
              {.from = view_of(addend), .to = view_of(x), .columns = view_of(x).columns, .adds = true});
  }

  void route(row_set rows, const activations& logits, const expert_choice& rule, const device_vector* bias) override {
    experts_.choose(queue_, counts_[rows],
                    {view_of(logits), rule, view_of(bias), queue_.is_recording() ? queue_.view().rows : nullptr});
  }

  void mix_experts(row_set rows, const activations& in, const expert_weights& experts, activations& out) override {
    experts_.mix(queue_, counts_[rows], view_of(in), experts, view_of(out));
  }

  void rotate_and_store(activations& qkv, const rotary_embedding& rotary, kv_pool& pool, int layer) override {
    cuda::rotate_and_store(queue_, counts_[row_set::all], rotation_of(qkv, rotary, view_of(pool, layer)));
  }

  void rotate_and_store_latent(const activations& queries, activations& latent, const rotary_embedding& rotary,
                               activations& absorbed, kv_pool& pool, int layer) override {
    auto work = rotation_of(queries, rotary, view_of(pool, layer));
    work.latent = view_of(latent);
    work.absorbed = view_of(absorbed);
    work.interleaved = rotary.interleaved;
    cuda::rotate_and_store(queue_, counts_[row_set::all], work);
  }

  void attend(row_set rows, const activations& qkv, const kv_pool& pool, int layer, int window,
              activations& out) override {
    attend_in(rows, {.qkv = view_of(qkv), .out = view_of(out), .kv = view_of(pool, layer), .window = window});
  }

  void gather_sampled(const activations& in, activations& out) override {
    copy_rows(queue_, counts_[row_set::sampled],
              {view_of(in), view_of(out), view_of(in).columns, queue_.view().sampled_rows});
  }

  void sample(const activations& logits, std::span<sample_result> results) override {
    const auto& step = queue_.view();
    cuda::sample(queue_, counts_[row_set::sampled],
                 {view_of(logits), step.requests, reinterpret_cast<const logit_edit*>(step.origin),
                  reinterpret_cast<const std::uint32_t*>(step.origin), spare_logits_, queue_.results(), drawn_});
    queue_.fetch_results(results);
  }

  void sum_across(communicator& ranks, row_set rows, activations& x) override {
    if (counts_[rows] > 0 && queue_.is_sound())
      queue_.note(ranks.all_reduce(numbers_of(view_of(x)), std::size_t(counts_[rows]) * view_of(x).stride));
  }

  void join_columns(communicator& ranks, const activations& in, activations& out) override {
    const int rows = counts_[row_set::sampled];
    if (rows == 0 || !queue_.is_sound())
      return;
    const auto share = [&](int member) { return share_of(view_of(out).columns, member, ranks.members()); };
    const auto part = [&](int member) {
      return dense_floats(spare_logits_ + std::size_t(rows) * share(member).first, share(member).count);
    };
    shares_.clear();
    for (int member = 0; member < ranks.members(); ++member)
      shares_.push_back(std::size_t(rows) * share(member).count);
    copy_rows(queue_, rows, {view_of(in), part(ranks.member()), view_of(in).columns});
    queue_.note(ranks.all_gather({spare_logits_}, shares_));
    for (int member = 0; member < ranks.members(); ++member)
      copy_rows(queue_, rows, {part(member), view_of(out).from(0, share(member).first), share(member).count});
  }

  void pool_rows(communicator& ranks, row_set rows, const activations& in, activations& pooled) override {
    copy_rows(queue_, counts_[rows], {view_of(in), own_part(ranks, rows, view_of(pooled)), view_of(in).columns});
    if (queue_.is_sound())
      queue_.note(ranks.all_gather(numbers_of(view_of(pooled)), shares_));
  }

  void return_rows(communicator& ranks, row_set rows, activations& pooled, activations& out) override {
    const auto own = own_part(ranks, rows, view_of(pooled));
    if (queue_.is_sound())
      queue_.note(ranks.reduce_scatter(numbers_of(view_of(pooled)), shares_));
    copy_rows(queue_, counts_[rows], {own, view_of(out), own.columns});
  }

  void begin_patches(const patch_inputs& step) override {
    counts_ = row_counts{step};
    patches_per_token_ = step.patches_per_token;
    queue_.begin(step);
  }

  void embed_blends(const device_matrix& table, activations& out) override {
    cuda::embed(queue_, counts_[row_set::all], {view_of(table), nullptr, nullptr, queue_.view().blends, view_of(out)});
  }

  void rotate_patches(activations& qkv, const rotary_embedding& rotary) override {
    cuda::rotate_and_store(queue_, counts_[row_set::all], rotation_of(qkv, rotary, {.shape = patch_kv_.shape}));
  }

  // Keys and values go through a pool of their own, so that the decoder's kernels serve here too.
  void attend_in_grids(const activations& qkv, activations& out) override {
    cuda::rotate_and_store(queue_, counts_[row_set::all], rotation_of(qkv, {}, patch_kv_));
    attend_in(row_set::all, {.qkv = view_of(qkv), .out = view_of(out), .kv = patch_kv_});
  }

  void merge_patches(const activations& in, activations& out) override {
    copy_rows(
        queue_, counts_[row_set::all],
        {.from = view_of(in), .to = view_of(out), .columns = view_of(in).columns, .side_by_side = patches_per_token_});
  }

  void write(std::span<const float> from, activations& to) override {
    const int columns = view_of(to).columns;
    copy_rows(queue_, static_cast<int>(from.size() / columns),
              {dense_floats(queue_.stage_from(std::as_bytes(from)), columns), view_of(to), columns});
  }

  void read(const activations& from, std::span<float> to) override {
    const int columns = view_of(from).columns;
    copy_rows(queue_, static_cast<int>(to.size() / columns),
              {view_of(from), dense_floats(queue_.stage_for(std::as_writable_bytes(to)), columns), columns});
  }

  fast_paths paths_taken() const override {
    auto paths = products_.taken();
    paths.tensor_attention = attention_.has_used_tensor_cores();
    return paths;
  }

  absl::Status record(int rows, absl::FunctionRef<void()> queue) override { return queue_.record(rows, queue); }
  bool replay(const step_inputs& step, std::span<sample_result> results) override {
    return queue_.replay(step, results);
  }
  void drop_recordings() override { queue_.drop_recordings(); }
  void fence(fence_callback passed) override { queue_.fence(std::move(passed)); }
  void synchronize() override { queue_.synchronize(); }

private:
  rotary_work rotation_of(const activations& qkv, const rotary_embedding& rotary, const kv_view& kv) const {
    return {view_of(qkv),     queue_.view().rows,         view_of(rotary.frequencies), view_of(rotary.axes),
            rotary.amplitude, view_of(rotary.query_norm), view_of(rotary.key_norm),    kv};
  }

  void attend_in(row_set rows, attention_work work) {
    const auto& step = queue_.view();
    work.blocks = reinterpret_cast<const block_id*>(step.origin);
    if (rows == row_set::sampled)
      return attention_.run(queue_, step.sampled, work);
    attention_.run(queue_, step.wide, work);
    attention_.run(queue_, step.narrow, work);
  }

  /// This group's rows of `pooled`. Leaves the sizes of all the groups' in `shares_`.
  rows_view own_part(const communicator& ranks, row_set rows, const rows_view& pooled) {
    const auto counts = rows_by_group(step_, rows);
    shares_.clear();
    for (const int count : counts)
      shares_.push_back(std::size_t(count) * pooled.stride);
    return pooled.from(total_of(counts.first(ranks.member())));
  }

  int gpu_;
  gpu_facts facts_;
  row_packer packer_;
  stream_owner stream_;
  buffer_maker maker_;
  product_runner products_;
  attention_runner attention_;
  expert_runner experts_;
  token_id* drawn_ = nullptr;
  float* spare_logits_ = nullptr;
  kv_view patch_kv_;

  // The step that is being queued.
  step_inputs step_;
  row_counts counts_;
  int patches_per_token_ = 1;
  std::vector<std::size_t> shares_;

  step_queue queue_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<gpu_backend>> make_cuda_backend(int gpu, fast_paths paths) {
  DYNAMO_ASSIGN_OR_RETURN(auto facts, facts_of(gpu));
  if (facts.capability < least_capability)
    return make_error(absl::StatusCode::kFailedPrecondition,
                      "{} has compute capability {}.{}, and 8.0 is the least; set 'device: cpu' to do without it",
                      facts.name, facts.capability / 10, facts.capability % 10);
  paths.library_f8_products = paths.library_f8_products && facts.capability == f8_scaling_capability;
  DYNAMO_ASSIGN_OR_RETURN(auto stream, make_stream(gpu, /*is_urgent=*/false));
  return std::make_unique<cuda_backend>(gpu, std::move(facts), paths, std::move(stream));
}

}  // namespace dynamo::cuda
