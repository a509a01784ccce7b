#include "run/divergence.h"

#include <gtest/gtest.h>

#include <random>

namespace headroom {
namespace {

// Single samples' losses lie evenly within 1.5 nats of the mean that `mean_at` gives.
LossTrend trend_of(uint64_t seed, int64_t updates, int64_t batch, double (*mean_at)(double)) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> noise(-1.5, 1.5);
  LossTrend trend{.first_probe_loss = mean_at(0)};
  for (int64_t update = 0; update < updates; ++update) {
    double loss = mean_at(static_cast<double>(update) / static_cast<double>(updates));
    for (int64_t sample = 0; sample < batch; ++sample) loss += noise(random) / static_cast<double>(batch);
    add_to_trend(trend, loss, batch);
  }
  return trend;
}

TEST(Divergence, NoiseIsNoFailureEvenWhereNothingIsLearnt) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const LossTrend trend =
        trend_of(seed, 3 + (10 * static_cast<int64_t>(seed)), int64_t{1} << (seed % 4), [](double) { return 3.0; });
    EXPECT_FALSE(loss_diverged_from(trend, /*probe_loss=*/3.3, /*is_shuffled=*/true)) << seed;
  }
}

TEST(Divergence, ARunThatLearntAndThenBlewUpFailsThoughItEndsBelowItsStart) {
  const LossTrend trend =
      trend_of(0, 1000, 4, [](double share) { return share > 0.8 ? 7 : std::max(2.0, 10 - (40 * share)); });
  EXPECT_NEAR(loss_diverged_from(trend, 7, /*is_shuffled=*/true).value_or(0), 2, 0.4);
  // Data in the file's order may simply get harder.
  EXPECT_FALSE(loss_diverged_from(trend, 7, /*is_shuffled=*/false));
}

}  // namespace
}  // namespace headroom
