#include "engine/model/weight_loader.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "base/log.hpp"
#include "engine/model/tensor_rows.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace dynamo {
namespace {

// Changing these changes every fingerprint.
constexpr std::uint64_t slice_bytes = std::uint64_t{256} << 10U;
constexpr std::uint64_t slice_row_multiple = 32;

// More gain nothing once the disk or the memory is the limit, and each has a buffer.
constexpr int max_loading_threads = 8;

absl::StatusOr<bool> same_content(const stored_tensor& a, const stored_tensor& b) {
  if (a.type != b.type || a.shape != b.shape || a.bytes != b.bytes)
    return false;
  std::vector<std::byte> of_a;
  std::vector<std::byte> of_b;
  for (std::uint64_t offset = 0; offset < a.bytes; offset += slice_bytes) {
    of_a.resize(std::min(slice_bytes, a.bytes - offset));
    of_b.resize(of_a.size());
    DYNAMO_RETURN_IF_ERROR(a.read(offset, of_a));
    DYNAMO_RETURN_IF_ERROR(b.read(offset, of_b));
    if (std::memcmp(of_a.data(), of_b.data(), of_a.size()) != 0)
      return false;
  }
  return true;
}

using digest = std::array<std::uint64_t, 2>;

digest hash(std::span<const std::byte> bytes) {
  const auto value = XXH3_128bits(bytes.data(), bytes.size());
  return {value.high64, value.low64};
}

class weight_loader {
public:
  weight_loader(std::filesystem::path folder, checkpoint tensors, const matrix_packer& device)
      : folder_{std::move(folder)}, tensors_{std::move(tensors)}, device_{device} {}

  absl::Status run(model_config config, const packing_options& options, snapshot_draft& draft) {
    DYNAMO_RETURN_IF_ERROR(check_shard(config, options.shard));
    DYNAMO_RETURN_IF_ERROR(settle_tied_weights(config));
    for (const auto& entry : list_weights(config, {}))
      for (const auto& part : entry.parts)
        DYNAMO_RETURN_IF_ERROR(entry.is_vector() ? read_vector(part) : plan_matrix(entry, part));
    DYNAMO_RETURN_IF_ERROR(refuse_left_overs(config));
    mix_in_arithmetic(config);

    auto weights = list_weights(config, options.shard);
    for (auto& entry : weights)
      if (!entry.is_vector())
        DYNAMO_RETURN_IF_ERROR(place_parts(entry));
    const auto bytes = place_weights(weights, device_);
    DYNAMO_ASSIGN_OR_RETURN(const auto payload,
                            draft.reserve(make_manifest(config, options.shard, weights, device_), bytes));
    for (const auto& entry : weights)
      if (entry.is_vector())
        pack_vector(entry, &payload[entry.offset]);
    DYNAMO_RETURN_IF_ERROR(pack_slices(payload, options));
    const auto fingerprint = hash(std::as_bytes(std::span{digests_}));
    std::memcpy(payload.data(), fmt::format("{:016x}{:016x}", fingerprint[0], fingerprint[1]).data(),
                packed_model::fingerprint_bytes);
    return absl::OkStatus();
  }

private:
  struct source {
    stored_matrix matrix;
    std::vector<part_place> places;
  };

  /// Rows that are read, hashed and packed together, while they are in the cache.
  struct slice {
    const source* from;
    index_range rows;
    std::optional<part_place> turned;  ///< They are read a second time, for this part alone.
  };

  template <class Values>
  void mix_in(const Values& values) {
    digests_.push_back(hash(std::as_bytes(std::span{values})));
  }

  void mix_in_arithmetic(const model_config& config) {
    mix_in(config.rope.frequencies);
    mix_in(std::array{config.norm_epsilon, config.rope.amplitude});
    mix_in(config.windows);
    if (device_.quantizes())
      mix_in(name_of(dtype::int8));
    if (const auto& vision = config.vision) {
      mix_in(config.rope.axes);
      mix_in(std::array{vision->heads, static_cast<int>(vision->activation)});
      mix_in(std::array{vision->norm_epsilon, vision->rope_theta});
      mix_in(vision->deepstack_layers);
    }
    if (const auto& latent = config.latent)
      mix_in(std::array{latent->score_scale, latent->interleaved ? 1.0F : 0.0F});
    if (config.mixture) {
      const auto& rule = config.mixture->choice;
      mix_in(std::array{rule.active, rule.groups, rule.active_groups, rule.normalized ? 1 : 0});
      mix_in(std::array{rule.scale});
    }
  }

