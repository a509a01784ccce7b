#include "models/hub/retries.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "support/console.h"
#include "support/names.h"
#include "support/units.h"

namespace headroom {
namespace {

constexpr int kMostRetries = 5;
constexpr int64_t kLongestBackOffSeconds = 8;
// The Hub counts requests in windows of five minutes. A wait of more than two windows is left to the user.
constexpr int64_t kLongestAskedWaitSeconds = 600;
constexpr std::array<int64_t, 7> kPassingStatuses = {0, 408, 429, 500, 502, 503, 504};

}  // namespace

std::optional<int64_t> asked_wait_seconds(const HttpResponse& response) {
  if (const auto seconds = parse_number<int64_t>(response.header("retry-after"), 0, INT32_MAX)) return seconds;
  if (response.status != 429) return std::nullopt;
  // It reads "api";r=0;t=55, where t is the time until the window ends.
  const std::string limit = response.header("ratelimit");
  for (const std::string_view part : split(std::string_view(limit).substr(0, limit.find(',')), ';')) {
    if (part.starts_with("t=")) return parse_number<int64_t>(part.substr(2), 0, INT32_MAX);
  }
  return std::nullopt;
}

bool Retries::wait_after(const HttpResponse& response) {
  // A machine without a network is told so at once. One that has reached the Hub before may have lost it for a moment.
  static std::atomic<bool> has_reached_hub = false;
  if (!response.is_unreachable) has_reached_hub = true;
  if (!has_reached_hub || std::ranges::count(kPassingStatuses, response.status) == 0 || retries_ == kMostRetries)
    return false;
  const int64_t seconds =
      asked_wait_seconds(response).value_or(std::min(int64_t{1} << retries_, kLongestBackOffSeconds));
  if (seconds > kLongestAskedWaitSeconds) return false;
  ++retries_;
  const std::string cause = response.status == 429 ? "The Hub is limiting requests"
                            : response.status == 0 ? fmt::format("The transfer failed ({})", response.failure)
                                                   : fmt::format("The Hub answered HTTP {}", response.status);
  note(fmt::format("{}; trying again in {} s", cause, seconds));
  std::this_thread::sleep_for(std::chrono::seconds(seconds));
  return true;
}

}  // namespace headroom
