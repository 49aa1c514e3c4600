#include "actors/encoder/embedding_cache.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

namespace dynamo {

absl::StatusOr<embedding_cache> embedding_cache::make(std::size_t capacity, std::size_t spare_bytes,
                                                      bool holds_values) {
  embedding_cache cache;
  cache.capacity_ = capacity;
  cache.total_ = capacity + spare_bytes;
  cache.free_[0] = cache.total_;
  if (holds_values) {
    auto memory = map_pages(cache.total_);
    if (!memory.ok())
      return make_error(memory.status().code(), "{} for the embedding_cache", message_of(memory.status()));
    cache.memory_ = *std::move(memory);
  }
  return cache;
}

bool embedding_cache::insert(const std::string& name, std::size_t bytes, std::span<const float> values) {
  DYNAMO_ASSERT(!entries_.contains(name) && (!memory_ || values.size_bytes() == bytes));
  if (bytes > total_ - held_)
    return false;
  while (bytes > total_ - stored_bytes())
    evict();
  auto& added = entries_[name] = {.bytes = bytes, .holders = 1};
  held_ += bytes;
  for (std::size_t done = 0; done < bytes;) {
    const auto [offset, room] = *free_.begin();
    const auto taken = std::min(room, bytes - done);
    free_.erase(free_.begin());
    if (taken < room)
      free_[offset + taken] = room - taken;
    added.extents.push_back({offset, taken});
    if (memory_)
      std::memcpy(memory_.get() + offset, std::as_bytes(values).data() + done, taken);
    done += taken;
  }
  return true;
}

bool embedding_cache::acquire(const std::string& name) {
  const auto found = entries_.find(name);
  if (found == entries_.end())
    return false;
  if (auto& used = found->second; used.holders++ == 0) {
    by_age_.erase(used.place);
    idle_ -= used.bytes;
    held_ += used.bytes;
  }
  return true;
}

void embedding_cache::release(const std::string& name) {
  auto& used = entries_.at(name);
  if (--used.holders > 0)
    return;
  held_ -= used.bytes;
  if (used.bytes > capacity_) {  // It would drive all others out, and then go itself.
    erase(name);
    return;
  }
  idle_ += used.bytes;
  used.place = by_age_.insert(by_age_.end(), name);
  while (idle_ > capacity_)
    evict();
}

std::vector<float> embedding_cache::values_of(const std::string& name) const {
  if (!memory_)
    return {};
  const auto& used = entries_.at(name);
  std::vector<float> values(used.bytes / sizeof(float));
  auto* next = reinterpret_cast<std::byte*>(values.data());
  for (const auto& [offset, bytes] : used.extents)
    next = std::copy_n(memory_.get() + offset, bytes, next);
  return values;
}

void embedding_cache::evict() {
  idle_ -= entries_.at(by_age_.front()).bytes;
  erase(by_age_.front());
  by_age_.pop_front();
  ++evictions_;
}

void embedding_cache::erase(const std::string& name) {
  for (auto [offset, bytes] : entries_.at(name).extents) {
    if (const auto after = free_.extract(offset + bytes))
      bytes += after.mapped();
    const auto next = free_.upper_bound(offset);
    if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == offset)
      std::prev(next)->second += bytes;
    else
      free_[offset] = bytes;
  }
  entries_.erase(name);
}

}  // namespace dynamo
