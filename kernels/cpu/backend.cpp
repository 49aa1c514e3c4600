#include "kernels/cpu/backend.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/cpu/buffers.hpp"
#include "kernels/cpu/experts.hpp"
#include "kernels/cpu/simd_kernels.hpp"
#include "kernels/cpu/thread_pool.hpp"
#include "kernels/host/host_backend.hpp"
#include "kernels/host/memory.hpp"
#include "kernels/host/routing.hpp"

namespace dynamo {
namespace cpu {
namespace {

constexpr int max_threads = 1024;
constexpr int rows_per_task = 16;
constexpr int max_shared_scratch_floats = 1 << 22;

class cpu_backend final : public host::host_backend {
public:
  cpu_backend(const cpu_backend_options& options, const simd_kernels& kernels, const bf16_kernels& bf16)
      : kernels_{kernels},
        bf16_{bf16},
        quantizes_{options.quantizes},
        multiply_{kernels.linear, options.uses_dot_products && kernels.dot_int8.linear != nullptr ? kernels.dot_int8
                                                                                                  : kernels.plain_int8},
        cores_{options.cores},
        pool_{options.threads, options.cores, options.may_spin} {
    // The stream's thread is the pool's first.
    stream_.enqueue([this] { stay_on_cores(cores_); });
  }

  ~cpu_backend() override { stream_.synchronize(); }

