// Charts as inline SVG. Areas differ in pattern and lines in marker, so that none needs its colour.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace headroom::report {

struct Point {
  double x = 0;
  double y = 0;
};

// Areas take a fill's number, and lines a series' number. Both repeat after the last.
inline constexpr size_t kColouredFills = 10;
inline constexpr size_t kGreyFill = kColouredFills;
inline constexpr size_t kEmptyFill = kColouredFills + 1;

// Goes once into a page that has charts.
std::string fill_definitions();
std::string fill_key(size_t fill);
std::string series_key(size_t series);

enum class Anchor : uint8_t { start, middle, end };
enum class Stroke : uint8_t { grid, axis, solid, limit };

struct Box {
  double left = 0;
  double top = 0;
  double right = 0;
  double bottom = 0;
};

// In pixels, from the top left.
class Canvas {
 public:
  Canvas(double width, double height) : width_(width), height_(height) {}

  void text(Point at, std::string_view words, Anchor anchor = Anchor::start);
  void label(Point at, std::string_view words, Anchor anchor = Anchor::start);  // bold, and legible over anything
  void upright_text(Point middle, std::string_view words);
  void line(Point from, Point to, Stroke stroke);
  void boxes(const std::vector<Box>& each, size_t fill);
  void area(const std::vector<Point>& outline, size_t fill);
  void curve(const std::vector<Point>& points, size_t series);
  void marker(Point at, size_t series, std::string_view tooltip);
  void ring(Point at);

  std::string finish(std::string_view description) const;

 private:
  double width_;
  double height_;
  std::string body_;
};

struct Axis {
  std::string title;
  double low = 0;
  double high = 1;
  bool is_logarithmic = false;
  std::vector<double> ticks;
  std::function<std::string(double)> format;  // Where it is empty, figures are written short.

  double share(double value) const;
};

// Each holds the values from `low` to `high`, and has round ticks.
Axis linear_axis(std::string title, double low, double high, int most_ticks);
Axis logarithmic_axis(std::string title, double low, double high);

// A canvas with two axes drawn on it.
class Plot : public Canvas {
 public:
  Plot(double width, double height, Axis x, Axis y, double left_margin = 52);

  Point at(double x, double y) const;
  const Box& frame() const { return frame_; }

 private:
  Axis x_;
  Axis y_;
  Box frame_;
};

}  // namespace headroom::report
