#include "base/pages.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "base/units.hpp"

namespace dynamo {
namespace {

constexpr std::size_t huge_page_bytes = std::size_t{2} << 20U;

}  // namespace

absl::StatusOr<memory_block> map_pages(std::size_t bytes) {
  std::size_t space = std::max(bytes, bytes + huge_page_bytes);  // Room to align, unless that overflows.
  void* const mapping = ::mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED)
    return make_error(absl::StatusCode::kResourceExhausted, "this host cannot provide {} of memory",
                      format_bytes(bytes));
  const auto unmap = [mapping, space](std::byte*) { ::munmap(mapping, space); };
  void* start = mapping;
  return memory_block{static_cast<std::byte*>(std::align(huge_page_bytes, bytes, start, space)), unmap};
}

void prefer_huge_pages(const memory_block& memory, std::size_t bytes) {
  ::madvise(memory.get(), bytes - bytes % huge_page_bytes, MADV_HUGEPAGE);
}

}  // namespace dynamo
