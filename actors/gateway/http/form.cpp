#include "actors/gateway/http/form.hpp"

#include <absl/strings/str_replace.h>
#include <fmt/core.h>
#include <httplib.h>

#include <utility>

namespace dynamo::http {
namespace {

constexpr std::size_t max_form_parts = 64;

/// cpp-httplib shows its parser only to a server's handlers. This one reads a request from memory.
class form_parser : httplib::Server {
public:
  form_parser() {
    Post("/",
         [this](const httplib::Request& /*head*/, httplib::Response& /*response*/, const httplib::ContentReader& read) {
           header_list found;
           const auto on_part = [&](const httplib::MultipartFormData& part) {
             found.emplace_back(part.name, "");
             return found.size() <= max_form_parts;
           };
           const auto on_content = [&](const char* data, std::size_t size) {
             found.back().second.append(data, size);
             return true;
           };
           if (read(on_part, on_content))
             parts_ = std::move(found);
         });
  }

  std::optional<header_list> parse(const request& message) {
    // The library percent-decodes header values.
    const auto head = fmt::format("POST / HTTP/1.1\r\nContent-Type: {}\r\nContent-Length: {}\r\n\r\n",
                                  absl::StrReplaceAll(std::string{message.header("content-type")}, {{"%", "%25"}}),
                                  message.body.size());
    httplib::detail::BufferStream stream;
    stream.write(head.data(), head.size());
    stream.write(message.body.data(), message.body.size());
    bool closes = false;
    process_request(stream, false, closes, nullptr);
    return std::exchange(parts_, std::nullopt);
  }

private:
  std::optional<header_list> parts_;
};

}  // namespace

bool is_form(const request& message) {
  return message.header("content-type").starts_with("multipart/form-data");
}

std::optional<header_list> parse_form(const request& message) {
  thread_local form_parser parser;
  return parser.parse(message);
}

}  // namespace dynamo::http