  /// Tied weights may be saved under either name or both. If the two differ, transformers unties them.
  absl::Status settle_tied_weights(model_config& config) {
    const auto head = tensors_.find("lm_head.weight");
    if (!config.tied_embeddings || head == tensors_.end())
      return absl::OkStatus();
    const auto embeddings = tensors_.try_emplace(list_weights(config, {}).front().parts.front().tensor, head->second);
    if (!embeddings.second) {
      DYNAMO_ASSIGN_OR_RETURN(config.tied_embeddings, same_content(head->second, embeddings.first->second));
    }
    claimed_.insert(head->first);
    return absl::OkStatus();
  }

  absl::Status refuse_left_overs(const model_config& config) const {
    const auto is_unused = [&](const std::string& name) {
      for (int layer = config.layers; layer < config.layers + config.unused_layers; ++layer)
        if (name.starts_with(fmt::format("model.layers.{}.", layer)))
          return true;
      return name.ends_with("rotary_emb.inv_freq");
    };
    for (const auto& [name, tensor] : tensors_)
      if (!claimed_.contains(name) && !is_unused(name))
        return invalid("{} holds the weight {}, for which the model in config.json has no place",
                       tensor.file->path.string(), printable_name(name));
    return absl::OkStatus();
  }

  absl::StatusOr<const stored_tensor*> claim(const std::string& name, const std::vector<std::uint64_t>& shape) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end())
      return invalid("the model in {} lacks the weight {}", folder_.string(), name);
    const auto& tensor = found->second;
    if (!tensor.type)
      return invalid("{} stores {} as {}, but only BF16, F16, F32 and block-scaled F8_E4M3 are supported",
                     tensor.file->path.string(), name, printable_name(tensor.type_name));
    if (tensor.shape != shape)
      return invalid("{} gives {} the shape [{}], but config.json implies [{}]", tensor.file->path.string(), name,
                     fmt::join(std::span{tensor.shape}.first(std::min<std::size_t>(tensor.shape.size(), 8)), ", "),
                     fmt::join(shape, ", "));
    claimed_.insert(name);
    mix_in(fmt::format("{} {}", tensor.type_name, fmt::join(shape, " ")));
    return &tensor;
  }

  absl::Status plan_matrix(const weight_entry& entry, const weight_part& part) {
    const auto [found, is_new] = sources_.try_emplace(part.tensor);
    if (!is_new)
      return absl::OkStatus();
    auto shape = entry.kernel.empty() ? std::vector{static_cast<std::uint64_t>(part.columns)} : entry.kernel;
    shape.insert(shape.begin(), part.rows);
    auto& matrix = found->second.matrix;
    DYNAMO_ASSIGN_OR_RETURN(matrix.values, claim(part.tensor, shape));
    matrix.type = matrix.values->type.value_or(matrix.type);
    matrix.columns = part.columns;
    if (matrix.type == dtype::f8) {
      const auto squares = [](int size) { return static_cast<std::uint64_t>(divide_up(size, scale_block)); };
      DYNAMO_ASSIGN_OR_RETURN(matrix.scales,
                              claim(part.tensor + "_scale_inv", {squares(part.rows), squares(part.columns)}));
    }
    const auto step =
        static_cast<int>((slice_bytes / (slice_row_multiple * matrix.row_bytes()) + 1) * slice_row_multiple);
    for (int row = 0; row < part.rows; row += step)
      slices_.push_back({&found->second, {row, std::min(step, part.rows - row)}});
    return absl::OkStatus();
  }

  absl::Status read_vector(const weight_part& part) {
    DYNAMO_ASSIGN_OR_RETURN(const auto* tensor, claim(part.tensor, {static_cast<std::uint64_t>(part.rows)}));
    if (tensor->type == dtype::f8)
      return invalid("{} stores {} in fp8, which is for matrices alone", tensor->file->path.string(), part.tensor);
    std::vector<std::byte> bytes(tensor->bytes);
    DYNAMO_RETURN_IF_ERROR(tensor->read(0, bytes));
    auto& values = vectors_[part.tensor];
    for (int i = 0; i < part.rows; ++i)
      values.push_back(load_element(tensor->type.value_or(dtype::f32), bytes.data(), i));
    mix_in(values);
    return absl::OkStatus();
  }

  /// Also chooses the entry's dtype.
  absl::Status place_parts(weight_entry& entry) {
    entry.type = sources_.at(entry.parts.front().tensor).matrix.type;
    int row = 0;
    for (std::size_t index = 0; const auto& part : entry.parts) {
      auto& from = sources_.at(part.tensor);
      if (from.matrix.type != entry.type)
        return invalid("the model in {} stores {} and {} in different dtypes, which is not supported", folder_.string(),
                       entry.parts.front().tensor, part.tensor);
      if (index % entry.parts_of_matrix() == 0)
        row = 0;
      const part_place place{&entry, &part, static_cast<int>(index++ / entry.parts_of_matrix()), row};
      row += part.kept_rows.count;
      if (entry.transposed)
        slices_.push_back({&from, part.kept_rows, place});
      else
        from.places.push_back(place);
    }
    if (entry.type != dtype::f8 || (device_.keeps_f8() && entry.can_stay_f8()))
      return absl::OkStatus();
    entry.type = dtype::bf16;
    if (device_.keeps_f8() && entry.name.ends_with("down") && !std::exchange(has_warned_, true))
      log_event(spdlog::level::warn,
                "fp8 weights that this layout does not slice at multiples of 128 take twice the memory, as bf16",
                {{"weight", entry.name}});
    return absl::OkStatus();
  }

  void pack_vector(const weight_entry& entry, std::byte* to) const {
    for (const auto& part : entry.parts) {
      const auto values = std::span{vectors_.at(part.tensor)}.subspan(part.kept_rows.first, part.kept_rows.count);
      to = std::ranges::copy(std::as_bytes(values), to).out;
    }
  }

  absl::Status pack_slices(std::span<std::byte> payload, const packing_options& options) {
    struct worker {
      tensor_rows buffer;
      absl::Status status;
    };
    cpu::thread_pool pool{std::clamp(options.threads, 1, max_loading_threads), {}, false};
    std::vector<worker> workers(pool.threads());
    const auto first_digest = digests_.size();
    digests_.resize(first_digest + std::ranges::count_if(slices_, [](const slice& each) { return !each.turned; }));
    const auto pack_slice = [&](int index, tensor_rows& rows) {
      if (options.stop.stop_requested())
        return absl::CancelledError("the load was stopped");
      const auto& next = slices_[index];
      DYNAMO_RETURN_IF_ERROR(rows.read(next.from->matrix, next.rows));
      if (next.turned) {
        rows.pack(*next.turned, device_, payload);
        return absl::OkStatus();
      }
      digests_[first_digest + index] = hash(rows.bytes());
      for (const auto& place : next.from->places)
        rows.pack(place, device_, payload);
      return absl::OkStatus();
    };
    pool.run(static_cast<int>(slices_.size()), [&](int index, int thread) {
      if (auto& self = workers[thread]; self.status.ok())
        self.status = pack_slice(index, self.buffer);
    });
    for (const auto& each : workers)
      DYNAMO_RETURN_IF_ERROR(each.status);
    return absl::OkStatus();
  }

  std::filesystem::path folder_;
  checkpoint tensors_;
  const matrix_packer& device_;
  bool has_warned_ = false;
  std::set<std::string> claimed_;
  std::map<std::string, std::vector<float>> vectors_;
  std::map<std::string, source> sources_;
  std::vector<slice> slices_;  // Those that are hashed come first.
  std::vector<digest> digests_;
};

}  // namespace

absl::Status pack_checkpoint(const std::filesystem::path& folder, model_config config, const matrix_packer& device,
                             const packing_options& options, snapshot_draft& draft) {
  DYNAMO_ASSIGN_OR_RETURN(auto tensors, open_checkpoint(folder));
  return weight_loader{folder, std::move(tensors), device}.run(std::move(config), options, draft);
}

absl::StatusOr<packed_model> pack_in_memory(const std::filesystem::path& folder, const matrix_packer& device,
                                            const packing_options& options) {
  DYNAMO_ASSIGN_OR_RETURN(const auto config, load_model_config(folder));
  const auto pack = [&](snapshot_draft& draft) { return pack_checkpoint(folder, config, device, options, draft); };
  DYNAMO_ASSIGN_OR_RETURN(auto image, snapshot_store{}.open_or_build({.kind = "weights"}, pack));
  return packed_model::open(std::move(image), device);
}

}  // namespace dynamo
