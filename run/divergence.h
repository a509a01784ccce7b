// Tells a run that has diverged from one that is noisy. The losses of two updates cannot be compared, since their
// samples differ. So the same few training samples, the probe, are evaluated before the first update and after the
// last.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "run/checkpoints/progress.h"

namespace headroom {

inline constexpr size_t kProbeSequences = 16;
// A rise of one nat nearly triples the perplexity, on samples that the model has been trained on.
inline constexpr double kDivergedRise = 1;
// Where single samples' losses spread by a whole nat, their running average over this many spreads by a tenth of one.
inline constexpr int64_t kAveragedSequences = 64;

inline void add_to_trend(LossTrend& trend, double loss, int64_t sequences) {
  trend.sequences += sequences;
  const double share =
      static_cast<double>(sequences) / static_cast<double>(std::min(trend.sequences, kAveragedSequences));
  trend.average_loss += std::min(1.0, share) * (loss - trend.average_loss);
  if (trend.sequences >= kAveragedSequences)
    trend.lowest_average_loss = std::min(trend.lowest_average_loss.value_or(INFINITY), trend.average_loss);
}

// Returns the loss that the run has fallen back from, if it has. A run that learnt and then blew up may still end below
// its start, so its lowest average counts too. That holds only for shuffled data, where every stretch is equally hard.
inline std::optional<double> loss_diverged_from(const LossTrend& trend, double probe_loss, bool is_shuffled) {
  if (trend.first_probe_loss && probe_loss > *trend.first_probe_loss + kDivergedRise) return trend.first_probe_loss;
  const std::optional<double>& lowest = trend.lowest_average_loss;
  if (is_shuffled && lowest && std::min(probe_loss, trend.average_loss) > *lowest + kDivergedRise) return lowest;
  return std::nullopt;
}

}  // namespace headroom
