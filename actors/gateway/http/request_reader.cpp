#include "actors/gateway/http/request_reader.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/core.h>
#include <httplib.h>

#include <algorithm>
#include <charconv>
#include <memory>

#include "base/units.hpp"

namespace dynamo::http {
namespace {

/// cpp-httplib's server, used for its parser alone: it reads a head from memory, and its reply goes nowhere.
class head_parser : httplib::Server {
public:
  head_parser() {
    set_pre_routing_handler([](const auto& /*request*/, auto& /*response*/) { return HandlerResponse::Handled; });
  }

  std::optional<httplib::Request> parse(const std::string& head) {
    // The library percent-decodes header values, which would change a key that holds a percent sign.
    const auto headers = head.find('\n');
    const auto escaped = head.substr(0, headers) + absl::StrReplaceAll(head.substr(headers), {{"%", "%25"}});
    httplib::detail::BufferStream stream;
    stream.write(escaped.data(), escaped.size());

    std::optional<httplib::Request> parsed;
    bool closes = false;
    process_request(stream, false, closes, [&](httplib::Request& found) { parsed = std::exchange(found, {}); });
    return parsed;
  }
};

std::string lower_case(std::string_view text) {
  return absl::AsciiStrToLower({text.data(), text.size()});
}

refusal too_large(std::uint64_t max_body_bytes) {
  return {413, fmt::format("the request body is larger than the limit of {} (the gateway's max_body)",
                           format_bytes(max_body_bytes))};
}

}  // namespace

void request_reader::feed(std::string_view& input) {
  while (!input.empty() && !complete() && !refused_) {
    if (expecting_ == part::body || expecting_ == part::chunk_data)
      read_data(input);
    else
      read_line(input);
  }
}

void request_reader::read_data(std::string_view& input) {
  const auto data = input.substr(0, missing_bytes_);
  request_.body += data;
  input.remove_prefix(data.size());
  missing_bytes_ -= data.size();
  if (missing_bytes_ == 0)
    expecting_ = expecting_ == part::body ? part::nothing : part::chunk_end;
}

void request_reader::read_line(std::string_view& input) {
  const auto end = input.find('\n');
  const auto piece = end == std::string_view::npos ? input : input.substr(0, end + 1);
  input.remove_prefix(piece.size());
  if (head_bytes_ + line_.size() + piece.size() > max_head_bytes) {
    refused_ = {431,
                fmt::format("the request's headers are larger than the limit of {}", format_bytes(max_head_bytes))};
    return;
  }
  line_ += piece;
  if (end == std::string_view::npos)
    return;
  if (expecting_ == part::head || expecting_ == part::trailers)
    head_bytes_ += line_.size();
  on_line(std::string_view{line_}.substr(0, line_.size() - (line_.ends_with("\r\n") ? 2 : 1)));
  line_.clear();
}

void request_reader::on_line(std::string_view line) {
  switch (expecting_) {
    case part::head:
      if (line.empty() && head_.empty())
        return;  // Some clients put a blank line after a body.
      head_.append(line).append("\r\n");
      if (line.empty())
        on_head();
      return;
    case part::chunk_size:
      expect_data(line.substr(0, line.find_first_of("; \t")), 16, part::chunk_data);
      return;
    case part::chunk_end:
      if (!line.empty())
        refused_ = {400, "a chunk of the request body is longer than its stated size"};
      expecting_ = part::chunk_size;
      return;
    default:
      if (line.empty())
        expecting_ = part::nothing;
  }
}

void request_reader::on_head() {
  thread_local head_parser parser;
  auto parsed = parser.parse(head_);
  if (!parsed) {
    if (head_.find('\n') >= CPPHTTPLIB_REQUEST_URI_MAX_LENGTH)
      refused_ = {414, fmt::format("the request line is longer than the limit of {}",
                                   format_bytes(CPPHTTPLIB_REQUEST_URI_MAX_LENGTH))};
    else
      refused_ = {400, fmt::format("the request is not valid HTTP/1.1, or has a header longer than the limit of {}",
                                   format_bytes(CPPHTTPLIB_HEADER_MAX_LENGTH))};
    return;
  }
  request_.method = std::move(parsed->method);
  request_.path = std::move(parsed->path);
  request_.query.assign(parsed->params.begin(), parsed->params.end());
  for (auto& [name, value] : parsed->headers)
    request_.headers.emplace_back(lower_case(name), std::move(value));

  understands_chunks_ = parsed->version == "HTTP/1.1";
  const auto connection = lower_case(request_.header("connection"));
  keep_alive_ = understands_chunks_ ? connection.find("close") == std::string::npos : connection == "keep-alive";
  choose_framing();
  awaits_continue_ = understands_chunks_ && lower_case(request_.header("expect")) == "100-continue";
}

void request_reader::choose_framing() {
  const auto framings = std::ranges::count_if(request_.headers, [](const auto& header) {
    return header.first == "content-length" || header.first == "transfer-encoding";
  });
  const auto encoding = lower_case(request_.header("transfer-encoding"));
  if (framings == 0)
    expecting_ = part::nothing;
  else if (framings > 1)  // A proxy might believe the other one.
    refused_ = {400, "the request has more than one Content-Length or Transfer-Encoding header"};
  else if (encoding.empty())
    expect_data(request_.header("content-length"), 10, part::body);
  else if (encoding == "chunked")
    expecting_ = part::chunk_size;
  else
    refused_ = {400, "the only Transfer-Encoding that is supported is chunked"};
}

void request_reader::expect_data(std::string_view size, int base, part next) {
  const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), missing_bytes_, base);
  if (error == std::errc::invalid_argument || end != size.data() + size.size())
    refused_ = {400, next == part::body ? "Content-Length is not a number" : "the size of a chunk is not a number"};
  else if (error != std::errc{} || missing_bytes_ > max_body_bytes_ - request_.body.size())
    refused_ = too_large(max_body_bytes_);
  else if (missing_bytes_ > 0)
    expecting_ = next;
  else
    expecting_ = next == part::body ? part::nothing : part::trailers;
}

std::optional<refusal> decompress_body(request& message, std::uint64_t max_body_bytes) {
  const auto encoding = lower_case(message.header("content-encoding"));
  if (encoding.empty() || encoding == "identity" || message.body.empty())
    return std::nullopt;

  std::unique_ptr<httplib::detail::decompressor> decoder;
  if (encoding == "gzip" || encoding == "deflate")
    decoder = std::make_unique<httplib::detail::gzip_decompressor>();
  else if (encoding == "br")
    decoder = std::make_unique<httplib::detail::brotli_decompressor>();
  else
    return refusal{415, "Content-Encoding must be gzip, deflate or br"};

  std::string plain;
  const auto append = [&](const char* data, std::size_t size) {
    plain.append(data, size);
    return plain.size() <= max_body_bytes;
  };
  if (!decoder->is_valid() || !decoder->decompress(message.body.data(), message.body.size(), append)) {
    if (plain.size() > max_body_bytes)
      return too_large(max_body_bytes);
    return refusal{400, fmt::format("the request body is not valid {} data", encoding)};
  }
  message.body = std::move(plain);
  return std::nullopt;
}

}  // namespace dynamo::http
