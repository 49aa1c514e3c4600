#include "graph/report/plot.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "text/utf8.hpp"

namespace dynamo::report {
namespace {

constexpr double left_margin = 64;
constexpr double right_margin = 20;
constexpr double top_margin = 34;
constexpr double letter_width = 6.6;  // These two are estimates, as only the reader's browser knows the font.
constexpr double line_height = 16;
constexpr int colours = 8;

double width_of(std::string_view text) {
  return letter_width * static_cast<double>(text.size() - std::ranges::count_if(text, is_utf8_continuation));
}

std::string tick_text(double value) {
  if (std::abs(value) >= 1e6)
    return fmt::format("{:g}M", value / 1e6);
  return std::abs(value) >= 1e4 ? fmt::format("{:g}k", value / 1e3) : fmt::format("{:g}", value);
}

/// Maps the values of one axis to pixels.
class scale {
public:
  scale(const plot& what, bool is_x, double from, double to)
      : axis_{is_x ? what.x : what.y}, from_{from}, to_{to}, most_ticks_{std::abs(to - from) / (is_x ? 64 : 36)} {
    if (!axis_.is_log)
      take_in(0);
    for (const auto& each : what.data)
      for (const auto& at : each.points)
        take_in(is_x ? at.x : at.y);
    for (const auto& each : what.rules)
      if (each.is_vertical == is_x)
        take_in(each.at);
    if (least_ > most_)
      least_ = most_ = 1;
    if (axis_.is_log) {
      least_ /= 1.15;
      most_ *= 1.15;
    } else if (most_ > least_) {
      const double step = linear_step();
      least_ = std::floor(least_ / step) * step;
      most_ = std::ceil(most_ / step * 1.01) * step;
    }
    least_ = axis_.least && can_show(*axis_.least) ? *axis_.least : least_;
    most_ = axis_.most && can_show(*axis_.most) ? *axis_.most : most_;
    if (most_ <= least_)
      most_ = least_ + std::max(1.0, std::abs(least_));
  }

  bool holds(double value) const { return can_show(value) && value >= least_ && value <= most_; }
  bool can_show(double value) const { return std::abs(value) < 1e100 && (!axis_.is_log || value > 1e-100); }

  /// What lies beyond an end is drawn at that end.
  double operator()(double value) const {
    const auto along = [&](double v) { return axis_.is_log ? std::log(v) : v; };
    const double share = (along(value) - along(least_)) / (along(most_) - along(least_));
    return from_ + std::clamp(share, 0.0, 1.0) * (to_ - from_);
  }

  std::vector<double> ticks() const {
    std::vector<double> found;
    if (const double decades = axis_.is_log ? std::log10(most_ / least_) : 0; decades >= 1) {
      const int stride = static_cast<int>(std::ceil(decades / most_ticks_));
      for (int power = static_cast<int>(std::floor(std::log10(least_))); std::pow(10, power) <= most_; power += stride)
        for (const int digit : {1, 2, 5})
          if (holds(digit * std::pow(10, power)) && (digit == 1 || 3 * decades <= most_ticks_ + 1))
            found.push_back(digit * std::pow(10, power));
      return found;
    }
    const double step = linear_step();
    const double first = std::ceil(least_ / step - 1e-9);
    for (int count = 0; count <= most_ticks_ + 1 && (first + count) * step <= most_ + step * 1e-9; ++count)
      found.push_back((first + count) * step);
    return found;
  }

private:
  void take_in(double value) {
    if (!can_show(value))
      return;
    least_ = std::min(least_, value);
    most_ = std::max(most_, value);
  }

  double linear_step() const {
    const double rough = std::max((most_ - least_) / most_ticks_, 1e-100);
    const double decade = std::pow(10, std::floor(std::log10(rough)));
    for (const int digit : {1, 2, 5})
      if (digit * decade >= rough)
        return std::max(digit * decade, axis_.is_whole ? 1.0 : 0.0);
    return std::max(10 * decade, axis_.is_whole ? 1.0 : 0.0);
  }

  const axis& axis_;
  double from_;
  double to_;
  double most_ticks_;
  double least_ = std::numeric_limits<double>::infinity();
  double most_ = -std::numeric_limits<double>::infinity();
};

class drawing {
public:
  explicit drawing(const plot& what)
      : plot_{what},
        width_{what.is_wide ? 1080.0 : 530.0},
        bottom_{what.is_wide ? 440.0 : 240.0},
        x_{what, true, left_margin, width_ - right_margin},
        y_{what, false, bottom_, top_margin} {}

  std::string svg() {
    text("title", 12, 20, "start", plot_.title);
    draw_axes();
    for (const auto& each : plot_.data)
      draw_marks(each);
    for (const auto& each : plot_.rules)
      draw_rule(each);
    for (const auto& each : plot_.data)
      for (const auto& at : each.points)
        if (!at.label.empty() && can_show(at))
          label(x_(at.x), y_(at.y), at.label);
    const double height = draw_legend();
    return fmt::format(R"(<svg class="plot{}" viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>)",
                       plot_.is_wide ? " wide" : "", width_, height, escape(plot_.title), out_);
  }

private:
  struct box {
    double left, right, baseline;
  };

  bool can_show(const point& at) const { return x_.can_show(at.x) && y_.can_show(at.y); }

  std::string colour_of(const series& each) const {
    const int colour = each.colour.value_or(static_cast<int>(&each - plot_.data.data()));
    return colour < 0 ? "grey" : fmt::format("c{}", colour % colours);
  }

  void text(std::string_view kind, double x, double y, std::string_view anchor, std::string_view words) {
    out_ += fmt::format(R"(<text class="{}" x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", kind, x, y, anchor,
                        escape(words));
  }

