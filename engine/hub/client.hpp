#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "engine/hub/settings.hpp"

namespace dynamo::hub {

/// What the hub says about a file. The commit and the etag are safe to use as file names.
struct remote_file {
  std::string name;
  std::string commit;
  std::string etag;
  std::uint64_t size_bytes = 0;
};

/// Speaks HTTP with the hub about one repository. The token goes to the endpoint's scheme, host and port and to no
/// other. Faults that may pass are retried, and are kUnavailable if they do not.
class client {
public:
  /// Takes a piece of a file and its position in it. An error ends the transfer.
  using sink = std::function<absl::Status(std::uint64_t offset, std::string_view bytes)>;

  client(settings options, std::string repository);

  /// Nothing if the repository has no such file. A missing repository or revision is kNotFound.
  absl::StatusOr<std::optional<remote_file>> describe(const std::string& revision, const std::string& name);

  /// Delivers all of `file` from `offset` on, and nothing past its size. A server that ignores ranges makes the
  /// pieces start again at zero.
  absl::Status read(const remote_file& file, std::uint64_t offset, const sink& deliver);

  const std::string& repository() const { return repository_; }
  /// The endpoint's host, for messages.
  const std::string& host() const { return host_; }
  const std::stop_token& stop() const { return settings_.stop; }

private:
  std::string url_of(const std::string& revision, const std::string& name) const;
  /// Sends a HEAD request, or a GET if `deliver` is given, and follows redirects. Returns the last HTTP status.
  absl::StatusOr<long> request(std::string url, std::uint64_t offset, const sink* deliver);
  absl::Status exchange(const std::string& url, std::uint64_t offset, const sink* deliver);
  /// The error for the response just received.
  absl::Status refusal(long http_status, const std::string& revision) const;
  /// Whether to try again after `failures` in a row, having paused if so.
  bool pause_for_retry(const absl::Status& status, int failures) const;

  settings settings_;
  std::string repository_;
  std::string origin_;
  std::string host_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace dynamo::hub
