#include "engine/kv/stores/block_format.hpp"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
// Picks the widest vectors of the CPU at run time, which the plain functions do not.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include <bit>
#include <charconv>
#include <cstdint>

namespace dynamo {
namespace {

constexpr std::uint64_t format_version = 1;
constexpr std::size_t word_digits = 16;
constexpr std::size_t hash_digits = 2 * word_digits;
constexpr std::string_view block_suffix = ".kv";

struct header_fields {
  std::array<char, 8> magic{'D', 'Y', 'N', 'K', 'V', 'B', 'L', 'K'};
  std::uint64_t version = format_version;
  block_hash tag;
  block_hash hash;
  block_hash checksum;  // Of the fields above, then the block.
};

static_assert(std::endian::native == std::endian::little, "headers and blocks are stored as they lie in memory");

block_hash digest(std::span<const std::byte> first, std::span<const std::byte> second = {}) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset(&state);
  XXH3_128bits_update(&state, first.data(), first.size());
  XXH3_128bits_update(&state, second.data(), second.size());
  const auto hash = XXH3_128bits_digest(&state);
  return {hash.low64, hash.high64};
}

block_hash tag_of(const host_blocks& blocks) {
  const auto& format = blocks.format;
  const auto text =
      fmt::format("{}:{},{}:{},{}:{},{},{}", format.weights().size(), format.weights(), format.dtype().size(),
                  format.dtype(), format.layout().size(), format.layout(), format.block_size(), blocks.block_bytes);
  return digest(std::as_bytes(std::span{text}));
}

std::string to_hex(const block_hash& hash) {
  return fmt::format("{:016x}{:016x}", hash.high, hash.low);
}

std::optional<block_hash> from_hex(std::string_view text) {
  if (text.size() != hash_digits || text.find_first_not_of("0123456789abcdef") != std::string_view::npos)
    return std::nullopt;
  block_hash hash;
  std::from_chars(text.begin(), text.begin() + word_digits, hash.high, 16);
  std::from_chars(text.begin() + word_digits, text.end(), hash.low, 16);
  return hash;
}

}  // namespace

block_format::block_format(const host_blocks& blocks)
    : memory_{blocks.memory},
      block_bytes_{blocks.block_bytes},
      tag_{tag_of(blocks)},
      folder_{fmt::format("v{}-{}", format_version, to_hex(tag_))} {}

std::span<std::byte> block_format::bytes_of(const block_descriptor& block) const {
  const auto index = static_cast<std::size_t>(block.here);
  DYNAMO_ASSERT(index < memory_.size() / block_bytes_);
  return memory_.subspan(index * block_bytes_, block_bytes_);
}

block_header block_format::header_of(const block_descriptor& block) const {
  header_fields fields{.tag = tag_, .hash = block.hash};
  fields.checksum =
      digest(std::as_bytes(std::span{&fields, 1}).first(offsetof(header_fields, checksum)), bytes_of(block));
  return std::bit_cast<block_header>(fields);
}

absl::Status block_format::check(const block_descriptor& block, const block_header& header, std::size_t size,
                                 std::string_view source) const {
  const auto damaged = [&](std::string_view how) {
    return make_error(absl::StatusCode::kDataLoss, "{} is damaged: {}", source, how);
  };
  if (size != stored_bytes())
    return damaged(size < stored_bytes() ? "it is too short" : "it is too long");
  if (header == header_of(block))
    return absl::OkStatus();
  const auto fields = std::bit_cast<header_fields>(header);
  return damaged(fields.tag == tag_ && fields.hash == block.hash ? "its checksum is wrong"
                                                                 : "its header is not this block's");
}

std::string block_name(const block_hash& hash) {
  return to_hex(hash).append(block_suffix);
}

std::optional<block_hash> parse_block_name(std::string_view name) {
  return name.ends_with(block_suffix) ? from_hex(name.substr(0, name.size() - block_suffix.size())) : std::nullopt;
}

bool is_format_folder(std::string_view name) {
  if (!name.starts_with('v'))
    return false;
  name.remove_prefix(1);
  const auto dash = name.find_first_not_of("0123456789");
  return dash != 0 && dash != std::string_view::npos && name[dash] == '-' && from_hex(name.substr(dash + 1));
}

}  // namespace dynamo
