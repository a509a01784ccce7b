// Runs plain loops with the widest vectors that the processor has, on the rank's threads. Each piece of work has one
// thread, and no result depends on which.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "runtime/kernels/cpu/cpu_kernels.h"
#include "support/half.h"

namespace headroom::cpu {

// Floats in a vector.
template <int kCount>
using Width = std::integral_constant<int, kCount>;

#ifdef __x86_64__
// Flattening compiles the body, and all that it calls, once more for these instructions.
template <typename Body>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma"), gnu::flatten]] void with_avx512(const Body& body,
                                                                                              int64_t piece) {
  body(piece, Width<16>());
}

template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(const Body& body, int64_t piece) {
  body(piece, Width<8>());
}
#endif

// Calls body(piece, Width).
template <typename Body>
void for_each_piece(int64_t pieces, const Body& body) {
  [[maybe_unused]] const Level chosen = level();
#pragma omp parallel for schedule(dynamic) if (pieces > 1)
  for (int64_t piece = 0; piece < pieces; ++piece) {
#ifdef __x86_64__
    if (chosen == Level::avx2) {
      with_avx2(body, piece);
      continue;
    }
    if (chosen == Level::avx512) {
      with_avx512(body, piece);
      continue;
    }
#endif
    body(piece, Width<4>());
  }
}

// Enough to be worth handing to a thread.
inline constexpr int64_t kPieceElements = 32'768;

// Calls body(first, end).
template <typename Body>
void for_each_range(int64_t count, int64_t piece_size, const Body& body) {
  for_each_piece((count + piece_size - 1) / piece_size, [&](int64_t piece, auto /*width*/) {
    body(piece * piece_size, std::min(count, (piece + 1) * piece_size));
  });
}

template <typename Body>
void for_each_row(Shape shape, const Body& body) {
  for_each_range(shape.rows, 1 + (kPieceElements / shape.columns), [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) body(row);
  });
}

// Calls body with a zero of that type.
template <typename Body>
void with_type(DType dtype, const Body& body) {
  if (dtype == DType::bf16) {
    body(Bf16{});
  } else if (dtype == DType::fp16) {
    body(Fp16{});
  } else {
    body(0.0F);
  }
}

// Within two units of the last place. It is 0 below -87, stops growing at 88, and passes NaN on.
inline float exponential(float power) {
  const float held = power > 88 ? 88 : power;
  // Adding 1.5 x 2^23 rounds to a whole number, which is then in the sum's low bits.
  const float shifted = (held * std::numbers::log2e_v<float>)+0x1.8p23F;
  const float doublings = shifted - 0x1.8p23F;
  // ln 2 in two parts, the first short enough for an exact product.
  const float rest = (held - (doublings * (355.0F / 512))) + (doublings * 2.12194440e-4F);
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = (series * rest) + term;
  const auto scale = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127U) << 23U);
  return power < -87 ? 0 : series * scale;
}

// Replaces each value by exp(value - the largest), and returns the largest and the sum.
inline std::pair<float, float> exponentiate(float* values, int64_t count) {
  float largest = values[0];
#pragma omp simd reduction(max : largest)
  for (int64_t index = 0; index < count; ++index) largest = values[index] > largest ? values[index] : largest;
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t index = 0; index < count; ++index) {
    values[index] = exponential(values[index] - largest);
    sum += values[index];
  }
  return {largest, sum};
}

}  // namespace headroom::cpu
