/// Arrays without pointers, which a snapshot holds as they are. A class with such tables lists its members in a
/// function `each_member`, which both saves and restores it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/status.hpp"

namespace dynamo::tokenizing {

/// Has no padding, so equal values give equal bytes.
template <class T>
concept plain_bytes = std::has_unique_object_representations_v<T>;

/// Owns its items while it is built. A restored one only looks at them, and cannot be changed.
template <class T>
class table {
public:
  table() = default;
  table(std::size_t size, T value) : owned_(size, value), items_{owned_} {}
  explicit table(std::span<const T> restored) : items_{restored} {}
  table(table&&) noexcept = default;
  table& operator=(table&&) noexcept = default;

  void set(std::size_t index, T value) { owned_[index] = value; }
  void push_back(T value) { append({&value, 1}); }
  void append(std::span<const T> more) {
    owned_.insert(owned_.end(), more.begin(), more.end());
    items_ = owned_;
  }

  const T& operator[](std::size_t index) const { return items_[index]; }
  std::size_t size() const { return items_.size(); }
  std::span<const T> items() const { return items_; }

private:
  std::vector<T> owned_;
  std::span<const T> items_;
};

/// Many short strings in one block of under 4 GiB, at four bytes of overhead each.
class string_table {
public:
  void push_back(std::string_view text) {
    bytes_.append(text);
    offsets_.push_back(static_cast<std::uint32_t>(bytes_.size()));
  }

  std::string_view operator[](std::size_t index) const {
    return {bytes_.items().data() + offsets_[index], offsets_[index + 1] - offsets_[index]};
  }

  std::size_t size() const { return offsets_.size() - 1; }
  std::size_t total_bytes() const { return bytes_.size(); }

  void each_member(auto& visit) { visit(bytes_, offsets_); }

private:
  table<char> bytes_;
  table<std::uint32_t> offsets_{1, 0};
};

/// A payload is a row of parts, one for each member: its size in bytes, then those, each padded to this.
inline constexpr std::size_t part_alignment = 16;

constexpr std::size_t padded_part_bytes(std::size_t bytes) {
  return part_alignment + ((bytes + part_alignment - 1) / part_alignment * part_alignment);
}

/// Notes where members are, and copies them once there is room.
class table_writer {
public:
  void operator()(auto&... members) { (add(members), ...); }

  std::size_t payload_bytes() const { return payload_bytes_; }

  void write(std::span<std::byte> payload) const {
    for (const auto part : parts_) {
      const std::uint64_t size = part.size();
      std::memcpy(payload.data(), &size, sizeof size);
      std::ranges::copy(part, payload.subspan(part_alignment).begin());
      payload = payload.subspan(padded_part_bytes(size));
    }
  }

private:
  template <plain_bytes T>
  void add(table<T>& member) {
    add_part(std::as_bytes(member.items()));
  }

  template <class T>
  void add(T& member) {
    if constexpr (plain_bytes<T>)
      add_part(std::as_bytes(std::span{&member, 1}));
    else
      member.each_member(*this);
  }

  void add_part(std::span<const std::byte> part) {
    parts_.push_back(part);
    payload_bytes_ += padded_part_bytes(part.size());
  }

  std::vector<std::span<const std::byte>> parts_;
  std::size_t payload_bytes_ = 0;
};

/// Points tables into a payload, which must have passed its checksum and must outlive them.
class table_reader {
public:
  explicit table_reader(std::span<const std::byte> payload) : rest_{payload} {}

  void operator()(auto&... members) { (take(members), ...); }

private:
  template <plain_bytes T>
  void take(table<T>& member) {
    const auto part = take_part();
    member = table<T>{std::span{reinterpret_cast<const T*>(part.data()), part.size() / sizeof(T)}};
  }

  template <class T>
  void take(T& member) {
    if constexpr (plain_bytes<T>) {
      const auto part = take_part();
      DYNAMO_ASSERT(part.size() == sizeof member);
      std::ranges::copy(part, reinterpret_cast<std::byte*>(&member));
    } else {
      member.each_member(*this);
    }
  }

  std::span<const std::byte> take_part() {
    std::uint64_t size = 0;
    DYNAMO_ASSERT(rest_.size() >= part_alignment);
    std::memcpy(&size, rest_.data(), sizeof size);
    DYNAMO_ASSERT(size <= rest_.size() - part_alignment);
    const auto part = rest_.subspan(part_alignment, size);
    rest_ = rest_.subspan(padded_part_bytes(size));
    return part;
  }

  std::span<const std::byte> rest_;
};

}  // namespace dynamo::tokenizing
