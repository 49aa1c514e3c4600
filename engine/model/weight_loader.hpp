#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/model/safetensors.hpp"
#include "kernels/backend.hpp"

namespace dynamo {

/// Moves a checkpoint onto a device. A model asks for each of its weights, and then calls `finish`, which reports the
/// first that was missing or misshapen; after such a one, requests return null. So no matrix is read for a model that
/// cannot start.
class weight_loader {
public:
  /// A tensor, and the number of rows that it must have.
  struct part {
    std::string name;
    int rows = 0;
  };

  weight_loader(std::filesystem::path folder, checkpoint tensors, backend& device);

  bool has(const std::string& name) const { return tensors_.contains(name); }

  /// The parts one below the other. It is filled by `finish`.
  std::unique_ptr<device_matrix> matrix(std::initializer_list<part> parts, int columns, bool gated = false);

  /// The parts one after the other.
  std::unique_ptr<device_vector> vector(std::initializer_list<part> parts);

  /// Constants that come from the configuration.
  std::unique_ptr<device_vector> constants(std::span<const float> values);

  /// Whether `name` is a copy of `original`. If so, it need not be loaded.
  bool skip_if_copy(const std::string& name, const std::string& original);

  /// Lets tensors whose names end so stay unloaded.
  void skip_suffix(std::string_view suffix);

  /// Adds to the fingerprint something else that changes what the model computes.
  void mix_in(std::span<const std::byte> bytes);

  /// Fails if a tensor is left over. Fills the matrices, and returns a fingerprint of all that was loaded, which does
  /// not depend on how the checkpoint is sharded.
  absl::StatusOr<std::string> finish(int threads);

private:
  using digest = std::array<std::uint64_t, 2>;

  /// Rows that are read, hashed and packed together, while they are in the cache.
  struct slice {
    const stored_tensor* tensor;
    std::uint64_t offset;
    std::uint64_t bytes;
    device_matrix* matrix;
    int first_row;
  };

  static digest hash(std::span<const std::byte> bytes);
  absl::StatusOr<const stored_tensor*> claim(const std::string& name, const std::vector<std::uint64_t>& shape);
  absl::StatusOr<std::unique_ptr<device_matrix>> plan_matrix(std::span<const part> parts, int columns, bool gated);
  absl::StatusOr<std::unique_ptr<device_vector>> load_vector(std::span<const part> parts);

  template <class T>
  T keep_error(absl::StatusOr<T> result) {
    status_.Update(result.status());
    return result.ok() ? *std::move(result) : T{};
  }

  std::filesystem::path folder_;
  checkpoint tensors_;
  backend& device_;
  absl::Status status_;
  std::set<std::string> claimed_;
  std::vector<slice> slices_;
  std::vector<digest> digests_;
};

}  // namespace dynamo
