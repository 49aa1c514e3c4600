#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dynamo::http {

using header_list = std::vector<std::pair<std::string, std::string>>;

struct request {
  std::string method;
  std::string path;     ///< Percent-decoded, without the query.
  header_list headers;  ///< With names in lower case.
  std::string body;
  header_list query;  ///< Percent-decoded.

  /// The first parameter of the query called `name`, or else `fallback`.
  std::string_view parameter(std::string_view name, std::string_view fallback) const {
    for (const auto& [key, value] : query)
      if (key == name)
        return value;
    return fallback;
  }

  /// The first header called `name`, which is in lower case. Empty if there is none.
  std::string_view header(std::string_view name) const {
    for (const auto& [key, value] : headers)
      if (key == name)
        return value;
    return {};
  }
};

struct response {
  int status = 200;
  header_list headers;  ///< The server adds those that frame the body. They are sent as they are.
  std::string body;
};

/// Why the server turns a request down before any route sees it.
struct refusal {
  int status = 400;
  std::string message;
};

}  // namespace dynamo::http
