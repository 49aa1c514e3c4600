#include "actors/gateway/openai/static_routes.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace dynamo::openai {

std::optional<http::response> static_file(std::string_view path) {
  using row = std::pair<std::string_view, std::string_view>;
  static constexpr auto files = std::to_array<row>({
#include "served_files.inc"
  });
  static constexpr auto types = std::to_array<row>(
      {{".html", "text/html"}, {".css", "text/css"}, {".js", "text/javascript"}, {".json", "application/json"}});
  if (!path.starts_with('/'))
    return std::nullopt;
  const auto name = path == "/" ? "index.html" : path.substr(1);
  const auto* file = std::ranges::find(files, name, &row::first);
  if (file == files.end())
    return std::nullopt;
  const auto type = std::ranges::find_if(types, [&](const row& each) { return name.ends_with(each.first); })->second;
  return http::response{
      .headers = {{"Content-Type", std::string{type} + "; charset=utf-8"},
                  {"Content-Security-Policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"},
                  {"X-Content-Type-Options", "nosniff"},
                  {"Cache-Control", "no-cache"}},
      .body = std::string{file->second}};
}

}  // namespace dynamo::openai
