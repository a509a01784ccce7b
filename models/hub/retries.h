#pragma once

#include <optional>

#include "models/hub/http.h"

namespace headroom {

// How long the Hub asks to be left alone, by `Retry-After` or `RateLimit`.
std::optional<int64_t> asked_wait_seconds(const HttpResponse& response);

// Decides whether one request is tried again. The statuses, the count and the waits are huggingface_hub's.
class Retries {
 public:
  // Says why and waits before it returns true. False is for a success, a lasting failure, or too many tries.
  bool wait_after(const HttpResponse& response);
  // Call this when a try has made progress, so that a long download survives any number of cuts.
  void reset() { retries_ = 0; }

 private:
  int retries_ = 0;
};

}  // namespace headroom
