#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/pages.hpp"

namespace dynamo {

struct extent {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

/// Embeddings by name, in one range of memory. An entry that someone holds stays where it is. Of the others it keeps
/// the last used, up to its capacity. An entry may lie in pieces, so any free byte can be used, and the lowest are used
/// first, so the rest never become resident.
class embedding_cache {
public:
  /// `spare_bytes` come on top of the capacity, for what is held. Without `holds_values` it only keeps the books.
  static absl::StatusOr<embedding_cache> make(std::size_t capacity, std::size_t spare_bytes, bool holds_values);

  std::span<std::byte> memory() const { return {memory_.get(), memory_ ? total_ : 0}; }
  bool holds_values() const { return memory_ != nullptr; }

  std::size_t capacity() const { return capacity_; }
  std::size_t total_bytes() const { return total_; }
  std::size_t stored_bytes() const { return held_ + idle_; }
  std::size_t entries() const { return entries_.size(); }
  std::uint64_t evictions() const { return evictions_; }

  /// Adds an entry that it does not have, with one holder. False if those that are held leave no room.
  bool insert(const std::string& name, std::size_t bytes, std::span<const float> values);

  /// Adds a holder to the entry, if there is one.
  bool acquire(const std::string& name);
  void release(const std::string& name);

  /// These two are for an entry that is held.
  const std::vector<extent>& extents_of(const std::string& name) const { return entries_.at(name).extents; }
  std::vector<float> values_of(const std::string& name) const;

private:
  struct entry {
    std::vector<extent> extents;
    std::size_t bytes = 0;
    int holders = 0;
    std::list<std::string>::iterator place;  // In `by_age_`, while it has no holder.
  };

  void evict();
  void erase(const std::string& name);

  memory_block memory_;
  std::size_t capacity_ = 0;
  std::size_t total_ = 0;
  std::size_t held_ = 0;
  std::size_t idle_ = 0;
  std::uint64_t evictions_ = 0;
  absl::flat_hash_map<std::string, entry> entries_;
  std::list<std::string> by_age_;
  std::map<std::size_t, std::size_t> free_;  // Bytes by offset. No two touch.
};

}  // namespace dynamo
