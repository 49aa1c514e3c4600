#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/report/plot.hpp"

namespace dynamo::report {

/// A headline figure.
struct tile {
  std::string label;
  std::string value;
  std::string note;
};

/// One HTML file that needs no script and no other file, light or dark as the reader prefers. All arguments are plain
/// text. Parts appear in the order of the calls.
class page {
public:
  explicit page(std::string_view title);

  void heading(std::string_view text);
  void paragraph(std::string_view text);
  void warning(std::string_view text);
  void code(std::string_view text);
  void tiles(const std::vector<tile>& figures);

  /// Side by side, as far as they fit.
  void plots(const std::vector<plot>& figures);

  /// Columns of numbers are set flush right.
  void table(const std::vector<std::string>& header, const std::vector<std::vector<std::string>>& rows);

  std::string html() const;

private:
  std::string title_;
  std::string body_;
};

}  // namespace dynamo::report
