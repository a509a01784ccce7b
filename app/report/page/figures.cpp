#include "app/report/page/figures.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "support/units.h"

namespace headroom::report {
namespace {

std::string with_decimals(double value, int least, int most) {
  std::string text = fmt::format("{:.{}f}", value, most);
  for (int decimals = most; decimals > least && text.back() == '0'; --decimals) text.pop_back();
  if (text.back() == '.') text.pop_back();
  const size_t sign = value < 0 ? 1 : 0;
  for (size_t end = std::min(text.find('.'), text.size()); end > 3 + sign; end -= 3) text.insert(end - 3, 1, ',');
  return text;
}

std::string with_digits(double value, int digits) {
  if (value == 0) return "0";
  const int decimals = digits - 1 - static_cast<int>(std::floor(std::log10(std::abs(value))));
  const double unit = std::pow(10.0, -decimals);
  return with_decimals(std::round(value / unit) * unit, 0, std::max(0, decimals));
}

// Predictions are not good to a third digit where the first two are small change.
std::string short_figure(double value) { return with_digits(value, value < 100 ? 2 : 3); }

std::pair<double, std::string_view> unit_of(double seconds) {
  if (seconds < 90) return {1, "s"};
  if (seconds < 1.5 * kHourSeconds) return {60, "min"};
  if (seconds < 2 * kDaySeconds) return {kHourSeconds, "h"};
  return seconds < 2 * kYearSeconds ? std::pair(kDaySeconds, "days") : std::pair(kYearSeconds, "years");
}

std::string money_figure(double amount) {
  return amount >= 0.1 && amount < 10 ? with_decimals(amount, 2, 2) : short_figure(amount);
}

// A sign goes before the number, and a code such as CHF after it.
std::string with_currency(const std::string& number, std::string_view currency) {
  const bool is_code = !currency.empty() && std::isalpha(static_cast<unsigned char>(currency.back())) != 0;
  return is_code ? fmt::format("{} {}", number, currency) : fmt::format("{}{}", currency, number);
}

}  // namespace

std::string format_exact(double value) { return with_decimals(value, 0, 6); }

std::string format_figure(double value) { return with_digits(value, 3); }

std::string format_percent(double share) {
  return share > 0 && share < 0.005 ? "<1%" : with_decimals(100 * share, 0, 0) + "%";
}

std::string format_gib(int64_t bytes) {
  return bytes < kGiB ? format_bytes(bytes) : with_decimals(static_cast<double>(bytes) / kGiB, 1, 1) + " GiB";
}

std::string format_time(double seconds) {
  const auto [unit_seconds, unit] = unit_of(seconds);
  return fmt::format("{} {}", short_figure(seconds / unit_seconds), unit);
}

std::string format_money(double amount, std::string_view currency) {
  return with_currency(money_figure(amount), currency);
}

std::string format_price(double amount, std::string_view currency) {
  return with_currency(with_decimals(amount, amount >= 10 && amount == std::floor(amount) ? 0 : 2, 6), currency);
}

std::string format_figures(const Range& range) {
  return fmt::format("{}–{}", short_figure(range.low), short_figure(range.high));
}

std::string format_times(const Range& seconds) {
  const auto [unit_seconds, unit] = unit_of(seconds.expected);
  return fmt::format("{} {}", format_figures(seconds.times(1 / unit_seconds)), unit);
}

std::string format_amounts(const Range& amount, std::string_view currency) {
  return with_currency(fmt::format("{}–{}", money_figure(amount.low), money_figure(amount.high)), currency);
}

}  // namespace headroom::report
