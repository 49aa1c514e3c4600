#include "engine/model/safetensors.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.hpp"
#include "base/units.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors files are read without swapping bytes");

constexpr std::uint64_t max_header_bytes = std::uint64_t{16} << 20U;

absl::Status read_exactly(const tensor_file& file, std::uint64_t offset, std::span<std::byte> to) {
  while (!to.empty()) {
    const auto count = ::pread(file.fd.get(), to.data(), to.size(), static_cast<off_t>(offset));
    if (count == 0)
      return invalid("{} is truncated; download it again", file.path.string());
    if (count < 0 && errno != EINTR)
      return system_error("cannot read " + file.path.string(), errno);
    if (count > 0) {
      to = to.subspan(count);
      offset += count;
    }
  }
  return absl::OkStatus();
}

absl::Status malformed(const tensor_file& file, const std::string& reason) {
  return invalid("{} is not a valid safetensors file: {}", file.path.string(), reason);
}

std::optional<std::vector<std::uint64_t>> read_sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::ranges::all_of(*list, &json::is_number_unsigned))
    return std::nullopt;
  return list->get<std::vector<std::uint64_t>>();
}

std::optional<dtype> find_dtype(const std::string& name) {
  if (name == "F8_E4M3")
    return dtype::f8;
  if (name == "BF16")
    return dtype::bf16;
  if (name == "F16")
    return dtype::f16;
  return name == "F32" ? std::optional{dtype::f32} : std::nullopt;
}

/// The offset is still relative to the end of the header.
std::optional<stored_tensor> parse_entry(const json& entry) {
  const auto type = entry.find("dtype");
  auto shape = read_sizes(entry, "shape");
  const auto offsets = read_sizes(entry, "data_offsets");
  if (type == entry.end() || !type->is_string() || !shape || !offsets || offsets->size() != 2 ||
      offsets->front() > offsets->back())
    return std::nullopt;
  stored_tensor tensor{.type_name = type->get<std::string>(),
                       .type = find_dtype(type->get<std::string>()),
                       .shape = *std::move(shape),
                       .bytes = offsets->back() - offsets->front(),
                       .file_offset = offsets->front()};
  if (!tensor.type)
    return tensor;
  std::uint64_t bytes = size_of(*tensor.type);
  for (const auto extent : tensor.shape)
    if (__builtin_mul_overflow(bytes, extent, &bytes))
      return std::nullopt;
  return bytes == tensor.bytes ? std::optional{std::move(tensor)} : std::nullopt;
}

absl::StatusOr<std::string> read_header(const tensor_file& file) {
  std::uint64_t bytes = 0;
  DYNAMO_RETURN_IF_ERROR(read_exactly(file, 0, std::as_writable_bytes(std::span{&bytes, 1})));
  if (bytes == 0x206E6F6973726576)  // "version "
    return invalid("{} is a Git LFS pointer and not the weights; run git lfs pull", file.path.string());
  if (bytes > max_header_bytes)
    return malformed(file, "its header exceeds the limit of " + format_bytes(max_header_bytes));
  std::string text(bytes, '\0');
  DYNAMO_RETURN_IF_ERROR(read_exactly(file, sizeof bytes, std::as_writable_bytes(std::span{text})));
  return text;
}

absl::Status add_file(const fs::path& path, checkpoint& tensors) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const auto file = std::make_shared<tensor_file>(tensor_file{.path = path});
  file->fd.reset(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file->fd || ::fstat(file->fd.get(), &status) != 0) {
    const int error = errno;
    return system_error("cannot open " + path.string(), error);
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto text, read_header(*file));
  const auto header = parse_json(text);
  if (!header.ok() || !header->is_object())
    return malformed(*file, "its header is not a JSON object");

  const std::uint64_t data_start = sizeof(std::uint64_t) + text.size();
  const std::uint64_t data_bytes = std::max<std::uint64_t>(status.st_size, data_start) - data_start;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for (const auto& [name, entry] : header->items()) {
    if (name == "__metadata__")
      continue;
    auto tensor = parse_entry(entry);
    if (!tensor)
      return malformed(*file, "the dtype, shape and offsets of " + printable_name(name) + " do not fit together");
    if (tensor->file_offset + tensor->bytes > data_bytes)
      return invalid("{} is truncated: it ends before the end of {}; download it again", path.string(),
                     printable_name(name));
    ranges.emplace_back(tensor->file_offset, tensor->file_offset + tensor->bytes);
    tensor->file_offset += data_start;
    tensor->file = file;
    if (!tensors.emplace(name, *std::move(tensor)).second)
      return invalid("{} repeats the weight {} of another shard", path.string(), printable_name(name));
  }
  // Tensors that shared bytes would let a small file claim any amount of memory.
  std::ranges::sort(ranges);
  if (std::ranges::adjacent_find(ranges, [](auto a, auto b) { return a.second > b.first; }) != ranges.end())
    return malformed(*file, "its tensors overlap");
  return absl::OkStatus();
}

absl::StatusOr<std::set<std::string>> list_shards(const fs::path& index_path) {
  DYNAMO_ASSIGN_OR_RETURN(const auto index, read_json_object(index_path));
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || !std::ranges::all_of(*map, &json::is_string))
    return invalid("{} has no weight_map from weights to file names", index_path.string());
  std::set<std::string> names;
  for (const auto& shard : *map) {
    const auto& name = shard.get_ref<const std::string&>();
    if (std::ranges::any_of(name, [](unsigned char c) { return c == '/' || c < ' '; }))
      return invalid("{} names the shard {}, which is not a file beside it", index_path.string(), printable_name(name));
    names.insert(name);
  }
  return names;
}

}  // namespace

absl::Status stored_tensor::read(std::uint64_t offset, std::span<std::byte> to) const {
  DYNAMO_ASSERT(offset + to.size() <= bytes);
  return read_exactly(*file, file_offset + offset, to);
}

absl::StatusOr<std::set<std::string>> checkpoint_files(const fs::path& folder) {
  std::set<std::string> files{"model.safetensors"};
  if (std::error_code ignored; !fs::exists(fs::symlink_status(folder / *files.begin(), ignored))) {
    const auto index = folder / "model.safetensors.index.json";
    if (!fs::exists(fs::symlink_status(index, ignored)))
      return make_error(absl::StatusCode::kNotFound,
                        "{} has neither model.safetensors nor model.safetensors.index.json, and no other format of "
                        "weights is supported",
                        folder.string());
    return list_shards(index);
  }
  return files;
}

absl::StatusOr<checkpoint> open_checkpoint(const fs::path& folder) {
  DYNAMO_ASSIGN_OR_RETURN(const auto files, checkpoint_files(folder));
  checkpoint tensors;
  for (const auto& name : files)
    DYNAMO_RETURN_IF_ERROR(add_file(folder / name, tensors));
  return tensors;
}

std::string printable_name(const std::string& name) {
  return dump_json(name.substr(0, 120));
}

}  // namespace dynamo
