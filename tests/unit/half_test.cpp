#include "support/half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace headroom {
namespace {

// Every finite value, and the points between it and the next.
template <typename Value>
void check_rounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const auto low = static_cast<Value>(bits);
    const auto high = static_cast<Value>(bits + 1);
    const float step =
        bits + 1 < infinity ? widen(high) - widen(low) : widen(low) - widen(static_cast<Value>(bits - 1));
    const float tie = widen(low) + (step / 2);
    ASSERT_EQ(narrow<Value>(widen(low)), low);
    ASSERT_EQ(narrow<Value>(-widen(low)), static_cast<Value>(bits | 0x8000U));
    ASSERT_EQ(narrow<Value>(std::nextafter(tie, 0.0F)), low);
    ASSERT_EQ(narrow<Value>(tie), bits % 2 == 0 ? low : high);
    ASSERT_EQ(narrow<Value>(std::nextafter(tie, INFINITY)), high);
  }
  EXPECT_EQ(widen(narrow<Value>(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(widen(narrow<Value>(NAN))));
}

TEST(Half, RoundsToNearestWithTiesToEven) {
  check_rounding<Bf16>(0x7F80);
  check_rounding<Fp16>(0x7C00);
  EXPECT_EQ(widen(Fp16{0x0001}), 0x1p-24F);
  EXPECT_EQ(widen(Fp16{0x7BFF}), 65504);
  EXPECT_EQ(widen(Bf16{0xC049}), -3.140625F);
}

template <typename Value>
void check_stochastic_rounding() {
  for (const float value : {1.0001F, -0.02003F, 3.0F, 1e-3F}) {
    constexpr uint32_t kDraws = 1U << 16U;
    double sum = 0;
    for (uint32_t draw = 0; draw < kDraws; ++draw) sum += widen(narrow_stochastically<Value>(value, draw << 16U));
    EXPECT_EQ(static_cast<float>(sum / kDraws), value);
  }
  EXPECT_TRUE(std::isnan(widen(narrow_stochastically<Value>(std::bit_cast<float>(0x7FFFFFFF), UINT32_MAX))));
  EXPECT_TRUE(std::isinf(widen(narrow_stochastically<Value>(INFINITY, UINT32_MAX))));
}

TEST(Half, StochasticRoundingIsExactOnAverageAndKeepsNan) {
  check_stochastic_rounding<Bf16>();
  check_stochastic_rounding<Fp16>();
}

}  // namespace
}  // namespace headroom