  std::string description() const override {
    const auto unit = quantizes_ ? multiply_.int8.name : bf16_.name;
    return fmt::format("cpu ({}{}{}, {} thread{})", kernels_.name, unit.empty() ? "" : " and ", unit, pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  absl::Status reserve(const step_limits& limits) override {
    const attention_sizes sizes{limits.attention};
    const auto all_parts = std::int64_t{limits.samples} * limits.attention.heads * sizes.part *
                           divide_up(limits.context_length, segment_positions);
    tile_tokens_ = sizes.tile_tokens;
    tiles_.reserve(limits.tokens);
    sampled_tiles_.reserve(limits.samples);
    reserve_for(limits);
    DYNAMO_ASSIGN_OR_RETURN(turns_,
                            make_scratch(limits.tokens, limits.attention.head_size - limits.attention.latent_size));
    DYNAMO_ASSIGN_OR_RETURN(attention_scratch_, make_scratch(pool_.threads(), static_cast<int>(sizes.per_thread())));
    DYNAMO_ASSIGN_OR_RETURN(
        shared_scratch_,
        make_scratch(1, static_cast<int>(std::min<std::int64_t>(all_parts, max_shared_scratch_floats))));
    DYNAMO_ASSIGN_OR_RETURN(sampler_scratch_, make_scratch(3 * pool_.threads(), limits.vocab_size));
    const int rows = std::max(limits.tokens, limits.samples);
    if (widest_quantized_ > 0) {
      DYNAMO_ASSIGN_OR_RETURN(
          multiply_.rounded, make_scratch(rows, divide_up(widest_quantized_, int8_group::inputs) * int8_group::floats));
    }
    if (limits.active_experts == 0)
      return absl::OkStatus();
    expert_mixer::scratch memory;
    DYNAMO_ASSIGN_OR_RETURN(memory.gathered, make_scratch(rows, limits.hidden_size));
    DYNAMO_ASSIGN_OR_RETURN(memory.inner, make_scratch(rows, limits.expert_size));
    DYNAMO_ASSIGN_OR_RETURN(memory.sums, make_scratch(rows, limits.hidden_size));
    experts_.reserve(rows, limits.active_experts, memory);
    return absl::OkStatus();
  }

  absl::Status reserve_patches(const patch_limits& limits) override {
    patch_limits_ = limits;
    const grid_sizes sizes{limits.head_size};
    query_blocks_.reserve(limits.patches);
    DYNAMO_ASSIGN_OR_RETURN(turns_, make_scratch(limits.patches, limits.head_size));
    DYNAMO_ASSIGN_OR_RETURN(attention_scratch_, make_scratch(pool_.threads(), sizes.per_thread()));
    if (!rounds())
      return absl::OkStatus();
    const int pairs = round_up(divide_up(limits.widest_input, 2), amx_pairs);
    DYNAMO_ASSIGN_OR_RETURN(rounding_.rows,
                            make_scratch(round_up(std::min(limits.patches, most_rounded_rows), amx_rows), pairs));
    DYNAMO_ASSIGN_OR_RETURN(rounding_.strips,
                            make_scratch(pool_.threads(), std::max(pairs * rounded_strip_width, amx_strip_floats)));
    return absl::OkStatus();
  }

  std::string matrix_layout() const override {
    return fmt::format("cpu panels of 2x{}{}", kernels_.lanes, quantizes_ ? " in int8" : "");
  }

  bool quantizes() const override { return quantizes_; }

  bool keeps_f8() const override { return false; }

  std::size_t packed_bytes(const matrix_spec& spec) const override {
    const auto matrix = arrange(spec);
    return matrix.panels() * matrix.panel_elements() * matrix.element_bytes();
  }

  void pack(const matrix_spec& spec, int first_row, std::span<const std::byte> rows,
            std::span<std::byte> packed) const override {
    DYNAMO_ASSERT(packed.size() == packed_bytes(spec));
    DYNAMO_ASSERT(first_row + rows.size() / (spec.columns * size_of(spec.type)) <= std::size_t(spec.rows));
    if (const auto matrix = arrange(spec); matrix.type == dtype::int8)
      quantize_rows(matrix, first_row, spec.type, rows, packed.data());
    else
      (spec.type == dtype::f32 ? pack_rows<4> : pack_rows<2>)(matrix, first_row, rows, packed.data());
  }

  absl::StatusOr<std::unique_ptr<device_matrix>> make_matrix(const matrix_spec& spec,
                                                             std::span<const std::byte> packed) override {
    DYNAMO_ASSERT(packed.size() == spec.stack * packed_bytes(spec));
    if (arrange(spec).type == dtype::int8)
      widest_quantized_ = std::max(widest_quantized_, spec.columns);
    return std::make_unique<matrix_buffer>(arrange(spec, packed.data()), spec.stack, packed_bytes(spec));
  }

  absl::StatusOr<std::unique_ptr<device_vector>> make_vector(std::span<const float> values) override {
    DYNAMO_ASSIGN_OR_RETURN(auto vector, make_rows<vector_buffer>(1, static_cast<int>(values.size())));
    std::ranges::copy(values, vector->view.data);
    return vector;
  }

  absl::StatusOr<std::unique_ptr<activations>> make_activations(int max_rows, int columns,
                                                                precision /*kind*/) override {
    return make_rows<rows_buffer>(max_rows, columns);
  }

  absl::StatusOr<std::unique_ptr<kv_pool>> make_kv_pool(const kv_spec& spec) override {
    return host::paged_kv::make(spec, "head(keys[element][slot],values[slot][element])");
  }

  void begin_step(const step_inputs& step) override {
    stream_.enqueue([this, &step] {
      step_ = step;
      counts_ = row_counts{step};
      turns_frequencies_ = nullptr;
      plan_tiles();
    });
  }

  void embed(const device_matrix& table, activations& out) override {
    enqueue_for_rows(row_set::all, [this, &packed = view_of(table), to = view_of(out)](int row) {
      unpack_row(packed, token_of(row), to[row]);
    });
  }

  void inject(int level, activations& x) override {
    stream_.enqueue([this, level, to = view_of(x)] {
      for (std::size_t index = 0; index < step_.image_rows.size(); ++index) {
        const float* from = &step_.embeddings[index * (step_.embeddings.size() / step_.image_rows.size())];
        float* row = to[step_.image_rows[index]];
        if (level == 0)
          std::copy_n(from, to.columns, row);
        else
          std::transform(row, row + to.columns, from + level * to.columns, row, std::plus{});
      }
    });
  }

  void normalize(row_set rows, const activations& in, normalization norm, activations& out) override {
    enqueue_for_rows(rows, [this, from = view_of(in), weights = view_of(norm), to = view_of(out)](int row) {
      kernels_.normalize(from[row], nullptr, from.columns, weights, to[row]);
    });
  }

  void add_and_normalize(row_set rows, activations& residual, normalization norm, activations& x) override {
    enqueue_for_rows(rows, [this, sum = view_of(residual), weights = view_of(norm), to = view_of(x)](int row) {
      kernels_.normalize(sum[row], to[row], sum.columns, weights, to[row]);
    });
  }

  void linear(row_set rows, const activations& in, const device_matrix& weights, const device_vector* bias,
              activations& out) override {
    stream_.enqueue([this, rows, &in, &weights, bias, &out] {
      const auto& matrix = view_of(weights);
      if (rounding_.rows.data != nullptr && matrix.type == dtype::bf16)
        bf16_.linear(pool_, counts_[rows], view_of(in), matrix, view_of(bias), view_of(out), rounding_);
      else
        multiply_(pool_, counts_[rows], view_of(in), matrix, view_of(bias), view_of(out));
    });
  }

  void linear_by_head(row_set rows, const activations& in, const device_matrix& stack, activations& out) override {
    stream_.enqueue([this, rows, from = view_of(in), &stack, to = view_of(out)] {
      // In order, since a product stores whole vectors, which may reach into the next head.
      for (int head = 0, heads = height_of(stack); head < heads; ++head) {
        const auto matrix = view_of(stack, head);
        multiply_(pool_, counts_[rows], {from.data + head * (from.columns / heads), from.stride, matrix.inputs}, matrix,
                  nullptr, {to.data + head * (to.columns / heads), to.stride, matrix.outputs});
      }
    });
  }

  void add(row_set rows, const activations& addend, activations& x) override {
    enqueue_for_rows(rows, [this, from = view_of(addend), to = view_of(x)](int row) {
      kernels_.add_scaled(from[row], 1, to.columns, to[row]);
    });
  }

  void route(row_set rows, const activations& logits, const expert_choice& rule, const device_vector* bias) override {
    enqueue_for_rows(rows, [this, from = view_of(logits), rule, bias](int row) {
      host::choose_experts(rule, from[row], view_of(bias), experts_.choices_of(row));
    });
  }

  void mix_experts(row_set rows, const activations& in, const expert_weights& experts, activations& out) override {
    stream_.enqueue([this, rows, &in, experts, &out] {
      experts_.mix(kernels_, multiply_, pool_, counts_[rows], view_of(in), experts, view_of(out));
    });
  }

  void rotate_and_store_latent(const activations& queries, activations& latent, const rotary_embedding& rotary,
                               activations& absorbed, kv_pool& pool, int layer) override {
    stream_.enqueue([this, &queries, &latent, rotary, &absorbed, &pool, layer] {
      compute_turns(rotary);
      const latent_rows rows{view_of(queries), view_of(latent), view_of(absorbed)};
      const rotation turning{turns_, {}, view_of(rotary.key_norm), rotary.interleaved};
      const auto kv = view_of(pool, layer);
      pool_.run(static_cast<int>(tiles_.size()),
                [&](int tile, int /*thread*/) { kernels_.rotate_and_store_latent(tiles_[tile], rows, turning, kv); });
    });
  }

  void rotate_and_store(activations& qkv, const rotary_embedding& rotary, kv_pool& pool, int layer) override {
    stream_.enqueue([this, &qkv, rotary, &pool, layer] {
      compute_turns(rotary);
      const rotation turning{turns_, view_of(rotary.query_norm), view_of(rotary.key_norm)};
      const auto kv = view_of(pool, layer);
      pool_.run(static_cast<int>(tiles_.size()),
                [&](int tile, int /*thread*/) { kernels_.rotate_and_store(tiles_[tile], view_of(qkv), turning, kv); });
    });
  }

  void attend(row_set rows, const activations& qkv, const kv_pool& pool, int layer, int window,
              activations& out) override {
    stream_.enqueue([this, rows, &qkv, &pool, layer, window, &out] {
      kernels_.attend(pool_, {.tiles = rows == row_set::all ? tiles_ : sampled_tiles_,
                              .kv = view_of(pool, layer),
                              .window = window,
                              .qkv = view_of(qkv),
                              .out = view_of(out),
                              .thread_scratch = attention_scratch_,
                              .shared_scratch = std::span(shared_scratch_.data, shared_scratch_.columns)});
    });
  }

  void gather_sampled(const activations& in, activations& out) override {
    enqueue_for_rows(row_set::sampled, [this, from = view_of(in), to = view_of(out)](int row) {
      std::copy_n(from[step_.samples[row].row], from.columns, to[row]);
    });
  }

  void sample(const activations& logits, std::span<sample_result> results) override {
    stream_.enqueue([this, rows = view_of(logits), results] {
      pool_.run(counts_[row_set::sampled], [&](int row, std::ptrdiff_t thread) {
        const sampler_scratch scratch{sampler_scratch_[3 * thread], sampler_scratch_[3 * thread + 1],
                                      reinterpret_cast<token_id*>(sampler_scratch_[3 * thread + 2])};
        results[row] = kernels_.sample(std::span(rows[row], rows.columns), step_.samples[row], step_, scratch);
        drawn_[row] = results[row].chosen.token;
      });
    });
  }

  void begin_patches(const patch_inputs& step) override {
    stream_.enqueue([this, &step] {
      step_ = {.heights = step.heights, .widths = step.widths};
      patches_ = step;
      counts_ = row_counts{step};
      turns_frequencies_ = nullptr;
      plan_query_blocks();
    });
  }

  void embed_blends(const device_matrix& table, activations& out) override {
    enqueue_for_rows(row_set::all, [this, &packed = view_of(table), to = view_of(out)](int row) {
      const auto& [rows, weights] = patches_.blends[row];
      std::fill_n(to[row], packed.inputs, 0.0F);
      for (std::size_t tap = 0; tap < rows.size(); ++tap) {
        const std::ptrdiff_t first = packed.first_element(rows[tap]);
        for (std::ptrdiff_t input = 0; weights[tap] != 0 && input < packed.inputs; ++input)
          to[row][input] += weights[tap] * load_element(packed.type, packed.data, first + input * packed.panel_width());
      }
    });
  }

  void rotate_patches(activations& qkv, const rotary_embedding& rotary) override {
    stream_.enqueue([this, rows = view_of(qkv), rotary] {
      compute_turns(rotary);
      for_rows(row_set::all, [&](int row) {
        kernels_.rotate_heads(rows[row], 2 * patch_limits_.heads, patch_limits_.head_size, turns_[row]);
      });
    });
  }

  void attend_in_grids(const activations& qkv, activations& out) override {
    stream_.enqueue([this, &qkv, &out] {
      const auto kernel = rounds() ? bf16_.attend_in_grids : kernels_.attend_in_grids;
      kernel(pool_, {query_blocks_, patch_limits_.heads, patch_limits_.head_size, view_of(qkv), view_of(out),
                     attention_scratch_});
    });
  }

  void merge_patches(const activations& in, activations& out) override {
    enqueue_for_rows(row_set::all, [this, from = view_of(in), to = view_of(out)](int row) {
      const int group = patches_.patches_per_token;
      std::copy_n(from[row], from.columns, to[row / group] + row % group * from.columns);
    });
  }

  void write(std::span<const float> from, activations& to) override {
    stream_.enqueue([from, rows = view_of(to)] {
      for (std::ptrdiff_t row = 0; row < std::ssize(from) / rows.columns; ++row)
        std::copy_n(&from[row * rows.columns], rows.columns, rows[row]);
    });
  }

  void read(const activations& from, std::span<float> to) override {
    stream_.enqueue([rows = view_of(from), to] {
      for (std::ptrdiff_t row = 0; row < std::ssize(to) / rows.columns; ++row)
        std::copy_n(rows[row], rows.columns, &to[row * rows.columns]);
    });
  }

private:
  std::span<float> row_of(const activations& rows, int row) const override {
    return {view_of(rows)[row], std::size_t(view_of(rows).columns)};
  }

  bool rounds() const { return bf16_.linear != nullptr; }

  packed_matrix arrange(const matrix_spec& spec, const std::byte* data = nullptr) const {
    return {data,       quantizes_ && spec.may_quantize ? dtype::int8 : spec.type,
            spec.rows,  spec.columns,
            spec.gated, kernels_.lanes,
            spec.finish};
  }

  template <class Buffer>
  absl::StatusOr<std::unique_ptr<Buffer>> make_rows(int rows, int columns) {
    // A panel may start at any column, and the odd half keeps the rows of a tile out of each other's cache sets.
    const std::ptrdiff_t stride = round_up(columns, padding) + padding + padding / 2;
    DYNAMO_ASSIGN_OR_RETURN(auto memory, arena_.allocate(rows * stride * sizeof(float)));
    const float_rows view{reinterpret_cast<float*>(memory.get()), stride, columns};
    return std::make_unique<Buffer>(std::move(memory), view);
  }

  absl::StatusOr<float_rows> make_scratch(int rows, int columns) {
    DYNAMO_ASSIGN_OR_RETURN(auto scratch, make_rows<rows_buffer>(rows, columns));
    return scratch_.emplace_back(std::move(scratch))->view;
  }

  template <class Body>
  void for_rows(row_set rows, const Body& body) {
    const int count = counts_[rows];
    pool_.run(divide_up(count, rows_per_task), [&](int task, int /*thread*/) {
      for (int row = task * rows_per_task; row < std::min(count, (task + 1) * rows_per_task); ++row)
        body(row);
    });
  }

  template <class Body>
  void enqueue_for_rows(row_set rows, const Body& body) {
    stream_.enqueue([this, rows, body] { for_rows(rows, body); });
  }

  void plan_tiles() {
    const auto tile_of = [this](const token_run& run, int row, int tokens, int output_row) {
      return token_tile{.first_row = row,
                        .first_output_row = output_row,
                        .tokens = tokens,
                        .first_position = run.first_position + row - run.first_row,
                        .blocks = step_.block_tables.data() + run.first_block};
    };
    tiles_.clear();
    for (const auto& run : step_.runs)
      for (int row = run.first_row, end = row + run.rows; row < end; row += tile_tokens_)
        tiles_.push_back(tile_of(run, row, std::min(tile_tokens_, end - row), row));
    sampled_tiles_.clear();
    if (step_.runs.empty())
      return;
    for (const auto& request : step_.samples) {
      const auto& run = *std::prev(std::ranges::upper_bound(step_.runs, request.row, {}, &token_run::first_row));
      sampled_tiles_.push_back(tile_of(run, request.row, 1, static_cast<int>(sampled_tiles_.size())));
    }
  }

  void plan_query_blocks() {
    const int most = rows_per_block(counts_[row_set::all], patch_limits_.heads, pool_.threads());
    query_blocks_.clear();
    for (int first = 0; const int rows : patches_.grids) {
      const int size = round_up(divide_up(rows, divide_up(rows, most)), register_rows);
      for (int row = 0; row < rows; row += size)
        query_blocks_.push_back({first + row, std::min(size, rows - row), first, rows});
      first += rows;
    }
  }

  /// Once for a step, since its layers share them. A table for the whole context could outweigh a small model.
  void compute_turns(const rotary_embedding& rotary) {
    if (rotary.frequencies == turns_frequencies_ && rotary.amplitude == turns_amplitude_)
      return;
    turns_frequencies_ = rotary.frequencies;
    turns_amplitude_ = rotary.amplitude;
    const float* frequencies = view_of(rotary.frequencies);
    const float* axes = view_of(rotary.axes);
    const int pairs = turns_.columns / 2;
    for_rows(row_set::all, [&](int row) {
      for (int pair = 0; pair < pairs; ++pair) {
        const int position = position_on(axes == nullptr ? 0 : static_cast<int>(axes[pair]), step_, row);
        const float angle = static_cast<float>(position) * frequencies[pair];
        turns_[row][pair] = std::cos(angle) * rotary.amplitude;
        turns_[row][pairs + pair] = std::sin(angle) * rotary.amplitude;
      }
    });
  }

  simd_kernels kernels_;
  bf16_kernels bf16_;
  bool quantizes_;
  multiplier multiply_;
  int widest_quantized_ = 0;
  std::vector<int> cores_;
  host::arena arena_;
  std::vector<std::unique_ptr<rows_buffer>> scratch_;
  float_rows attention_scratch_;
  float_rows shared_scratch_;
  float_rows sampler_scratch_;
  rounding_scratch rounding_;
  int tile_tokens_ = 0;
  patch_limits patch_limits_;

  // The step that is running. Only operations touch these.
  patch_inputs patches_;
  expert_mixer experts_;
  std::vector<query_block> query_blocks_;
  std::vector<token_tile> tiles_;
  std::vector<token_tile> sampled_tiles_;
  float_rows turns_;
  const device_vector* turns_frequencies_ = nullptr;
  float turns_amplitude_ = 0;

  thread_pool pool_;
};

}  // namespace
}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const auto& kernels : cpu::supported_kernels())
    names.emplace_back(kernels.name);
  return names;
}

std::vector<std::string> cpu_bf16_units() {
  std::vector<std::string> names;
  for (const auto& kernels : cpu::supported_bf16_kernels())
    names.emplace_back(kernels.name);
  return names;
}

std::string fastest_cpu_bf16_unit() {
  const auto units = cpu::supported_bf16_kernels();
  return std::string{!units.empty() && units.front().beats_float32 ? units.front().name : ""};
}

absl::StatusOr<std::unique_ptr<backend>> make_cpu_backend(const cpu_backend_options& options) {
  if (options.threads < 1 || options.threads > cpu::max_threads)
    return invalid("threads must be from 1 to {}, not {}", cpu::max_threads, options.threads);
  const auto sets = cpu::supported_kernels();
  const auto set = options.instruction_set.empty()
                       ? sets.begin()
                       : std::ranges::find(sets, options.instruction_set, &cpu::simd_kernels::name);
  if (set == sets.end())
    return invalid("this CPU has no {}", options.instruction_set);
  if (options.bf16_unit.empty())
    return std::make_unique<cpu::cpu_backend>(options, *set, cpu::bf16_kernels{});
  const auto units = cpu::supported_bf16_kernels();
  const auto unit = std::ranges::find(units, options.bf16_unit, &cpu::bf16_kernels::name);
  if (unit == units.end() || set != sets.begin())
    return invalid("this CPU's {} has no bf16 products by {}", set->name, options.bf16_unit);
  return std::make_unique<cpu::cpu_backend>(options, *set, *unit);
}

}  // namespace dynamo
