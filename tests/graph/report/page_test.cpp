#include "graph/report/page.hpp"

#include <cmath>
#include <limits>
#include <random>

#include "graph/report/simulation.hpp"
#include "support/environment.hpp"

namespace dynamo::report {
namespace {

bool shows(std::string_view html, std::string_view text) {
  return html.find(text) != std::string_view::npos;
}

/// The numbers that follow each `attribute="`.
std::vector<double> values_of(const std::string& svg, const std::string& attribute) {
  std::vector<double> found;
  const auto start = " " + attribute + "=\"";
  for (auto at = svg.find(start); at != std::string::npos; at = svg.find(start, at + 1))
    found.push_back(std::stod(svg.substr(at + start.size(), 20)));
  return found;
}

TEST_CASE("every text of a page stays text") {
  const std::string text = "<x y=\"'>&\x01\xFF";
  page out{text};
  out.heading(text);
  out.paragraph(text);
  out.warning(text);
  out.code(text);
  out.tiles({{text, text, text}});
  out.table({text}, {{text}});
  out.plots({{text, {text}, {text}, {{text, mark::dots, {{1, 1, text, text}}}}, {{true, 0.5, text}}}});
  const auto html = out.html();
  CHECK(shows(html, "&#60;x y=&#34;&#39;&#62;&#38;\uFFFD\uFFFD"));
  for (const auto* raw : {"<x", "\"'", "\x01", "\xFF"})
    CHECK_FALSE(shows(html, raw));
}

TEST_CASE("figures are short, and rounding claims no perfection") {
  CHECK(figure(0.012345) == "0.0123");
  CHECK(figure(45.67) == "45.7");
  CHECK(figure(999.7) == "1,000");
  CHECK(figure(-123456.7) == "-123,457");
  CHECK(percent_text(0.99999) == "99.9%");
  CHECK(time_text(0.9999) == "1 s");
}

TEST_CASE("a plot spaces equal steps evenly on a plain axis, and equal factors on a log axis") {
  const auto svg = to_svg({.x = {.is_log = true}, .data = {{"", mark::dots, {{1, 0}, {10, 5}, {100, 10}, {0, 3}}}}});
  const auto x = values_of(svg, "cx");
  const auto y = values_of(svg, "cy");
  REQUIRE(x.size() == 3);
  CHECK(x[1] - x[0] > 100);
  CHECK(y[0] - y[1] > 50);
  CHECK(std::abs(x[2] + x[0] - 2 * x[1]) < 0.3);
  CHECK(std::abs(y[2] + y[0] - 2 * y[1]) < 0.3);
  CHECK(shows(svg, ">100</text>"));
}

TEST_CASE("a plot of any numbers stays small and within its frame") {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const std::vector<double> awkward{0, 1, 1 + 1e-15, -1, 1e-320, 1e-30, 1e30, 1e308, -1e308, infinity, -infinity, NAN};
  std::mt19937 random{1};
  const auto any = [&] { return awkward[random() % awkward.size()]; };
  const auto any_axis = [&] {
    const auto bound = [&] { return random() % 4 == 0 ? std::optional{any()} : std::nullopt; };
    return axis{"", random() % 2 == 0, bound(), bound(), random() % 2 == 0};
  };
  for (int round = 0; round < 3000; ++round) {
    CAPTURE(round);
    plot what{"", any_axis(), any_axis(), {{"", mark::line_and_dots}}, {{random() % 2 == 0, any(), "rule"}}};
    for (auto count = random() % 4; count > 0; --count)
      what.data[0].points.push_back({any(), any(), "point"});
    const auto svg = to_svg(what);
    REQUIRE(svg.size() < 6000);
    REQUIRE_FALSE((shows(svg, "nan") || shows(svg, "inf")));
    for (const double x : values_of(svg, "cx"))
      REQUIRE((x >= 0 && x <= 530));
  }
}

TEST_CASE("the report of a large run is small") {
  simulation result;
  result.run.seconds = 86400;
  for (int index = 0; index < 200'000; ++index)
    result.run.requests.push_back({.arrival = index * 0.4,
                                   .ttft = 0.01F * static_cast<float>(1 + index % 997),
                                   .ttft_limit = 2,
                                   .itl = 0.02F,
                                   .output_tokens = 2,
                                   .how = sim::request_outcome::end::served});
  result.run.decisions.assign(10'000, {5, {.node = "decode", .reason = "the load rose"}});
  result.run.faults.assign(10'000, {5, "decode"});
  const auto html = as_html(result);
  CHECK(html.size() < 200'000);
  CHECK(shows(html, "The first 500 of 10,000"));
}

}  // namespace
}  // namespace dynamo::report
