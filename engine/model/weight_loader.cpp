#include "engine/model/weight_loader.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <utility>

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

}  // namespace

weight_loader::weight_loader(std::filesystem::path folder, checkpoint tensors, backend& device)
    : folder_{std::move(folder)}, tensors_{std::move(tensors)}, device_{device} {}

std::unique_ptr<device_matrix> weight_loader::matrix(std::initializer_list<part> parts, int columns, bool gated) {
  return status_.ok() ? keep_error(plan_matrix(parts, columns, gated)) : nullptr;
}

std::unique_ptr<device_vector> weight_loader::vector(std::initializer_list<part> parts) {
  return status_.ok() ? keep_error(load_vector(parts)) : nullptr;
}

std::unique_ptr<device_vector> weight_loader::constants(std::span<const float> values) {
  mix_in(std::as_bytes(values));
  return keep_error(device_.make_vector(values));
}

bool weight_loader::skip_if_copy(const std::string& name, const std::string& original) {
  const bool is_copy = has(name) && has(original) && keep_error(same_content(tensors_[name], tensors_[original]));
  if (is_copy)
    claimed_.insert(name);
  return is_copy;
}

void weight_loader::skip_suffix(std::string_view suffix) {
  for (const auto& [name, tensor] : tensors_)
    if (name.ends_with(suffix))
      claimed_.insert(name);
}

void weight_loader::mix_in(std::span<const std::byte> bytes) {
  digests_.push_back(hash(bytes));
}

absl::StatusOr<std::string> weight_loader::finish(int threads) {
  DYNAMO_RETURN_IF_ERROR(status_);
  for (const auto& [name, tensor] : tensors_)
    if (!claimed_.contains(name))
      return invalid("{} holds the weight {}, for which the model in config.json has no place",
                     tensor.file->path.string(), printable_name(name));

  struct worker {
    std::vector<std::byte> buffer;
    absl::Status status;
  };
  cpu::thread_pool pool{std::clamp(threads, 1, max_loading_threads), {}, false};
  std::vector<worker> workers(pool.threads());
  const auto first_digest = digests_.size();
  digests_.resize(first_digest + slices_.size());
  const auto load_slice = [&](int index, std::vector<std::byte>& buffer) {
    const auto& next = slices_[index];
    buffer.resize(std::max(buffer.size(), next.bytes));
    const auto rows = std::span{buffer}.first(next.bytes);
    DYNAMO_RETURN_IF_ERROR(next.tensor->read(next.offset, rows));
    digests_[first_digest + index] = hash(rows);
    return device_.upload(*next.matrix, next.first_row, rows);
  };
  pool.run(static_cast<int>(slices_.size()), [&](int index, int thread) {
    if (auto& self = workers[thread]; self.status.ok())
      self.status = load_slice(index, self.buffer);
  });
  for (const auto& each : workers)
    DYNAMO_RETURN_IF_ERROR(each.status);
  const auto fingerprint = hash(std::as_bytes(std::span{digests_}));
  return fmt::format("{:016x}{:016x}", fingerprint[0], fingerprint[1]);
}

weight_loader::digest weight_loader::hash(std::span<const std::byte> bytes) {
  const auto value = XXH3_128bits(bytes.data(), bytes.size());
  return {value.high64, value.low64};
}

absl::StatusOr<const stored_tensor*> weight_loader::claim(const std::string& name,
                                                          const std::vector<std::uint64_t>& shape) {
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
  const auto description = fmt::format("{} {}", tensor.type_name, fmt::join(shape, " "));
  mix_in(std::as_bytes(std::span{description}));
  return &tensor;
}

absl::StatusOr<std::unique_ptr<device_matrix>> weight_loader::plan_matrix(std::span<const part> parts, int columns,
                                                                          bool gated) {
  matrix_spec spec{.columns = columns, .gated = gated};
  std::vector<const stored_tensor*> sources;
  for (const auto& [name, rows] : parts) {
    DYNAMO_ASSIGN_OR_RETURN(const auto* tensor,
                            claim(name, {static_cast<std::uint64_t>(rows), static_cast<std::uint64_t>(columns)}));
    if (!sources.empty() && tensor->type != spec.type)
      return invalid("the model in {} stores {} and {} in different dtypes, which is not supported", folder_.string(),
                     parts.front().name, name);
    sources.push_back(tensor);
    spec.type = tensor->type.value_or(spec.type);
    spec.rows += rows;
  }
  DYNAMO_ASSIGN_OR_RETURN(auto matrix, device_.make_matrix(spec));

  const std::uint64_t row_bytes = columns * size_of(spec.type);
  const std::uint64_t step = (slice_bytes / (slice_row_multiple * row_bytes) + 1) * slice_row_multiple * row_bytes;
  int row = 0;
  for (const auto* tensor : sources) {
    for (std::uint64_t offset = 0; offset < tensor->bytes; offset += step) {
      slices_.push_back({tensor, offset, std::min(step, tensor->bytes - offset), matrix.get(), row});
      row += static_cast<int>(slices_.back().bytes / row_bytes);
    }
  }
  return matrix;
}

absl::StatusOr<std::unique_ptr<device_vector>> weight_loader::load_vector(std::span<const part> parts) {
  std::vector<float> values;
  for (const auto& [name, rows] : parts) {
    DYNAMO_ASSIGN_OR_RETURN(const auto* tensor, claim(name, {static_cast<std::uint64_t>(rows)}));
    std::vector<std::byte> bytes(tensor->bytes);
    DYNAMO_RETURN_IF_ERROR(tensor->read(0, bytes));
    for (int i = 0; i < rows; ++i)
      values.push_back(load_element(tensor->type.value_or(dtype::f32), bytes.data(), i));
  }
  mix_in(std::as_bytes(std::span{values}));
  return device_.make_vector(values);
}

}  // namespace dynamo
