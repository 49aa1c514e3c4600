#include "engine/model/weight_loader.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <utility>

#include "engine/model/safetensors.hpp"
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
  weight_loader(std::filesystem::path folder, checkpoint tensors, const backend& device)
      : folder_{std::move(folder)}, tensors_{std::move(tensors)}, device_{device} {}

  absl::Status run(model_config config, const packing_options& options, snapshot_draft& draft) {
    DYNAMO_ASSIGN_OR_RETURN(auto weights, choose_weights(config));
    for (auto& entry : weights)
      DYNAMO_RETURN_IF_ERROR(entry.columns == 0 ? read_vector(entry) : plan_matrix(entry));
    for (const auto& [name, tensor] : tensors_)
      if (!claimed_.contains(name) && !name.ends_with("rotary_emb.inv_freq"))
        return invalid("{} holds the weight {}, for which the model in config.json has no place",
                       tensor.file->path.string(), printable_name(name));
    mix_in(config.rope.frequencies);
    mix_in(std::array{config.norm_epsilon, config.rope.amplitude});
    mix_in(config.windows);
    if (const auto& vision = config.vision) {
      mix_in(config.rope.axes);
      mix_in(std::array{vision->heads, static_cast<int>(vision->activation)});
      mix_in(std::array{vision->norm_epsilon, vision->rope_theta});
      mix_in(vision->deepstack_layers);
    }

    const auto bytes = place_weights(weights, device_);
    DYNAMO_ASSIGN_OR_RETURN(const auto payload, draft.reserve(make_manifest(config, weights, device_), bytes));
    for (const auto& [entry, values] : vectors_)
      std::memcpy(&payload[entry->offset], values.data(), entry->bytes);
    DYNAMO_RETURN_IF_ERROR(pack_slices(payload, options));
    const auto fingerprint = hash(std::as_bytes(std::span{digests_}));
    std::memcpy(payload.data(), fmt::format("{:016x}{:016x}", fingerprint[0], fingerprint[1]).data(),
                packed_model::fingerprint_bytes);
    return absl::OkStatus();
  }

