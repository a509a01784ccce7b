#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "run/launch/run_spec.h"

namespace headroom {

// As transformers' schedules give it for the update that follows `finished_steps`.
inline double learning_rate(const Hyperparameters& values, int64_t finished_steps) {
  const auto share = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
  };
  if (finished_steps < values.warmup_steps) return values.lr * share(finished_steps, values.warmup_steps);
  const double progress = share(finished_steps - values.warmup_steps, values.steps - values.warmup_steps);
  if (values.lr_schedule == LrSchedule::linear) return values.lr * (1 - progress);
  if (values.lr_schedule == LrSchedule::cosine) return values.lr * (1 + std::cos(std::numbers::pi * progress)) / 2;
  return values.lr;
}

}  // namespace headroom
