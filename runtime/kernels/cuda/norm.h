// RMS norm, and layer norm, which first subtracts the mean. A block takes a row at a time. It reads the row from memory
// once, and after that from the cache.
#pragma once

#include "runtime/kernels/cuda/packs.h"
#include "runtime/kernels/cuda/reduce.h"

namespace headroom::cuda {

template <typename Value>
struct NormForward {
  int64_t rows = 0;
  int64_t columns = 0;
  const Value* input = nullptr;
  const Value* weight = nullptr;
  const Value* bias = nullptr;  // It may be null.
  float epsilon = 0;
  Value* output = nullptr;
  float* inverse_deviations = nullptr;
  float* means = nullptr;  // It is null for RMS norm.
  // If this is not null, the input is first added to it, and that sum is what is normalised.
  Value* residual = nullptr;

  Grid grid() const { return {rows, threads_for_row(columns), true}; }

  void run() const {
    const int64_t row = block_index();
    const Value* values = input + (row * columns);
    if (residual != nullptr) {
      // Each thread reads back only what it wrote itself, so this needs no barrier.
      Value* const sums = residual + (row * columns);
      for_own_packs(columns,
                    [&](int64_t column, int64_t left) { add_to(sums + column, left, load(values + column, left)); });
      values = sums;
    }
    const float mean = means == nullptr ? 0 : mean_of(values, 0, [](float value) { return value; });
    const float variance = mean_of(values, mean, [](float value) { return value * value; });
    const float inverse_deviation = 1 / sqrtf(variance + epsilon);
    if (thread_index() == 0) inverse_deviations[row] = inverse_deviation;
    if (thread_index() == 0 && means != nullptr) means[row] = mean;

    for_own_packs(columns, [&](int64_t column, int64_t left) {
      Pack pack = load(values + column, left);
      const Pack weights = load(weight + column, left);
      const Pack biases = bias == nullptr ? Pack{} : load(bias + column, left);
      for (int index = 0; index < kPackElements; ++index)
        pack.at[index] = ((pack.at[index] - mean) * inverse_deviation * weights.at[index]) + biases.at[index];
      store(output + (row * columns) + column, left, pack);
    });
  }

  template <typename Term>
  float mean_of(const Value* values, float centre, Term term) const {
    float sum = 0;
    for_own_packs(columns, [&](int64_t column, int64_t left) {
      for (const float value : load(values + column, left, centre).at) sum += term(value - centre);
    });
    return block_sum(sum) / static_cast<float>(columns);
  }
};

// Atomic adds would sum the parameters' gradients in another order on each run. So each block sums its own rows into
// its own row of partial sums, and ColumnSums adds those up.
inline constexpr int64_t kNormRowsPerBlock = 32;

template <typename Value>
struct NormBackward {
  int64_t rows = 0;
  int64_t columns = 0;
  const Value* input = nullptr;
  const Value* weight = nullptr;
  const float* inverse_deviations = nullptr;
  const float* means = nullptr;  // It is null for RMS norm.
  const Value* gradient = nullptr;
  Value* input_gradient = nullptr;
  bool adds = false;  // The input's gradient already holds that of the residual path.
  // These have a row for each block, and may be null.
  float* weight_sums = nullptr;
  float* bias_sums = nullptr;

  Grid grid() const { return {pieces_of(rows, kNormRowsPerBlock), threads_for_row(columns), true}; }

  void run() const {
    for (int64_t row = block_index(); row < rows; row += block_count()) run_row(row);
  }

  void run_row(int64_t row) const {
    const int64_t start = row * columns;
    const float mean = means == nullptr ? 0 : means[row];
    const float inverse_deviation = inverse_deviations[row];
    const auto normalised = [&](int64_t column, int64_t left) {
      Pack pack = load(input + start + column, left, mean);
      for (float& value : pack.at) value = (value - mean) * inverse_deviation;
      return pack;
    };

    float sum = 0;
    float dot = 0;
    for_own_packs(columns, [&](int64_t column, int64_t left) {
      const Pack gradients = load(gradient + start + column, left);
      const Pack weights = load(weight + column, left);
      Pack products = normalised(column, left);
      for (int index = 0; index < kPackElements; ++index) {
        products.at[index] *= gradients.at[index];
        sum += gradients.at[index] * weights.at[index];
        dot += products.at[index] * weights.at[index];
      }
      add_to_own_sums(weight_sums, row, column, products);
      add_to_own_sums(bias_sums, row, column, gradients);
    });
    const float mean_gradient = means == nullptr ? 0 : block_sum(sum) / static_cast<float>(columns);
    const float mean_dot = block_sum(dot) / static_cast<float>(columns);

    for_own_packs(columns, [&](int64_t column, int64_t left) {
      const Pack gradients = load(gradient + start + column, left);
      const Pack weights = load(weight + column, left);
      Pack pack = normalised(column, left);
      for (int index = 0; index < kPackElements; ++index)
        pack.at[index] = inverse_deviation *
                         ((gradients.at[index] * weights.at[index]) - mean_gradient - (pack.at[index] * mean_dot));
      adds ? add_to(input_gradient + start + column, left, pack) : store(input_gradient + start + column, left, pack);
    });
  }

  void add_to_own_sums(float* sums, int64_t row, int64_t column, const Pack& pack) const {
    if (sums == nullptr) return;
    float* const own = sums + (block_index() * columns) + column;
    row == block_index() ? store(own, columns - column, pack) : add_to(own, columns - column, pack);
  }
};

// Adds each column's sum to `totals`.
struct ColumnSums {
  int64_t rows = 0;
  int64_t columns = 0;
  const float* values = nullptr;
  float* totals = nullptr;

  Grid grid() const { return {pieces_of(columns, kWarpThreads), kWarpThreads}; }

  void run() const {
    const int64_t column = (block_index() * thread_count()) + thread_index();
    if (column >= columns) return;
    float sum = 0;
    for (int64_t row = 0; row < rows; ++row) sum += values[(row * columns) + column];
    totals[column] += sum;
  }
};

}  // namespace headroom::cuda
