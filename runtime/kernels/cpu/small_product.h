// The product of matrices that are already in the cache, with a tile of the result held in registers.
#pragma once

#include <array>
#include <cstring>

#include "runtime/kernels/cpu/vectors.h"

namespace headroom::cpu {

inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileColumns = 64;

struct Matrix {
  float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  float* at(int64_t row, int64_t column = 0) const { return data + (row * row_stride) + (column * column_stride); }
  Matrix from(int64_t row, int64_t column = 0) const { return {at(row, column), row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

template <int kWidth>
struct VectorOf {
  using Type [[gnu::vector_size(4 * kWidth), gnu::aligned(4), gnu::may_alias]] = float;
};

// Six rows of four vectors fill AVX-512's 32 registers, and six of two the others' 16.
template <int kWidth, int kVectors>
void multiply_tile(const Matrix& result, const Matrix& left, const Matrix& right, int64_t depth, bool adds) {
  using Vector = VectorOf<kWidth>::Type;
  Vector sums[kTileRows][kVectors] = {};  // NOLINT(modernize-avoid-c-arrays): std::array drops the type's attributes
  for (int64_t inner = 0; inner < depth; ++inner) {
    const auto* const factors = reinterpret_cast<const Vector*>(right.at(inner));
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      const float factor = *left.at(row, inner);
#pragma GCC unroll 4
      for (int part = 0; part < kVectors; ++part) sums[row][part] += factor * factors[part];
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    auto* const targets = reinterpret_cast<Vector*>(result.at(row));
#pragma GCC unroll 4
    for (int part = 0; part < kVectors; ++part)
      targets[part] = adds ? targets[part] + sums[row][part] : sums[row][part];
  }
}

// The result is rounded up to whole tiles, for which all three must have room. Only `left` may be transposed.
template <int kWidth>
void multiply(Width<kWidth> /*width*/, Shape shape, const Matrix& result, const Matrix& left, const Matrix& right,
              int64_t depth, bool adds) {
  constexpr int kVectors = kWidth == 16 ? 4 : 2;
  for (int64_t column = 0; column < shape.columns; column += int64_t{kWidth} * kVectors) {
    for (int64_t row = 0; row < shape.rows; row += kTileRows)
      multiply_tile<kWidth, kVectors>(result.from(row, column), left.from(row), right.from(0, column), depth, adds);
  }
}

}  // namespace headroom::cpu