private:
  /// Rows that are read, hashed and packed together, while they are in the cache.
  struct slice {
    const stored_tensor* tensor;
    std::uint64_t offset;
    std::uint64_t bytes;
    const weight_entry* matrix;
    int first_row;
  };

  template <class Values>
  void mix_in(const Values& values) {
    digests_.push_back(hash(std::as_bytes(std::span{values})));
  }

  /// Tied weights may be saved under either name or both. If the two differ, transformers unties them.
  absl::StatusOr<std::vector<weight_entry>> choose_weights(model_config& config) {
    const auto embeddings = tensors_.find(list_weights(config).front().parts.front().tensor);
    const auto head = tensors_.find("lm_head.weight");
    if (config.tied_embeddings && embeddings != tensors_.end() && head != tensors_.end()) {
      DYNAMO_ASSIGN_OR_RETURN(config.tied_embeddings, same_content(head->second, embeddings->second));
      claimed_.insert(head->first);
    }
    auto weights = list_weights(config);
    if (config.tied_embeddings && embeddings == tensors_.end() && head != tensors_.end())
      weights.front().parts.front().tensor = head->first;
    return weights;
  }

  absl::StatusOr<const stored_tensor*> claim(const std::string& name, const std::vector<std::uint64_t>& shape) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end())
      return invalid("the model in {} lacks the weight {}", folder_.string(), name);
    const auto& tensor = found->second;
    if (!tensor.type)
      return invalid("{} stores {} as {}, but only BF16, F16 and F32 are supported and no quantised weights",
                     tensor.file->path.string(), name, printable_name(tensor.type_name));
    if (tensor.shape != shape)
      return invalid("{} gives {} the shape [{}], but config.json implies [{}]", tensor.file->path.string(), name,
                     fmt::join(std::span{tensor.shape}.first(std::min<std::size_t>(tensor.shape.size(), 8)), ", "),
                     fmt::join(shape, ", "));
    claimed_.insert(name);
    mix_in(fmt::format("{} {}", tensor.type_name, fmt::join(shape, " ")));
    return &tensor;
  }

  absl::Status plan_matrix(weight_entry& entry) {
    int row = 0;
    for (const auto& [name, rows] : entry.parts) {
      auto shape = entry.kernel.empty() ? std::vector{static_cast<std::uint64_t>(entry.columns)} : entry.kernel;
      shape.insert(shape.begin(), rows);
      DYNAMO_ASSIGN_OR_RETURN(const auto* tensor, claim(name, shape));
      if (row > 0 && tensor->type != entry.type)
        return invalid("the model in {} stores {} and {} in different dtypes, which is not supported", folder_.string(),
                       entry.parts.front().tensor, name);
      entry.type = tensor->type.value_or(entry.type);
      const std::uint64_t row_bytes = entry.columns * size_of(entry.type);
      const std::uint64_t step = (slice_bytes / (slice_row_multiple * row_bytes) + 1) * slice_row_multiple * row_bytes;
      for (std::uint64_t offset = 0; offset < tensor->bytes; offset += step) {
        slices_.push_back({tensor, offset, std::min(step, tensor->bytes - offset), &entry, row});
        row += static_cast<int>(slices_.back().bytes / row_bytes);
      }
    }
    return absl::OkStatus();
  }

  absl::Status read_vector(const weight_entry& entry) {
    std::vector<float> values;
    for (const auto& [name, rows] : entry.parts) {
      DYNAMO_ASSIGN_OR_RETURN(const auto* tensor, claim(name, {static_cast<std::uint64_t>(rows)}));
      std::vector<std::byte> bytes(tensor->bytes);
      DYNAMO_RETURN_IF_ERROR(tensor->read(0, bytes));
      for (int i = 0; i < rows; ++i)
        values.push_back(load_element(tensor->type.value_or(dtype::f32), bytes.data(), i));
    }
    mix_in(values);
    vectors_.emplace_back(&entry, std::move(values));
    return absl::OkStatus();
  }

  absl::Status pack_slices(std::span<std::byte> payload, const packing_options& options) {
    struct worker {
      std::vector<std::byte> buffer;
      absl::Status status;
    };
    cpu::thread_pool pool{std::clamp(options.threads, 1, max_loading_threads), {}, false};
    std::vector<worker> workers(pool.threads());
    const auto first_digest = digests_.size();
    digests_.resize(first_digest + slices_.size());
    const auto pack_slice = [&](int index, std::vector<std::byte>& buffer) {
      if (options.stop.stop_requested())
        return absl::CancelledError("the load was stopped");
      const auto& next = slices_[index];
      buffer.resize(std::max(buffer.size(), next.bytes));
      const auto rows = std::span{buffer}.first(next.bytes);
      DYNAMO_RETURN_IF_ERROR(next.tensor->read(next.offset, rows));
      digests_[first_digest + index] = hash(rows);
      device_.pack(next.matrix->spec(), next.first_row, rows, payload.subspan(next.matrix->offset, next.matrix->bytes));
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
  const backend& device_;
  std::set<std::string> claimed_;
  std::vector<std::pair<const weight_entry*, std::vector<float>>> vectors_;
  std::vector<slice> slices_;
  std::vector<digest> digests_;
};

}  // namespace

absl::Status pack_checkpoint(const std::filesystem::path& folder, model_config config, const backend& device,
                             const packing_options& options, snapshot_draft& draft) {
  DYNAMO_ASSIGN_OR_RETURN(auto tensors, open_checkpoint(folder));
  return weight_loader{folder, std::move(tensors), device}.run(std::move(config), options, draft);
}

absl::StatusOr<packed_model> pack_in_memory(const std::filesystem::path& folder, const backend& device,
                                            const packing_options& options) {
  DYNAMO_ASSIGN_OR_RETURN(const auto config, load_model_config(folder));
  const auto pack = [&](snapshot_draft& draft) { return pack_checkpoint(folder, config, device, options, draft); };
  DYNAMO_ASSIGN_OR_RETURN(auto image, snapshot_store{}.open_or_build({.kind = "weights"}, pack));
  return packed_model::open(std::move(image), device);
}

}  // namespace dynamo
