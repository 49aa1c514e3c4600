#include "text/jinja/value.hpp"

#include <absl/hash/hash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <mutex>

#include "text/jinja/unicode.hpp"
#include "text/utf8.hpp"

namespace dynamo::jinja {
namespace {

/// About what the allocator's and shared_ptr's bookkeeping add to a payload.
constexpr std::size_t overhead_bytes = 48;
/// An allocation takes about as long as this many nodes of an expression.
constexpr int allocation_steps = 3;

class string_payload {
public:
  explicit string_payload(std::string content)
      : text_{std::move(content)}, memory_{sizeof(string_payload) + overhead_bytes + text_.capacity()} {}

  std::string_view text() const { return text_; }

  std::size_t length() const {
    std::call_once(indexed_, [this] { build_index(); });
    return length_;
  }

  std::size_t offset_of(std::size_t code_point) const {
    if (length() == text_.size())
      return code_point;
    if (code_point == length_)
      return text_.size();
    auto rest = text().substr(offsets_[code_point / stride]);
    for (auto skipped = code_point % stride; skipped > 0; --skipped)
      pop_character(rest);
    return text_.size() - rest.size();
  }

private:
  static constexpr std::size_t stride = 32;

  void build_index() const {
    length_ = text_.size();
    if (std::none_of(text_.begin(), text_.end(), is_utf8_continuation))
      return;
    length_ = 0;
    for (std::size_t offset = 0; offset < text_.size(); ++offset)
      if ((offset == 0 || !is_utf8_continuation(text_[offset])) && length_++ % stride == 0)
        offsets_.push_back(static_cast<std::uint32_t>(offset));
  }

  std::string text_;
  reservation memory_;
  // Most strings are never measured. A template's constants are shared between threads.
  mutable std::once_flag indexed_;
  mutable std::size_t length_ = 0;
  mutable std::vector<std::uint32_t> offsets_;  // Of one code point in `stride`; empty for ASCII.
};

struct items_payload {
  explicit items_payload(list content)
      : items(std::move(content)), memory{sizeof(items_payload) + overhead_bytes + items.capacity() * sizeof(value)} {
    for (const auto& item : items)
      depth = std::max(depth, item.depth() + 1);
  }

