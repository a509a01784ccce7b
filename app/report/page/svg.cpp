#include "app/report/page/svg.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "app/report/page/escaping.h"
#include "app/report/page/figures.h"

namespace headroom::report {
namespace {

constexpr const char* kRising = "M-1 1l2-2M0 6l6-6M5 7l2-2";
constexpr const char* kFalling = "M-1 5l2 2M0 0l6 6M5-1l2 2";
constexpr const char* kDots = "M2.5 3a.5 .5 0 1 0 1 0a.5 .5 0 1 0-1 0";

struct Fill {
  const char* colour;
  const char* pattern;  // a path in a tile of 6 by 6
  const char* ink;
};

// Most of the hues are Okabe and Ito's, which stay apart in every common kind of colour blindness.
constexpr auto kFills = std::to_array<Fill>({{"#1f4e79", "M0 0", "none"},
                                             {"#a9c4e4", "M3 0v6", "#1f4e79"},
                                             {"#7cc4ee", kRising, "#2a72a0"},
                                             {"#f2b84b", kDots, "#7a5200"},
                                             {"#14916d", kFalling, "#c4eadf"},
                                             {"#e3a9c9", "M0 0l6 6M0 6l6-6", "#8e3c69"},
                                             {"#f7ee8a", "M0 0", "none"},
                                             {"#d55e00", "M0 3h6", "#fbdcc3"},
                                             {"#6f54a0", kDots, "#ffffff"},
                                             {"#cfe3b8", "M0 3h6M3 0v6", "#5f7f3c"},
                                             {"#aab2bd", "M0 0", "none"},
                                             {"#f4f6f9", kFalling, "#aab2bd"}});

struct Series {
  const char* colour;
  const char* marker;  // a path around its centre
  bool is_hollow;
};

constexpr const char* kCircle = "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0";
constexpr const char* kSquare = "m-3.5-3.5h7v7h-7z";
constexpr const char* kTriangle = "m0-4.8l4.5 8h-9z";
constexpr const char* kDiamond = "m0-5l4.6 5l-4.6 5l-4.6-5z";
constexpr auto kSeries = std::to_array<Series>({{"#1f4e79", kCircle, false},
                                                {"#d55e00", kSquare, true},
                                                {"#00855f", kTriangle, false},
                                                {"#a8447c", kDiamond, true},
                                                {"#a87400", kSquare, false},
                                                {"#2a8fc9", kCircle, true},
                                                {"#1b2430", kDiamond, false},
                                                {"#6f54a0", kTriangle, true},
                                                {"#b3261e", "m0 4.8l4.5-8h-9z", false},
                                                {"#566170", "m-4-4l8 8m0-8l-8 8", true},
                                                {"#5f7f3c", "m-5 0h10m-5-5v10", true},
                                                {"#7a5200", "m0 4.8l4.5-8h-9z", true}});

constexpr auto kAnchors = std::to_array({"start", "middle", "end"});

const Series& series_of(size_t series) { return kSeries.at(series % kSeries.size()); }

std::string path_through(const std::vector<Point>& points) {
  std::string path;
  for (const Point& point : points) path += fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', point.x, point.y);
  return path;
}

std::string marker_at(Point at, size_t number, std::string_view tooltip) {
  const Series& series = series_of(number);
  return fmt::format(R"(<path d="M{:.1f} {:.1f}{}" fill="{}" stroke="{}" stroke-width="1.5">{}</path>)", at.x, at.y,
                     series.marker, series.is_hollow ? "#fff" : series.colour, series.colour,
                     tooltip.empty() ? "" : fmt::format("<title>{}</title>", escape_html(tooltip)));
}

std::string filled(std::string_view path, size_t fill) {
  return fmt::format(R"svg(<path d="{}" fill="url(#fill{})"/>)svg", path, fill % kFills.size());
}

std::string tick_label(const Axis& axis, double value) {
  if (axis.format) return axis.format(value);
  for (const auto& [unit, suffix] : {std::pair(1e9, "B"), std::pair(1e6, "M"), std::pair(1e3, "K")}) {
    if (axis.high >= 10 * unit && value >= unit) return format_exact(value / unit) + suffix;
  }
  return value < 1e-5 ? fmt::format("{:.2g}", value) : format_exact(value);
}

}  // namespace

std::string fill_definitions() {
  std::string patterns;
  for (size_t index = 0; index < kFills.size(); ++index) {
    const Fill& fill = kFills.at(index);
    patterns +=
        fmt::format(R"(<pattern id="fill{}" width="6" height="6" patternUnits="userSpaceOnUse")"
                    R"svg( patternTransform="scale(1.3)">)svg"
                    R"(<path d="M-1-1h8v8h-8z" fill="{}"/><path d="{}" fill="none" stroke="{}" stroke-width=".8"/>)"
                    "</pattern>",
                    index, fill.colour, fill.pattern, fill.ink);
  }
  return fmt::format(R"(<svg class="fills" width="0" height="0" aria-hidden="true"><defs>{}</defs></svg>)", patterns);
}

std::string fill_key(size_t fill) {
  return fmt::format(R"(<svg width="18" height="12" aria-hidden="true">{})"
                     R"(<path d="M0 0h18v12h-18z" fill="none" stroke="#566170"/></svg>)",
                     filled("M0 0h18v12h-18z", fill));
}

std::string series_key(size_t series) {
  return fmt::format(
      R"(<svg width="24" height="12" aria-hidden="true"><path d="M0 6h24" stroke="{}" stroke-width="1.5"/>)"
      "{}</svg>",
      series_of(series).colour, marker_at({12, 6}, series, ""));
}

void Canvas::text(Point at, std::string_view words, Anchor anchor) {
  body_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", at.x, at.y,
                       kAnchors.at(static_cast<size_t>(anchor)), escape_html(words));
}

void Canvas::label(Point at, std::string_view words, Anchor anchor) {
  body_ += fmt::format(R"(<text class="label" x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", at.x, at.y,
                       kAnchors.at(static_cast<size_t>(anchor)), escape_html(words));
}

void Canvas::upright_text(Point middle, std::string_view words) {
  body_ += fmt::format(R"svg(<text transform="translate({:.1f} {:.1f}) rotate(-90)" text-anchor="middle">{}</text>)svg",
                       middle.x, middle.y, escape_html(words));
}

void Canvas::line(Point from, Point to, Stroke stroke) {
  constexpr auto kStrokes = std::to_array({R"(stroke="#e6eaef")", R"(stroke="#8a94a1")", R"(stroke="#1b2430")",
                                           R"(stroke="#1b2430" stroke-width="1.5" stroke-dasharray="5 3")"});
  body_ += fmt::format(R"(<path d="{}" {}/>)", path_through({from, to}), kStrokes.at(static_cast<size_t>(stroke)));
}

void Canvas::boxes(const std::vector<Box>& each, size_t fill) {
  std::string path;
  for (const Box& box : each)
    path += fmt::format("M{0:.2f} {1:.0f}H{2:.2f}V{3:.0f}H{0:.2f}z", box.left, box.top, box.right, box.bottom);
  if (!path.empty()) body_ += filled(path, fill);
}

void Canvas::area(const std::vector<Point>& outline, size_t fill) {
  body_ += filled(path_through(outline) + "z", fill);
}

void Canvas::curve(const std::vector<Point>& points, size_t series) {
  if (points.size() < 2) return;
  body_ += fmt::format(R"(<path d="{}" fill="none" stroke="{}" stroke-width="1.5" stroke-linejoin="round"/>)",
                       path_through(points), series_of(series).colour);
}

void Canvas::marker(Point at, size_t series, std::string_view tooltip) { body_ += marker_at(at, series, tooltip); }

void Canvas::ring(Point at) {
  body_ += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="8" fill="none" stroke="#1b2430" stroke-width="1.5"/>)",
                       at.x, at.y);
}

std::string Canvas::finish(std::string_view description) const {
  return fmt::format(R"(<svg viewBox="0 0 {:.0f} {:.0f}" role="img" aria-label="{}">{}</svg>)", width_, height_,
                     escape_html(description), body_);
}

double Axis::share(double value) const {
  return is_logarithmic ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low);
}

Axis linear_axis(std::string title, double low, double high, int most_ticks) {
  constexpr double kLeastSpan = 1e-9;
  if (high - low <= kLeastSpan * std::abs(high)) high = low + std::max(1.0, std::abs(low));
  const double least_step = (high - low) / most_ticks;
  const double decade = std::pow(10.0, std::floor(std::log10(least_step)));
  double step = 10 * decade;
  for (const double factor : {5, 2, 1}) step = factor * decade >= least_step ? factor * decade : step;
  Axis axis{std::move(title), low, high};
  for (int64_t count = std::llround(std::ceil(low / step)); static_cast<double>(count) * step <= high; ++count)
    axis.ticks.push_back(static_cast<double>(count) * step);
  return axis;
}

Axis logarithmic_axis(std::string title, double low, double high) {
  constexpr size_t kMostTicks = 7;
  // Wide enough for two ticks, and for a marker at either end.
  const double margin = std::max(std::pow(high / low, 0.08), std::sqrt(5.1 * low / high));
  Axis axis{std::move(title), low / margin, high * margin, true};
  for (const std::vector<double>& factors : {std::vector<double>{1, 2, 5}, {1, 3}, {1}}) {
    axis.ticks.clear();
    for (auto power = std::lround(std::floor(std::log10(axis.low))); std::pow(10.0, power) <= axis.high; ++power) {
      for (const double factor : factors) {
        const double tick = factor * std::pow(10.0, power);
        if (tick >= axis.low && tick <= axis.high) axis.ticks.push_back(tick);
      }
    }
    if (axis.ticks.size() <= kMostTicks) break;
  }
  return axis;
}

Plot::Plot(double width, double height, Axis x, Axis y, double left_margin)
    : Canvas(width, height), x_(std::move(x)), y_(std::move(y)), frame_{left_margin, 10, width - 14, height - 38} {
  for (const double tick : y_.ticks) {
    const double level = at(x_.low, tick).y;
    line({frame_.left, level}, {frame_.right, level}, Stroke::grid);
    text({frame_.left - 5, level + 4}, tick_label(y_, tick), Anchor::end);
  }
  for (const double tick : x_.ticks) {
    const double place = at(tick, y_.low).x;
    line({place, frame_.top}, {place, frame_.bottom}, Stroke::grid);
    text({place, frame_.bottom + 16}, tick_label(x_, tick), Anchor::middle);
  }
  line({frame_.left, frame_.bottom}, {frame_.right, frame_.bottom}, Stroke::axis);
  text({(frame_.left + frame_.right) / 2, height - 5}, x_.title, Anchor::middle);
  if (!y_.title.empty()) upright_text({10, (frame_.top + frame_.bottom) / 2}, y_.title);
}

Point Plot::at(double x, double y) const {
  return {std::lerp(frame_.left, frame_.right, x_.share(x)), std::lerp(frame_.bottom, frame_.top, y_.share(y))};
}

}  // namespace headroom::report
