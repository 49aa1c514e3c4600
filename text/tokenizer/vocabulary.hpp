#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "base/checksum.hpp"
#include "base/types.hpp"
#include "text/tokenizer/tables.hpp"

namespace dynamo::tokenizing {

/// Keeps the tables that are indexed by id small, whatever a file claims.
inline constexpr std::size_t max_vocab_size = std::size_t{1} << 22;

/// The model's tokens by their spelling. The hash table holds only indices, a sixth the size of a map of views.
class vocabulary {
public:
  vocabulary() = default;
  vocabulary(string_table spellings, table<token_id> ids)
      : spellings_{std::move(spellings)}, ids_{std::move(ids)}, slots_(std::bit_ceil((2 * ids_.size()) + 1), vacant) {
    for (std::uint32_t entry = 0; entry < ids_.size(); ++entry)
      slots_.set(slot_of(spellings_[entry]), entry);
  }

  std::optional<token_id> find(std::string_view spelling) const {
    const auto entry = slots_[slot_of(spelling)];
    return entry == vacant ? std::nullopt : std::optional{ids_[entry]};
  }

  /// Entries are in the order of the file, which need not be that of their ids.
  std::size_t size() const { return ids_.size(); }
  std::string_view spelling(std::size_t entry) const { return spellings_[entry]; }
  token_id id(std::size_t entry) const { return ids_[entry]; }

  void each_member(auto& visit) { visit(spellings_, ids_, slots_); }

private:
  static constexpr std::uint32_t vacant = UINT32_MAX;

  std::size_t slot_of(std::string_view spelling) const {
    const auto mask = slots_.size() - 1;
    auto slot = checksum(std::as_bytes(std::span{spelling})) & mask;  // Unlike std::hash, the same in every build.
    while (slots_[slot] != vacant && spellings_[slots_[slot]] != spelling)
      slot = (slot + 1) & mask;
    return slot;
  }

  string_table spellings_;
  table<token_id> ids_;
  table<std::uint32_t> slots_;
};

}  // namespace dynamo::tokenizing