  list items;
  reservation memory;
  int depth = 1;
  mutable std::size_t consumed = 0;  // Of a generator.
};

void check_depth(int depth) {
  if (depth > max_value_depth)
    fail("a value is nested deeper than the limit of {} levels", max_value_depth);
}

void require_hashable(const value& key) {
  if (key.is(kind::list) || key.is(kind::dict) || key.is(kind::view))
    fail("a {} cannot be a key", key.type_name());
}

std::size_t hash_of(const value& key) {
  require_hashable(key);
  budget::spend();
  if (key.is_number())
    return absl::HashOf(key.as_real());
  if (key.is(kind::string)) {
    budget::spend_on_bytes(key.text().size());
    return absl::HashOf(key.text());
  }
  auto hash = static_cast<std::size_t>(key.type());
  if (key.is(kind::tuple))
    for (const auto& item : key.items())
      hash = absl::HashOf(hash, hash_of(item));
  return hash;
}

list characters_of(const value& string) {
  budget::check_memory(static_cast<std::size_t>(string.length()) * sizeof(value));
  list characters;
  characters.reserve(static_cast<std::size_t>(string.length()));
  std::unordered_map<std::string_view, value> shared;
  for (auto rest = string.text(); !rest.empty();) {
    const auto character = pop_character(rest);
    characters.push_back(shared.try_emplace(character, character).first->second);
  }
  return characters;
}

}  // namespace

value::value(wide_int number) : kind_{kind::integer}, flag_{number < 0} {
  constexpr wide_int largest = std::numeric_limits<std::uint64_t>::max();
  if (number > largest || number < -largest)
    fail("an integer is larger than the limit of 64 bits");
  bits_ = static_cast<std::uint64_t>(flag_ ? -number : number);
}

value::value(double number) : kind_{kind::real}, bits_{std::bit_cast<std::uint64_t>(number)} {}

value::value(std::string text) : kind_{kind::string} {
  budget::check_text(text.size());
  budget::spend(allocation_steps + text.size() / bytes_per_step);
  payload_ = std::make_shared<string_payload>(std::move(text));
}

value::value(std::string_view text) : value{std::string{text}} {}

value::value(list items, kind as) : kind_{as} {
  budget::spend(allocation_steps + items.size());
  payload_ = std::make_shared<items_payload>(std::move(items));
  check_depth(depth());
}

value::value(dict entries) : kind_{kind::dict}, payload_{std::make_shared<dict>(std::move(entries))} {
  budget::spend(allocation_steps);
  check_depth(depth());
}

value::value(std::shared_ptr<const object> target) : kind_{kind::object}, payload_{std::move(target)} {
  budget::spend(allocation_steps);
  check_depth(depth());
}

value value::none() {
  value result;
  result.kind_ = kind::none;
  return result;
}

value value::undefined(const value& name) {
  value result;
  if (name.is(kind::string))
    result.payload_ = name.payload_;
  return result;
}

value value::forbidden(const value& name) {
  auto result = undefined(name);
  result.flag_ = true;
  return result;
}

std::string_view value::type_name() const {
  static constexpr std::array names{"undefined", "none",  "boolean", "integer",   "float",     "string",
                                    "list",      "tuple", "range",   "dict view", "generator", "dict"};
  return is(kind::object) ? target().type_name() : names[static_cast<std::size_t>(kind_)];
}

value value::as_markup(bool markup) const {
  auto result = *this;
  if (is(kind::string))
    result.flag_ = markup;
  return result;
}

bool value::truthy() const {
  switch (kind_) {
    case kind::undefined:
    case kind::none:
    case kind::boolean:
    case kind::integer:
      return bits_ != 0;
    case kind::real:
      return as_real() != 0;
    case kind::string:
      return !text().empty();
    case kind::generator:
    case kind::object:
      return true;
    default:
      return length() != 0;
  }
}

wide_int value::as_integer() const {
  if (!is_integral())
    fail_as_not("an integer");
  return flag_ ? -wide_int{bits_} : wide_int{bits_};
}

std::int64_t value::as_index() const {
  constexpr wide_int far = wide_int{1} << 60;
  return static_cast<std::int64_t>(std::clamp(as_integer(), -far, far));
}

double value::as_real() const {
  if (!is_number())
    fail_as_not("a number");
  return is(kind::real) ? std::bit_cast<double>(bits_) : static_cast<double>(as_integer());
}

std::string_view value::text() const {
  if (!is(kind::string))
    fail_as_not("a string");
  return payload<string_payload>().text();
}

const list& value::items() const {
  if (!has_items())
    fail_as_not("a list");
  return payload<items_payload>().items;
}

const dict& value::entries() const {
  if (!is(kind::dict))
    fail_as_not("a dict");
  return payload<dict>();
}

const object& value::target() const {
  if (!is(kind::object))
    fail_as_not("a function");
  return payload<object>();
}

std::int64_t value::length() const {
  if (is(kind::undefined))
    return 0;
  if (is(kind::string))
    return static_cast<std::int64_t>(payload<string_payload>().length());
  if (is(kind::dict))
    return std::ssize(entries());
  if (!has_items() || is(kind::generator))
    fail_as_not("a value with a length");
  return std::ssize(items());
}

std::string_view value::substring(std::int64_t from, std::int64_t to) const {
  const auto whole = text();
  const auto start = payload<string_payload>().offset_of(static_cast<std::size_t>(from));
  const auto end = payload<string_payload>().offset_of(static_cast<std::size_t>(std::max(from, to)));
  return whole.substr(start, end - start);
}

value value::iterate() const {
  if (!is_iterable())
    fail_as_not("a value to iterate over");
  if (is(kind::string))
    return characters_of(*this);
  if (has_items() && !is(kind::generator))
    return *this;
  list visited;
  if (is(kind::dict))
    for (const auto& entry : entries())
      visited.push_back(entry.first);
  if (is(kind::generator))
    while (const auto* item = next())
      visited.push_back(*item);
  return visited;
}

const value* value::next() const {
  const auto& all = items();
  auto& consumed = payload<items_payload>().consumed;
  return consumed < all.size() ? &all[consumed++] : nullptr;
}

bool value::same_as(const value& other) const {
  return kind_ == other.kind_ && flag_ == other.flag_ && bits_ == other.bits_ && payload_ == other.payload_;
}

int value::depth() const {
  if (has_items())
    return payload<items_payload>().depth;
  if (is(kind::dict))
    return entries().depth();
  return is(kind::object) ? target().depth() : 0;
}

void value::require_defined() const {
  if (!is(kind::undefined))
    return;
  // A long name is a conversation's text, used as a key.
  constexpr std::size_t longest_name_bytes = 64;
  if (!payload_ || payload<string_payload>().text().size() > longest_name_bytes)
    fail("an item is undefined");
  if (flag_)
    fail("'{}' is not allowed, since lists and dicts are immutable", payload<string_payload>().text());
  fail("'{}' is undefined", payload<string_payload>().text());
}

void value::fail_as_not(std::string_view wanted) const {
  require_defined();
  fail("expected {}, not {}", wanted, type_name());
}

bool equal(const value& left, const value& right) {
  budget::spend();
  if (left.is_integral() && right.is_integral())
    return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number())
    return left.as_real() == right.as_real();
  if (left.type() != right.type())
    return false;
  if (left.same_as(right) || left.is(kind::undefined))
    return true;
  if (left.is(kind::string)) {
    if (left.text().size() == right.text().size())
      budget::spend(left.text().size() / bytes_per_step);
    return left.text() == right.text();
  }
  if (left.is(kind::dict))
    return left.length() == right.length() &&
           std::all_of(left.entries().begin(), left.entries().end(), [&](const dict::entry& entry) {
             const auto* other = right.entries().find(entry.first);
             return other && equal(entry.second, *other);
           });
  if (left.is(kind::generator) || left.is(kind::object))
    return false;
  return std::equal(left.items().begin(), left.items().end(), right.items().begin(), right.items().end(), equal);
}

