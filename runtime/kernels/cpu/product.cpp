// Each piece of work is one block of the result. Its factors are copied to fp32 a slab at a time, which costs 16-bit
// ones nothing more.
#include <vector>

#include "runtime/kernels/cpu/small_product.h"
#include "support/units.h"

namespace headroom::cpu {
namespace {

// Large enough that copying is a twentieth of the work, and together about the size of a core's cache.
constexpr int64_t kBlockRows = 88 * kTileRows;
constexpr int64_t kBlockColumns = 6 * kTileColumns;
constexpr int64_t kSlabDepth = 256;
constexpr int64_t kSkew = 16;  // keeps rows off the same sets of the cache

// As a BLAS has, outside the device's memory.
struct alignas(64) Room {
  std::array<float, kBlockRows*(kBlockColumns + kSkew)> sums;
  std::array<float, (kBlockRows + kSkew) * (kSlabDepth + kSkew)> left;
  std::array<float, kSlabDepth * kTileColumns> right;
};

Room& own_room() {
  thread_local std::vector<Room> room(1);
  return room.front();
}

Strided part_of(const Strided& matrix, int64_t row, int64_t column) {
  const int64_t elements = (row * matrix.row_stride) + (column * matrix.column_stride);
  return {{matrix.values.as<std::byte>() + (elements * bytes_of(matrix.values.dtype)), matrix.values.dtype},
          matrix.row_stride,
          matrix.column_stride};
}

template <typename Value>
void copy_in(const Matrix target, const Value* source, int64_t row_stride, int64_t column_stride, Shape shape) {
  if (column_stride == 1) {
    for (int64_t row = 0; row < shape.rows; ++row) {
#pragma omp simd
      for (int64_t column = 0; column < shape.columns; ++column)
        target.at(row)[column] = widen(source[(row * row_stride) + column]);
    }
    return;
  }
  std::array<float, kSlabDepth> line;  // so that the conversion at least is in vectors
  for (int64_t column = 0; column < shape.columns; ++column) {
    for (int64_t row = 0; row < shape.rows; ++row)
      line[static_cast<size_t>(row)] = widen(source[(column * column_stride) + row]);
    for (int64_t row = 0; row < shape.rows; ++row) target.at(row)[column] = line[static_cast<size_t>(row)];
  }
}

void copy_in(const Matrix& target, const Strided& source, Shape shape) {
  with_type(source.values.dtype, [&]<typename Value>(Value /*zero*/) {
    copy_in(target, source.values.as<Value>(), source.row_stride, source.column_stride, shape);
  });
}

// In the order in which it lies in memory.
Matrix copy_left(float* room, const Strided& left, Shape shape) {
  if (left.column_stride == 1) {
    const Matrix copy{room, kSlabDepth + kSkew};
    copy_in(copy, left, shape);
    return copy;
  }
  const Matrix copy{room, kBlockRows + kSkew};
  copy_in(copy, {left.values, left.column_stride, left.row_stride}, {shape.columns, shape.rows});
  return copy.transposed();
}

// Past the block's edges, whole tiles work on what the room held before, and those results are dropped.
template <typename Vectors>
void multiply_block(Vectors vectors, Shape shape, int64_t depth, const Strided& result, const Strided& left,
                    const Strided& right, bool adds) {
  Room& room = own_room();
  const Matrix sums{room.sums.data(), kBlockColumns + kSkew};
  const Matrix panel{room.right.data(), kTileColumns};
  const int64_t slab = ceil_div(depth, ceil_div(depth, kSlabDepth));
  for (int64_t inner = 0; inner < depth; inner += slab) {
    const int64_t count = std::min(slab, depth - inner);
    const Matrix factors = copy_left(room.left.data(), part_of(left, 0, inner), {shape.rows, count});
    for (int64_t column = 0; column < shape.columns; column += kTileColumns) {
      const int64_t columns = std::min(kTileColumns, shape.columns - column);
      copy_in(panel, part_of(right, inner, column), {count, columns});
      multiply(vectors, {shape.rows, columns}, sums.from(0, column), factors, panel, count, inner > 0);
    }
  }
  with_type(result.values.dtype, [&]<typename Value>(Value /*zero*/) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      Value* const target = result.values.as<Value>() + (row * result.row_stride);
      const float* const source = sums.at(row);
      for (int64_t column = 0; column < shape.columns; ++column)
        target[column] = narrow<Value>(adds ? widen(target[column]) + source[column] : source[column]);
    }
  });
}

}  // namespace

bool outruns_blas() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && level() == Level::avx512;
#else
  return false;
#endif
}

void multiply(Shape shape, int64_t depth, const Strided& result, const Strided& left, const Strided& right, bool adds) {
  const int64_t columns = round_up(ceil_div(shape.columns, ceil_div(shape.columns, kBlockColumns)), kTileColumns);
  const int64_t across = ceil_div(shape.columns, columns);
  // Where pieces are few, each thread should get as many.
  int64_t down = ceil_div(shape.rows, kBlockRows);
  while (down * across < int64_t{8} * threads() && (down * across) % threads() != 0) ++down;
  const int64_t rows = round_up(ceil_div(shape.rows, down), kTileRows);
  down = ceil_div(shape.rows, rows);
  for_each_piece(down * across, [&](int64_t piece, auto vectors) {
    const int64_t row = piece % down * rows;
    const int64_t column = piece / down * columns;
    multiply_block(vectors, {std::min(rows, shape.rows - row), std::min(columns, shape.columns - column)}, depth,
                   part_of(result, row, column), part_of(left, row, 0), part_of(right, 0, column), adds);
  });
}

}  // namespace headroom::cpu
