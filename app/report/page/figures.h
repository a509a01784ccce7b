// Numbers as people read them on a page.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace headroom::report {

inline constexpr double kHourSeconds = 3600;
inline constexpr double kDaySeconds = 24 * kHourSeconds;
inline constexpr double kYearSeconds = 365 * kDaySeconds;

// A prediction, and how far the error that has been measured takes it.
struct Range {
  double expected = 0;
  double low = 0;
  double high = 0;

  Range times(double factor) const { return {expected * factor, low * factor, high * factor}; }
};

std::string format_exact(double value);   // 12,345.5
std::string format_figure(double value);  // 12,300: three significant digits
std::string format_percent(double share);
std::string format_gib(int64_t bytes);  // 14.2 GiB; smaller sizes in their own unit
std::string format_time(double seconds);
std::string format_money(double amount, std::string_view currency);
// The user gave this price, so it is not rounded.
std::string format_price(double amount, std::string_view currency);

// The low and the high end: 1.8–3.1 days.
std::string format_figures(const Range& range);
std::string format_times(const Range& seconds);
std::string format_amounts(const Range& amount, std::string_view currency);

}  // namespace headroom::report
