#include "engine/kv/stores/bucket_janitor.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <pugixml.hpp>
#include <queue>

#include "engine/kv/stores/block_format.hpp"

namespace dynamo {
namespace {

constexpr std::uint64_t free_part = 8;

/// Bounds the memory of a sweep. One that has more to delete is followed by another.
constexpr std::size_t max_deletions = 100'000;

struct listed_block {
  std::string written_at;  // ISO 8601 in UTC, which sorts as text.
  std::string key;         // Below the prefix.
  std::uint64_t bytes = 0;

  friend auto operator<=>(const listed_block&, const listed_block&) = default;
};

bool is_block_key(std::string_view key) {
  const auto slash = key.find('/');
  return slash != std::string_view::npos && is_format_folder(key.substr(0, slash)) &&
         parse_block_name(key.substr(slash + 1));
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = absl::ascii_isalnum(byte) || std::string_view{"-._~"}.find(letter) != std::string_view::npos;
    result += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return result;
}

}  // namespace

/// What one sweep has seen so far.
struct bucket_janitor::census {
  std::uint64_t settled_before = 0;
  std::uint64_t bytes = 0;
  std::priority_queue<listed_block> oldest;  // The newest of them is on top.
  std::string last_key;
  bool has_more = false;

  /// False if the text is no page of a listing, or leads no further.
  bool add_page(const std::string& text, const std::string& prefix) {
    pugi::xml_document document;
    const bool is_xml = document.load_buffer(text.data(), text.size());
    const auto page = document.child("ListBucketResult");
    if (!is_xml || page.empty())
      return false;
    const auto start = last_key;
    for (const auto& object : page.children("Contents")) {
      last_key = object.child_value("Key");
      const std::string_view key = last_key;
      if (key.starts_with(prefix) && is_block_key(key.substr(prefix.size())))
        add({object.child_value("LastModified"), std::string{key.substr(prefix.size())},
             object.child("Size").text().as_ullong()});
    }
    has_more = page.child("IsTruncated").text().as_bool();
    return !has_more || last_key != start;
  }

  void add(listed_block block) {
    bytes += block.bytes;
    oldest.push(std::move(block));
    if (oldest.size() > max_deletions)
      oldest.pop();
  }

  /// Takes out the oldest blocks, as many as leave at most `target` bytes.
  std::vector<listed_block> take_excess(std::uint64_t target) {
    std::vector<listed_block> blocks;
    for (; !oldest.empty(); oldest.pop())
      blocks.push_back(oldest.top());
    std::vector<listed_block> excess;
    for (; bytes > target && !blocks.empty(); blocks.pop_back()) {
      bytes -= blocks.back().bytes;
      excess.push_back(std::move(blocks.back()));
    }
    return excess;
  }
};

bucket_janitor::bucket_janitor(s3_client& client, bucket_url url, std::uint64_t cap_bytes, std::uint64_t block_bytes)
    : client_{client},
      url_{std::move(url)},
      allowance_{std::max<std::uint64_t>(1, cap_bytes / block_bytes / free_part)},
      target_bytes_{cap_bytes - allowance_ * block_bytes} {}

void bucket_janitor::sweep() {
  if (!std::exchange(is_sweeping_, true))
    list(std::make_shared<census>(census{.settled_before = settled_}));
}

void bucket_janitor::reserve(int blocks, grant granted) {
  waiting_.emplace_back(blocks, std::move(granted));
  serve_waiting();
}

void bucket_janitor::settle(int blocks) {
  settled_ += static_cast<std::uint64_t>(blocks);
  serve_waiting();
}

void bucket_janitor::serve_waiting() {
  for (; is_listable_ && !waiting_.empty() && uncounted_ < allowance_; waiting_.pop_front()) {
    const auto& [wanted, granted] = waiting_.front();
    const auto blocks = std::min(static_cast<std::uint64_t>(wanted), allowance_ - uncounted_);
    uncounted_ += blocks;
    granted(static_cast<int>(blocks));
  }
  // Starting at half of the allowance lets writes go on during the sweep.
  if (is_overdue_ || 2 * settled_ >= allowance_)
    sweep();
}

void bucket_janitor::list(const std::shared_ptr<census>& count) {
  auto url = url_.bucket + "?list-type=2&prefix=" + escaped(url_.prefix);
  // Under a nested prefix, the continuation tokens of SeaweedFS 4.09 repeat a page.
  if (count->has_more)
    url += "&start-after=" + escaped(count->last_key);
  client_.send({.way = s3_series::lane::upkeep,
                .count = 1,
                .make = [url](int) { return s3_request{.url = url}; },
                .check =
                    [this, count](int, const s3_reply& reply) {
                      return count->add_page(reply.text, url_.prefix)
                                 ? absl::OkStatus()
                                 : absl::UnavailableError(url_.bucket + " did not answer with a list of objects");
                    },
                .done = [this, count](const transfer_result& result) { end_page(result.status, count); }});
}

void bucket_janitor::end_page(const absl::Status& status, const std::shared_ptr<census>& count) {
  is_listable_ = status.ok();
  if (!status.ok()) {
    end_sweep(status, *count);
    return;
  }
  serve_waiting();
  if (count->has_more)
    list(count);
  else
    delete_excess(count);
}

void bucket_janitor::delete_excess(const std::shared_ptr<census>& count) {
  auto excess = count->take_excess(target_bytes_);
  const auto deletions = static_cast<int>(excess.size());
  const auto make = [this, excess = std::move(excess)](int index) {
    return s3_request{s3_request::verb::remove,
                      url_.bucket + "/" + url_.prefix + excess[static_cast<std::size_t>(index)].key};
  };
  client_.send({.way = s3_series::lane::upkeep,
                .count = deletions,
                .make = make,
                .done = [this, count](const transfer_result& result) { end_sweep(result.status, *count); }});
}

void bucket_janitor::end_sweep(const absl::Status& status, const census& count) {
  is_sweeping_ = false;
  is_overdue_ = !status.ok() || count.bytes > target_bytes_;
  if (!status.ok()) {
    // The next write tries again.
    const auto failure = make_error(absl::IsNotFound(status) ? absl::StatusCode::kUnavailable : status.code(),
                                    "cannot write to object_cache: {}", message_of(status));
    for (const auto& [wanted, granted] : std::exchange(waiting_, {}))
      granted(failure);
    return;
  }
  if (!is_overdue_) {
    uncounted_ -= count.settled_before;
    settled_ -= count.settled_before;
  }
  serve_waiting();
}

}  // namespace dynamo
