#include "text/jinja/budget.hpp"

#include <algorithm>

#include "base/status.hpp"
#include "base/units.hpp"

namespace dynamo::jinja {

void throw_error(fmt::string_view format, fmt::format_args args) {
  throw error{fmt::vformat(format, args)};
}

budget::budget(const limits& allowed) : limits_{allowed} {
  DYNAMO_ASSERT(!current_);
  current_ = this;
}

budget::~budget() {
  current_ = nullptr;
  // Anything left is a value that leaked or that will outlive its budget.
  DYNAMO_ASSERT(used_bytes_ == 0);
}

void budget::fail_on_steps() const {
  fail("rendering takes more than the limit of {} steps", limits_.steps);
}

void budget::check_text(std::size_t bytes) {
  if (current_ && bytes > current_->limits_.text_bytes)
    fail("the text grows beyond the limit of {}", format_bytes(current_->limits_.text_bytes));
}

void budget::check_memory(std::size_t bytes) {
  if (current_ && bytes > current_->limits_.memory_bytes - current_->used_bytes_)
    fail("rendering needs more memory than the limit of {}", format_bytes(current_->limits_.memory_bytes));
}

void reservation::grow(std::size_t bytes) {
  if (!budget_)
    return;
  budget::check_memory(bytes);
  budget_->used_bytes_ += bytes;
  bytes_ += bytes;
}

text_builder& text_builder::operator<<(std::string_view piece) {
  budget::spend_on_bytes(piece.size());
  budget::check_text(text_.size() + piece.size());
  memory_.grow(piece.size());
  text_ += piece;
  return *this;
}

void text_builder::repeat(std::string_view piece, std::int64_t count) {
  if (count <= 0 || piece.empty())
    return;
  // Past any limit already, and small enough not to overflow.
  const auto bytes = piece.size() * static_cast<std::size_t>(std::min(count, std::int64_t{1} << 32));
  budget::check_text(text_.size() + bytes);
  budget::spend_on_bytes(bytes);
  memory_.grow(bytes);
  const auto start = text_.size();
  text_.reserve(start + bytes);
  text_ += piece;
  while (const auto missing = start + bytes - text_.size())
    text_.append(text_, start, missing);
}

}  // namespace dynamo::jinja
