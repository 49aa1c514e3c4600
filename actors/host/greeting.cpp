#include "actors/host/greeting.hpp"

#include <array>
#include <string_view>
#include <utility>

namespace dynamo::host {
namespace {

constexpr std::string_view magic = "DYNL";
constexpr std::size_t head_bytes = magic.size() + 2;
constexpr std::size_t max_hello_bytes = 4096;  // Of what we send.

/// As far as can be told from its start.
std::size_t frame_bytes(std::string_view start) {
  if (start.size() < head_bytes)
    return head_bytes;
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(start[magic.size() + at]); };
  return head_bytes + std::size_t{byte(0)} * 256 + byte(1);
}

}  // namespace

std::string frame(const pb::Hello& hello) {
  const auto body = hello.SerializeAsString();
  return fmt::format("{}{}{}{}", magic, static_cast<char>(body.size() / 256), static_cast<char>(body.size()), body);
}

greeting::greeting(pb::Hello ours, bool dialled) : ours_{std::move(ours)}, dialled_{dialled} {
  if (ours_.ByteSizeLong() > max_hello_bytes)
    ours_.clear_nodes();
  if (dialled_)
    unsent_ = frame(ours_);
}

absl::StatusOr<std::optional<pb::Hello>> greeting::advance(wire& bytes) {
  DYNAMO_RETURN_IF_ERROR(write(bytes));
  if (unsent_.empty() && !theirs_) {
    DYNAMO_RETURN_IF_ERROR(read(bytes));
    if (theirs_ && !dialled_) {
      ours_.set_wanted(theirs_->process());
      ours_.set_link(theirs_->link());
      unsent_ = frame(ours_);
      DYNAMO_RETURN_IF_ERROR(write(bytes));
    }
  }
  if (!unsent_.empty() || !theirs_)
    return std::nullopt;
  if (theirs_->wanted() != ours_.process() || theirs_->process() != ours_.wanted() || theirs_->link() != ours_.link())
    return absl::NotFoundError("another process has that port now");
  return theirs_;
}

absl::Status greeting::write(wire& bytes) {
  if (unsent_.empty())
    return absl::OkStatus();
  DYNAMO_ASSIGN_OR_RETURN(const auto count, bytes.write(unsent_));
  unsent_.erase(0, count);
  return absl::OkStatus();
}

absl::Status greeting::read(wire& bytes) {
  std::array<char, 1024> buffer{};
  while (const auto lacking = frame_bytes(received_) - received_.size()) {
    DYNAMO_ASSIGN_OR_RETURN(const auto count, bytes.read({buffer.data(), std::min(lacking, buffer.size())}));
    if (count == 0)
      return absl::OkStatus();
    received_.append(buffer.data(), count);
    if (!magic.starts_with(std::string_view{received_}.substr(0, magic.size())))
      return absl::UnavailableError("it does not speak Dynamo's protocol");
  }
  pb::Hello hello;
  if (!hello.ParseFromString(received_.substr(head_bytes)) || hello.process() == 0 || hello.link() == 0 ||
      hello.process() == ours_.process())
    return absl::UnavailableError("its hello is malformed");
  theirs_ = std::move(hello);
  return absl::OkStatus();
}

}  // namespace dynamo::host
