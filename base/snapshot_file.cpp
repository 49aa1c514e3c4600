#include "base/snapshot_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>

#include "base/checksum.hpp"
#include "base/units.hpp"

namespace dynamo {
namespace {

constexpr std::array<char, 8> snapshot_magic{'D', 'Y', 'N', 'S', 'N', 'A', 'P', '\n'};
constexpr std::uint32_t container_version = 1;
constexpr std::size_t small_alignment = std::size_t{4} << 10U;
constexpr std::size_t large_alignment = std::size_t{2} << 20U;
constexpr std::size_t large_payload_bytes = std::size_t{16} << 20U;
constexpr int collapse_advice = 25;  // MADV_COLLAPSE of Linux 6.1, which glibc 2.36 does not name.
constexpr std::size_t max_part_bytes = std::size_t{1} << 48U;  // So that no sum overflows.

/// The key and the manifest follow it.
struct header {
  std::array<char, 8> magic = snapshot_magic;
  std::uint64_t head_checksum = 0;  // Of all from the next field to the end of the manifest.
  std::uint32_t version = container_version;
  std::uint32_t kind_version = 0;
  std::array<char, 16> kind{};
  std::uint64_t key_bytes = 0;
  std::uint64_t manifest_bytes = 0;
  std::uint64_t payload_offset = 0;
  std::uint64_t payload_bytes = 0;
  std::uint64_t payload_checksum = 0;