std::size_t dict::position_of(const value& key) const {
  require_hashable(key);
  if (positions_by_hash_.empty()) {
    const auto matches = [&](const entry& candidate) { return equal(candidate.first, key); };
    return static_cast<std::size_t>(std::find_if(begin(), end(), matches) - begin());
  }
  for (auto [found, last] = positions_by_hash_.equal_range(hash_of(key)); found != last; ++found)
    if (equal(entries_[found->second].first, key))
      return found->second;
  return size();
}

const value* dict::find(const value& key) const {
  const auto position = position_of(key);
  return position < size() ? &entries_[position].second : nullptr;
}

void dict::set(const value& key, value item) {
  constexpr std::size_t most_entries_to_search = 8;
  depth_ = std::max({depth_, key.depth() + 1, item.depth() + 1});
  if (const auto position = position_of(key); position < size()) {
    entries_[position].second = std::move(item);
    return;
  }
  memory_.grow(sizeof(entry) + overhead_bytes);
  entries_.emplace_back(key, std::move(item));
  if (size() > most_entries_to_search)
    for (auto position = positions_by_hash_.size(); position < size(); ++position)
      positions_by_hash_.emplace(hash_of(entries_[position].first), position);
}

value object::call(const arguments& /*given*/) const {
  fail("expected a function, not {}", type_name());
}

}  // namespace dynamo::jinja
