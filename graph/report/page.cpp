#include "graph/report/page.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace dynamo::report {
namespace {

constexpr std::string_view style = R"(
:root{color-scheme:light dark;--page:#f6f7f9;--card:#fff;--ink:#1b2027;--faint:#5b6572;--grid:#e6e9ed;--warn:#fdf1d3;
--c0:#1f6fc5;--c1:#d9660b;--c2:#12886a;--c3:#cb2f47;--c4:#8253c8;--c5:#96721a;--c6:#1593ad;--c7:#c24b9c;--grey:#aab1ba}
@media(prefers-color-scheme:dark){:root{--page:#12151a;--card:#1b2027;--ink:#e6e9ed;--faint:#9aa4b1;--grid:#2c333d;
--warn:#463a17;--c0:#62a8f2;--c1:#f5a054;--c2:#46c5a1;--c3:#f5758a;--c4:#b494ee;--c5:#d6b75c;--c6:#5ccbe0;--c7:#ec8bcb;
--grey:#5b6572}}
body{margin:0 auto;padding:24px 16px 48px;max-width:1080px;background:var(--page);color:var(--ink);
font:15px/1.5 system-ui,sans-serif;overflow-wrap:break-word}
h1{font-size:24px;margin:0 0 8px}h2{font-size:18px;margin:32px 0 8px}p{margin:8px 0;color:var(--faint)}
.warning{background:var(--warn);color:var(--ink);padding:8px 12px;border-radius:6px}
.tiles,.plots{display:grid;gap:12px;margin:12px 0}
.tiles{grid-template-columns:repeat(auto-fit,minmax(140px,1fr))}
.plots{grid-template-columns:repeat(auto-fill,minmax(min(400px,100%),1fr))}
.tiles div,.plot,.table,pre{background:var(--card);border:1px solid var(--grid);border-radius:6px;box-sizing:border-box}
.tiles div,pre{padding:10px 12px}.tiles dt,.tiles small{display:block;font-size:13px;color:var(--faint)}
.tiles dd{margin:0;font-size:22px;font-weight:600}.tiles small{font-weight:400}
pre,.table{overflow:auto;margin:12px 0}.table{max-height:520px}
table{border-collapse:collapse;width:100%;font-size:14px;font-variant-numeric:tabular-nums}
th,td{padding:5px 12px;text-align:left;vertical-align:top}td{border-top:1px solid var(--grid)}
th{position:sticky;top:0;background:var(--card);color:var(--faint);font-weight:500}
.number{width:1%;text-align:right;white-space:nowrap}
.plot{width:100%;font-size:12px}.wide{grid-column:1/-1}.plot text{fill:var(--ink)}.plot .faint{fill:var(--faint)}
.title{font-size:14px;font-weight:600}.label{paint-order:stroke;stroke:var(--card);stroke-width:3px}
.plot path{fill:none}.grid{stroke:var(--grid)}.axis{stroke:var(--faint)}.rule{stroke:var(--faint);stroke-dasharray:4 3}
.line{stroke:currentColor;stroke-width:1.8;stroke-linejoin:round;stroke-linecap:round}.dot{fill:currentColor}
.c0{color:var(--c0)}.c1{color:var(--c1)}.c2{color:var(--c2)}.c3{color:var(--c3)}.c4{color:var(--c4)}
.c5{color:var(--c5)}.c6{color:var(--c6)}.c7{color:var(--c7)}.grey{color:var(--grey)}
)";

bool is_numeric(std::string_view cell) {
  constexpr std::size_t longest = 16;
  return cell.empty() || cell == "-" || (cell.size() <= longest && cell.front() >= '0' && cell.front() <= '9');
}

}  // namespace

page::page(std::string_view title) : title_{escape(title)} {}

void page::heading(std::string_view text) {
  body_ += fmt::format("<h2>{}</h2>\n", escape(text));
}

void page::paragraph(std::string_view text) {
  body_ += fmt::format("<p>{}</p>\n", escape(text));
}

void page::warning(std::string_view text) {
  body_ += fmt::format("<p class=\"warning\">{}</p>\n", escape(text));
}

void page::code(std::string_view text) {
  body_ += fmt::format("<pre>{}</pre>\n", escape(text));
}

void page::tiles(const std::vector<tile>& figures) {
  body_ += "<dl class=\"tiles\">\n";
  for (const auto& [label, value, note] : figures)
    body_ +=
        fmt::format("<div><dt>{}</dt><dd>{}<small>{}</small></dd></div>\n", escape(label), escape(value), escape(note));
  body_ += "</dl>\n";
}

void page::plots(const std::vector<plot>& figures) {
  body_ += "<div class=\"plots\">\n";
  for (const auto& each : figures)
    body_ += to_svg(each) + "\n";
  body_ += "</div>\n";
}

void page::table(const std::vector<std::string>& header, const std::vector<std::vector<std::string>>& rows) {
  std::vector<bool> holds_numbers(header.size());
  for (std::size_t column = 0; column < header.size(); ++column)
    holds_numbers[column] =
        std::ranges::all_of(rows, [&](const auto& row) { return column >= row.size() || is_numeric(row[column]); });
  const auto add_row = [&](std::string_view tag, const std::vector<std::string>& cells) {
    body_ += "<tr>";
    for (std::size_t column = 0; column < std::min(cells.size(), header.size()); ++column)
      body_ += fmt::format("<{0}{1}>{2}</{0}>", tag, holds_numbers[column] ? " class=\"number\"" : "",
                           escape(cells[column]));
    body_ += "</tr>\n";
  };
  body_ += "<div class=\"table\"><table>\n";
  add_row("th", header);
  for (const auto& row : rows)
    add_row("td", row);
  body_ += "</table></div>\n";
}

std::string page::html() const {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8"/>
<meta name="viewport" content="width=device-width, initial-scale=1"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>
<title>{0}</title>
<style>{1}</style>
</head>
<body>
<h1>{0}</h1>
{2}</body>
</html>
)",
                     title_, style, body_);
}

}  // namespace dynamo::report