  std::size_t head_bytes() const { return sizeof(header) + key_bytes + manifest_bytes; }
  std::size_t file_bytes() const { return payload_offset + payload_bytes; }
};
static_assert(sizeof(header) == 80 && std::endian::native == std::endian::little);

header header_at(const std::byte* start) {
  header head;
  std::memcpy(&head, start, sizeof head);
  return head;
}

std::uint64_t head_checksum_at(const std::byte* start) {
  return checksum(std::span{start, header_at(start).head_bytes()}.subspan(offsetof(header, version)));
}

std::array<char, 16> padded_kind(const snapshot_id& id) {
  std::array<char, 16> kind{};
  DYNAMO_ASSERT(id.kind.size() <= kind.size());
  std::ranges::copy(id.kind, kind.begin());
  return kind;
}

absl::StatusOr<header> plan(const snapshot_id& id, std::string_view manifest, std::size_t payload_bytes) {
  if (payload_bytes > max_part_bytes)
    return make_error(absl::StatusCode::kResourceExhausted, "no snapshot can hold {}", format_bytes(payload_bytes));
  header head{.kind_version = id.version,
              .kind = padded_kind(id),
              .key_bytes = id.key.size(),
              .manifest_bytes = manifest.size(),
              .payload_bytes = payload_bytes};
  const auto alignment = payload_bytes < large_payload_bytes ? small_alignment : large_alignment;
  head.payload_offset = (head.head_bytes() + alignment - 1) / alignment * alignment;
  return head;
}

void write_head(std::byte* start, const header& head, std::string_view key, std::string_view manifest) {
  std::memcpy(start, &head, sizeof head);
  std::ranges::copy(manifest, std::ranges::copy(key, reinterpret_cast<char*>(start + sizeof head)).out);
}

snapshot view_of(memory_block memory) {
  const auto head = header_at(memory.get());
  return {.manifest = {reinterpret_cast<const char*>(memory.get() + sizeof head + head.key_bytes), head.manifest_bytes},
          .payload = {memory.get() + head.payload_offset, head.payload_bytes},
          .payload_checksum = head.payload_checksum,
          .memory = std::move(memory)};
}

absl::StatusOr<memory_block> map_file(int file, std::size_t bytes, int protection) {
  // Only for the address: not every file system puts a mapping on a huge page's boundary.
  DYNAMO_ASSIGN_OR_RETURN(auto memory, map_pages(bytes));
  if (::mmap(memory.get(), bytes, protection, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
    return system_error("cannot map it", errno);
  if (bytes >= large_payload_bytes)
    ::madvise(memory.get(), bytes, MADV_HUGEPAGE);
  return memory;
}

/// Meets as an error what touching the pages would meet as SIGBUS. Linux before 5.14 does not know the advice.
bool populate(const memory_block& memory, std::size_t bytes, int advice) {
  return ::madvise(memory.get(), bytes, advice) == 0 || errno == EINVAL;
}

/// Asks first, since a doomed attempt would fill the disk for a moment, or be answered by SIGXFSZ.
absl::Status allocate(int file, std::size_t bytes) {
  const auto what = "cannot reserve " + format_bytes(bytes);
  if (::ftruncate(file, 0) != 0)
    return system_error(what, errno);
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
    return system_error(what, EFBIG);
  if (struct statvfs disk{}; ::fstatvfs(file, &disk) == 0 && disk.f_blocks > 0 && bytes > disk.f_bavail * disk.f_frsize)
    return system_error(what, ENOSPC);
  int error = 0;
  while ((error = ::posix_fallocate(file, 0, static_cast<off_t>(bytes))) == EINTR) {
  }
  return error == 0 ? absl::OkStatus() : system_error(what, error);
}

absl::Status damaged(std::string_view how) {
  return make_error(absl::StatusCode::kDataLoss, "{}", how);
}

absl::Status stale(std::string_view how) {
  return make_error(absl::StatusCode::kFailedPrecondition, "{}", how);
}

}  // namespace

bool is_snapshot_file(int file) {
  std::array<char, 8> magic{};
  return ::pread(file, magic.data(), magic.size(), 0) == std::ssize(magic) && magic == snapshot_magic;
}

absl::StatusOr<snapshot> read_snapshot_file(int file, const snapshot_id& id) {
  header head;
  struct stat facts{};
  // Reading ahead from here would go on through the whole file in small pages, which the mapping would then keep.
  ::posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM);
  if (::fstat(file, &facts) != 0 || ::pread(file, &head, sizeof head, 0) != sizeof head || head.magic != snapshot_magic)
    return damaged("it does not start as a snapshot does");
  ::posix_fadvise(file, 0, 0, POSIX_FADV_NORMAL);
  if (head.version != container_version)
    return stale("another version of Dynamo made it");
  if (std::max({head.key_bytes, head.manifest_bytes, head.payload_offset, head.payload_bytes}) > max_part_bytes ||
      head.head_bytes() > head.payload_offset || head.file_bytes() != static_cast<std::size_t>(facts.st_size))
    return damaged("its size is not what its header says");

  DYNAMO_ASSIGN_OR_RETURN(auto memory, map_file(file, head.file_bytes(), PROT_READ));
  if (!populate(memory, head.head_bytes(), MADV_POPULATE_READ) || head_checksum_at(memory.get()) != head.head_checksum)
    return damaged("its header fails the checksum");
  if (head.kind != padded_kind(id) || head.kind_version != id.version)
    return stale("another version of Dynamo made it");
  if (std::string_view{reinterpret_cast<const char*>(memory.get() + sizeof head), head.key_bytes} != id.key)
    return stale("it was made from other files or settings");
  if (!populate(memory, head.file_bytes(), MADV_POPULATE_READ))
    return damaged("it cannot be read");
  auto found = view_of(std::move(memory));
  if (checksum(found.payload) != head.payload_checksum)
    return damaged("its payload fails the checksum");
  found.restored = true;
  return found;
}

absl::StatusOr<snapshot_image> snapshot_image::in_file(int file, const snapshot_id& id, std::string_view manifest,
                                                       std::size_t payload_bytes) {
  DYNAMO_ASSIGN_OR_RETURN(const auto head, plan(id, manifest, payload_bytes));
  DYNAMO_RETURN_IF_ERROR(allocate(file, head.file_bytes()));
  DYNAMO_ASSIGN_OR_RETURN(auto memory, map_file(file, head.file_bytes(), PROT_READ | PROT_WRITE));
  // A file system that copies on write may still lack the space.
  if (!populate(memory, head.file_bytes(), MADV_POPULATE_WRITE))
    return system_error("cannot reserve " + format_bytes(head.file_bytes()), errno == EFAULT ? ENOSPC : errno);
  if (payload_bytes >= large_payload_bytes)  // A tmpfs seldom gives huge pages unless it is made to.
    ::madvise(memory.get(), head.file_bytes(), collapse_advice);
  write_head(memory.get(), head, id.key, manifest);
  return snapshot_image{std::move(memory)};
}

absl::StatusOr<snapshot_image> snapshot_image::in_memory(const snapshot_id& id, std::string_view manifest,
                                                         std::size_t payload_bytes) {
  DYNAMO_ASSIGN_OR_RETURN(const auto head, plan(id, manifest, payload_bytes));
  DYNAMO_ASSIGN_OR_RETURN(auto memory, map_pages(head.file_bytes()));
  prefer_huge_pages(memory, head.file_bytes());
  write_head(memory.get(), head, id.key, manifest);
  return snapshot_image{std::move(memory)};
}

std::span<std::byte> snapshot_image::payload() const {
  const auto head = header_at(memory_.get());
  return {memory_.get() + head.payload_offset, head.payload_bytes};
}

snapshot snapshot_image::seal() && {
  auto head = header_at(memory_.get());
  head.payload_checksum = checksum(payload());
  std::memcpy(memory_.get(), &head, sizeof head);
  head.head_checksum = head_checksum_at(memory_.get());
  std::memcpy(memory_.get(), &head, sizeof head);
  ::mprotect(memory_.get(), head.file_bytes(), PROT_READ);
  return view_of(std::move(memory_));
}

}  // namespace dynamo
