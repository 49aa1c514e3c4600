#include "transport/block_hash.hpp"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <cstddef>

namespace dynamo {
namespace {

enum class field : std::uint8_t { model = 1, salt, parent, tokens };

/// Gives each field a tag and a length, so that no two lists of fields make the same bytes.
class field_hasher {
public:
  field_hasher() { XXH3_128bits_reset(&state_); }

  field_hasher& add(field tag, std::span<const std::byte> bytes) {
    const std::uint64_t header = bytes.size() << 8 | static_cast<std::uint8_t>(tag);
    XXH3_128bits_update(&state_, &header, sizeof header);
    XXH3_128bits_update(&state_, bytes.data(), bytes.size());
    return *this;
  }

  block_hash digest() const {
    const auto hash = XXH3_128bits_digest(&state_);
    return {hash.low64, hash.high64};
  }

private:
  XXH3_state_t state_{};
};

}  // namespace

block_hash root_hash(std::string_view model_revision, std::string_view cache_salt) {
  return field_hasher{}
      .add(field::model, std::as_bytes(std::span{model_revision}))
      .add(field::salt, std::as_bytes(std::span{cache_salt}))
      .digest();
}

block_hash child_hash(const block_hash& parent, std::span<const token_id> tokens) {
  return field_hasher{}
      .add(field::parent, std::as_bytes(std::span{&parent, 1}))
      .add(field::tokens, std::as_bytes(tokens))
      .digest();
}

}  // namespace dynamo