  void across(std::string_view kind, bool is_vertical, double at) {
    out_ += is_vertical
                ? fmt::format(R"(<path class="{}" d="M{:.1f} {}V{}"/>)", kind, at, top_margin, bottom_)
                : fmt::format(R"(<path class="{}" d="M{} {:.1f}H{}"/>)", kind, left_margin, at, width_ - right_margin);
  }

  void dot(std::string_view colour, double x, double y, std::string_view tooltip) {
    out_ += fmt::format(R"(<circle class="dot {}" cx="{:.1f}" cy="{:.1f}" r="3.5">{}</circle>)", colour, x, y,
                        tooltip.empty() ? "" : "<title>" + escape(tooltip) + "</title>");
  }

  void draw_axes() {
    for (const double tick : x_.ticks()) {
      across("grid", true, x_(tick));
      text("faint", x_(tick), bottom_ + line_height, "middle", tick_text(tick));
    }
    for (const double tick : y_.ticks()) {
      across("grid", false, y_(tick));
      text("faint", left_margin - 6, y_(tick) + 4, "end", tick_text(tick));
    }
    across("axis", false, bottom_);
    text("faint", (left_margin + width_ - right_margin) / 2, bottom_ + 2 * line_height + 2, "middle", plot_.x.label);
    out_ += R"svg(<g transform="rotate(-90)">)svg";
    text("faint", -(top_margin + bottom_) / 2, 20, "middle", plot_.y.label);
    out_ += "</g>";
  }

  void draw_marks(const series& each) {
    const bool has_dots = each.style == mark::dots || each.style == mark::line_and_dots;
    std::string path;
    for (bool is_joined = false; const auto& at : each.points) {
      if (can_show(at) && !is_joined)
        path += fmt::format("M{:.1f} {:.1f}h0", x_(at.x), y_(at.y));  // A lone point shows by its round cap.
      else if (can_show(at) && each.style == mark::steps)
        path += fmt::format("H{:.1f}V{:.1f}", x_(at.x), y_(at.y));
      else if (can_show(at))
        path += fmt::format("L{:.1f} {:.1f}", x_(at.x), y_(at.y));
      is_joined = can_show(at);
    }
    if (each.style != mark::dots && !path.empty())
      out_ += fmt::format(R"(<path class="line {}" d="{}"/>)", colour_of(each), path);
    for (const auto& at : each.points)
      if (has_dots && can_show(at))
        dot(colour_of(each), x_(at.x), y_(at.y), at.tooltip);
  }

  void draw_rule(const rule& each) {
    if (!(each.is_vertical ? x_ : y_).holds(each.at))
      return;
    across("rule", each.is_vertical, (each.is_vertical ? x_ : y_)(each.at));
    if (each.label.empty())
      return;
    if (each.is_vertical)
      label(x_(each.at), bottom_, each.label);
    else
      label(width_ - right_margin, y_(each.at), each.label);
  }

  /// At the first corner of the point where it covers no other label, if there is one.
  void label(double x, double y, std::string_view words) {
    const double length = width_of(words);
    for (const double baseline : {y - 6, y + line_height}) {
      for (const double left : {x + 6, x - 6 - length}) {
        const auto overlaps = [&](const box& other) {
          return left < other.right && other.left < left + length && std::abs(other.baseline - baseline) < 13;
        };
        if (left < left_margin || left + length > width_ || baseline > bottom_ || baseline < top_margin ||
            std::ranges::any_of(labels_, overlaps))
          continue;
        labels_.push_back({left, left + length, baseline});
        return left > x ? text("label", left, baseline, "start", words) : text("label", x - 6, baseline, "end", words);
      }
    }
  }

  /// Returns the height of the whole.
  double draw_legend() {
    double x = width_;
    double y = bottom_ + 2 * line_height + 2;
    for (const auto& each : plot_.data) {
      if (each.name.empty())
        continue;
      if (x + 20 + width_of(each.name) > width_) {
        x = left_margin;
        y += line_height + 2;
      }
      if (each.style == mark::dots)
        dot(colour_of(each), x + 7, y - 4, "");
      else
        out_ += fmt::format(R"(<path class="line {}" d="M{:.1f} {:.1f}h14"/>)", colour_of(each), x, y - 4);
      text("legend", x + 20, y, "start", each.name);
      x += 36 + width_of(each.name);
    }
    return std::max(y, bottom_ + 3 * line_height + 4) + 10;  // As tall without a legend, so that rows are even.
  }

  const plot& plot_;
  double width_;
  double bottom_;
  scale x_;
  scale y_;
  std::vector<box> labels_;
  std::string out_;
};

}  // namespace

std::string escape(std::string_view text) {
  std::string escaped;
  for (const char c : repair_utf8(text)) {
    if (std::string_view{"<>&\"'"}.find(c) != std::string_view::npos)
      escaped += fmt::format("&#{};", static_cast<int>(c));
    else if ((static_cast<unsigned char>(c) < ' ' && c != '\n' && c != '\t') || c == '\x7F')
      escaped += "\uFFFD";
    else
      escaped += c;
  }
  return escaped;
}

std::string figure(double number) {
  if (!std::isfinite(number) || std::abs(number) < 999.5)
    return fmt::format("{:.3g}", number);
  auto digits = fmt::format("{:.0f}", number);
  for (auto at = std::ssize(digits) - 3; at > (number < 0 ? 1 : 0); at -= 3)
    digits.insert(static_cast<std::size_t>(at), ",");
  return digits;
}

std::string to_svg(const plot& what) {
  return drawing{what}.svg();
}

}  // namespace dynamo::report
