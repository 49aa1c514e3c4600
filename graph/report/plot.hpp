#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dynamo::report {

/// Text as HTML and SVG must have it, in an element or in a quoted attribute. It may be any bytes.
std::string escape(std::string_view text);

/// Three significant digits or the whole number, with thousands set apart: 0.0123, 45.6, 12,345.
std::string figure(double number);

struct point {
  double x = 0;  ///< A point that an axis cannot show, such as NaN, leaves a gap.
  double y = 0;
  std::string label;    ///< Written beside a dot, where there is room.
  std::string tooltip;  ///< Shown for a dot under the pointer.
};

enum class mark : std::uint8_t { line, steps, dots, line_and_dots };

struct series {
  std::string name;  ///< For the legend, which leaves out a series that has none.
  mark style = mark::line;
  std::vector<point> points;
  std::optional<int> colour;  ///< One of eight, from 0, or -1 for grey. By default the series' position.
};

struct axis {
  std::string label;
  bool is_log = false;
  std::optional<double> least;  ///< By default these two take in all points and rules, and 0 unless it is a log axis.
  std::optional<double> most;
  bool is_whole = false;  ///< It counts things, so it has no ticks between whole numbers.
};

/// A dashed line across the plot.
struct rule {
  bool is_vertical = false;
  double at = 0;
  std::string label;
};

struct plot {
  std::string title;
  axis x;
  axis y;
  std::vector<series> data;
  std::vector<rule> rules;
  bool is_wide = false;  ///< It takes a whole row of a page.
};

/// An <svg> element, whose colours come from the style sheet of a `page`.
std::string to_svg(const plot& what);

}  // namespace dynamo::report
