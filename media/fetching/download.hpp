#pragma once

#include <curl/curl.h>

#include <memory>
#include <optional>
#include <string>

#include "media/fetcher.hpp"
#include "media/fetching/address_rule.hpp"

namespace dynamo::media {

/// One URL and its redirects, each a request of its own so that the rule sees every host's name. Whoever runs the
/// handle keeps the time. Errors name a host, and no other part of a URL.
class download {
public:
  static constexpr int max_redirects = 5;

  static absl::StatusOr<std::unique_ptr<download>> make(const std::string& url, const fetch_options& options);

  download(address_rule rule, std::uint64_t max_bytes);
  download(const download&) = delete;
  download& operator=(const download&) = delete;

  CURL* handle() const { return curl_.get(); }

  /// For when the handle has run. With no result, it has been redirected and is to run again.
  std::optional<absl::StatusOr<std::string>> finish(CURLcode code);

private:
  absl::Status aim(const std::string& url);
  absl::Status transfer_error(CURLcode code) const;
  long http_status() const;

  static curl_socket_t on_open(void* context, curlsocktype purpose, curl_sockaddr* peer);
  static std::size_t on_header(char* bytes, std::size_t size, std::size_t count, void* context);
  static std::size_t on_body(char* bytes, std::size_t size, std::size_t count, void* context);

  struct hop {
    std::string host;
    std::string_view refused_kind;
    bool dialled = false;
    std::size_t header_bytes = 0;
    bool too_large = false;
    std::string body;
  };

  address_rule rule_;
  std::uint64_t max_bytes_;
  int redirects_ = 0;
  hop hop_;
  std::unique_ptr<CURLU, void (*)(CURLU*)> url_{curl_url(), curl_url_cleanup};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace dynamo::media
