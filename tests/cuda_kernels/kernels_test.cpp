// Each kernel against its formula in float64. Every array is a heap block of exactly its size, so that ASan sees any
// index past an end. Gradients are checked against central differences, which share no algebra with the kernels.
#include <gtest/gtest.h>

#include <algorithm>
#include <numbers>
#include <numeric>
#include <random>
#include <vector>

#include "runtime/kernels/cuda/activation.h"
#include "runtime/kernels/cuda/adamw.h"
#include "runtime/kernels/cuda/cross_entropy.h"
#include "runtime/kernels/cuda/host_launch.h"
#include "runtime/kernels/cuda/norm.h"
#include "runtime/kernels/cuda/rope.h"
#include "runtime/kernels/cuda/square_sums.h"

namespace headroom::cuda {
namespace {

using Doubles = std::vector<double>;

template <typename Value>
struct Array {
  std::vector<Value> values;

  Value* data() { return values.data(); }
  double operator[](int64_t index) const { return widen(values.at(static_cast<size_t>(index))); }
  Doubles slice(int64_t first, int64_t count) const {
    Doubles wide;
    for (int64_t index = first; index < first + count; ++index) wide.push_back((*this)[index]);
    return wide;
  }
};

// One rounding to the type, and a little for the sums in fp32.
template <typename Value>
constexpr double kRelativeError =
    std::is_same_v<Value, Bf16> ? 0x1.01p-8 : (std::is_same_v<Value, Fp16> ? 0x1.1p-11 : 2e-5);

template <typename Value>
void expect_close(const Array<Value>& actual, int64_t index, double expected, double smallest = 1e-5) {
  ASSERT_NEAR(actual[index], expected, (kRelativeError<Value> * std::abs(expected)) + smallest) << "element " << index;
}

template <typename Function>
double slope_of(const Function& function, double at) {
  constexpr double kStep = 1e-6;
  return (function(at + kStep) - function(at - kStep)) / (2 * kStep);
}

double dot(const Doubles& left, const Doubles& right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
}

template <typename Value>
class CudaKernel : public testing::Test {
 protected:
  template <typename Element = Value>
  Array<Element> drawn(int64_t count, double spread = 1, double centre = 0) {
    std::normal_distribution<double> normal(centre, spread);
    Array<Element> array{std::vector<Element>(static_cast<size_t>(count))};
    std::ranges::generate(array.values, [&] { return narrow<Element>(static_cast<float>(normal(random_))); });
    return array;
  }

  template <typename Kernel>
  void launch(const Kernel& kernel) {
    launch_on_host(kernel, random_());
  }

  void check_norm(int64_t rows, int64_t columns, bool is_centred);

 private:
  std::mt19937_64 random_{7};  // NOLINT(bugprone-random-generator-seed): tests are seeded.
};
using Types = testing::Types<float, Bf16, Fp16>;
TYPED_TEST_SUITE(CudaKernel, Types, );

constexpr float kNormEpsilon = 0.01F;

Doubles normalised(Doubles row, bool is_centred) {
  const auto count = static_cast<double>(row.size());
  const double mean = is_centred ? std::reduce(row.begin(), row.end()) / count : 0;
  for (double& value : row) value -= mean;
  const double deviation = std::sqrt((dot(row, row) / count) + kNormEpsilon);
  for (double& value : row) value /= deviation;
  return row;
}

// Layer norm is given a bias, a residual and a gradient to add to. RMS norm goes without them.
template <typename Value>
void CudaKernel<Value>::check_norm(int64_t rows, int64_t columns, bool is_centred) {
  const auto if_centred = [is_centred](auto& array) { return is_centred ? array.data() : nullptr; };
  Array<Value> input = drawn(rows * columns, 1, 0.5), residual = drawn(rows * columns), output = drawn(rows * columns);
  Array<Value> weight = drawn(columns), bias = drawn(columns), gradient = drawn(rows * columns);
  Array<float> inverses = drawn<float>(rows), means = drawn<float>(rows);
  const Array<Value> residual_before = residual;
  launch(NormForward<Value>{rows, columns, input.data(), weight.data(), if_centred(bias), kNormEpsilon, output.data(),
                            inverses.data(), if_centred(means), if_centred(residual)});
  for (int64_t index = 0; is_centred && index < rows * columns; ++index)
    expect_close(residual, index, residual_before[index] + input[index]);
  Array<Value>& normed = is_centred ? residual : input;

  const int64_t blocks = pieces_of(rows, kNormRowsPerBlock);
  Array<float> weight_sums = drawn<float>(blocks * columns), bias_sums = drawn<float>(blocks * columns);
  Array<float> of_weight = drawn<float>(columns), of_bias = drawn<float>(columns);
  Array<Value> of_input = drawn(rows * columns);
  const Array<Value> of_input_before = of_input;
  Doubles expected_of_weight = of_weight.slice(0, columns), expected_of_bias = of_bias.slice(0, columns);
  launch(NormBackward<Value>{rows, columns, normed.data(), weight.data(), inverses.data(), if_centred(means),
                             gradient.data(), of_input.data(), is_centred, weight_sums.data(), if_centred(bias_sums)});
  launch(ColumnSums{blocks, columns, weight_sums.data(), of_weight.data()});
  launch(ColumnSums{blocks, columns, bias_sums.data(), of_bias.data()});

  for (int64_t row = 0; row < rows; ++row) {
    const Doubles values = normed.slice(row * columns, columns), expected = normalised(values, is_centred);
    Doubles weighted = gradient.slice(row * columns, columns);
    std::ranges::transform(weighted, weight.slice(0, columns), weighted.begin(), std::multiplies());
    for (int64_t column = 0; column < columns; ++column) {
      const auto at = static_cast<size_t>(column);
      const int64_t index = (row * columns) + column;
      expect_close(output, index, (expected[at] * weight[column]) + (is_centred ? bias[column] : 0));
      expected_of_weight[at] += gradient[index] * expected[at];
      expected_of_bias[at] += gradient[index];
      if (column % (1 + (columns / 8)) != 0 && column != columns - 1) continue;
      const auto loss_at = [&](double value) {
        Doubles changed = values;
        changed[at] = value;
        return dot(normalised(changed, is_centred), weighted);
      };
      expect_close(of_input, index, slope_of(loss_at, values[at]) + (is_centred ? of_input_before[index] : 0));
    }
  }
  for (int64_t column = 0; column < columns; ++column) {
    expect_close(of_weight, column, expected_of_weight[static_cast<size_t>(column)]);
    if (is_centred) expect_close(of_bias, column, expected_of_bias[static_cast<size_t>(column)]);
  }
}

TYPED_TEST(CudaKernel, Norms) {
  for (const bool is_centred : {false, true}) {
    for (const auto& [rows, columns] : {std::pair(1, 1), {67, 13}, {3, 520}, {2, 4101}})
      this->check_norm(rows, columns, is_centred);
  }
}

double activated(Gate gate, double value) {
  if (gate == Gate::silu) return value / (1 + std::exp(-value));
  if (gate == Gate::gelu) return value * std::erfc(-value / std::numbers::sqrt2) / 2;
  return value * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (value + (0.044715 * std::pow(value, 3))))) / 2;
}

TYPED_TEST(CudaKernel, Activations) {
  for (const Gate gate : {Gate::silu, Gate::gelu, Gate::gelu_tanh}) {
    for (const auto& [count, is_gated] : {std::pair(3, true), {2051, true}, {2048, false}}) {
      auto input = this->drawn(count, 3), gated = this->drawn(count), gradient = this->drawn(count);
      auto output = this->drawn(count), of_input = this->drawn(count), of_gated = this->drawn(count);
      input.values[0] = narrow<TypeParam>(-200);
      input.values[1] = narrow<TypeParam>(200);
      this->launch(
          ActivationForward<TypeParam>{count, gate, input.data(), is_gated ? gated.data() : nullptr, output.data()});
      this->launch(ActivationBackward<TypeParam>{count, gate, input.data(), is_gated ? gated.data() : nullptr,
                                                 gradient.data(), of_input.data(),
                                                 is_gated ? of_gated.data() : nullptr});
      for (int64_t index = 0; index < count; ++index) {
        const double factor = is_gated ? gated[index] : 1;
        expect_close(output, index, activated(gate, input[index]) * factor);
        const double slope = slope_of([gate](double value) { return activated(gate, value); }, input[index]);
        expect_close(of_input, index, slope * factor * gradient[index]);
        if (is_gated) expect_close(of_gated, index, activated(gate, input[index]) * gradient[index]);
      }
    }
  }
}

TYPED_TEST(CudaKernel, RopeInPlace) {
  const std::vector<int64_t> positions = {4, 0, 2};
  for (const auto& [heads, width, direction] : {std::tuple(1, 2, 1.0F), {5, 22, -1.0F}, {70, 128, 1.0F}}) {
    auto table = this->drawn(int64_t{5} * width), values = this->drawn(int64_t{3} * heads * width);
    const auto before = values;
    this->launch(
        Rope<TypeParam>{3, heads, width, positions.data(), table.data(), direction, values.data(), values.data()});
    for (int64_t index = 0; index < std::ssize(values.values); ++index) {
      const int64_t half = width / 2;
      const int64_t angle = (positions[static_cast<size_t>(index / width / heads)] * width) + (index % half);
      const double partner = index % width < half ? -before[index + half] : before[index - half];
      expect_close(values, index, (before[index] * table[angle]) + (direction * partner * table[angle + half]));
    }
  }
}

TYPED_TEST(CudaKernel, CrossEntropyInPlace) {
  for (const int64_t vocabulary : {1, 11, 777, 9001}) {
    // Logits this high overflow unless the highest is subtracted first.
    auto logits = this->drawn(4 * vocabulary, 3, 100);
    auto losses = this->template drawn<float>(4);
    const auto before = logits;
    const std::vector<int64_t> labels = {vocabulary - 1, 0, vocabulary / 2, 0};
    const std::vector<float> weights = {0.5, 64, 1, 0};
    this->launch(CrossEntropy<TypeParam>{4, vocabulary, logits.data(), labels.data(), weights.data(), losses.data()});
    for (size_t token = 0; token < 4; ++token) {
      const int64_t first = static_cast<int64_t>(token) * vocabulary;
      double sum = 0;
      for (const double logit : before.slice(first, vocabulary)) sum += std::exp(logit);
      expect_close(losses, static_cast<int64_t>(token),
                   weights[token] * (std::log(sum) - before[first + labels[token]]));
      for (int64_t id = 0; id < vocabulary; ++id) {
        const double probability = std::exp(before[first + id]) / sum;
        expect_close(logits, first + id, weights[token] * (probability - (id == labels[token] ? 1 : 0)),
                     /*smallest=*/1e-7);
      }
    }
  }
}

TYPED_TEST(CudaKernel, AdamWInOnePass) {
  constexpr int64_t kCount = 2061;
  // These are update 3's, at a rate of 0.01, a decay of 0.1, betas of 0.9 and 0.99, and a loss scale of 4.
  const double first_correction = 1 - std::pow(0.9, 3), second_correction = 1 - std::pow(0.99, 3);
  const AdamWFactors factors{0.25F,
                             0.999F,
                             0.1F,
                             0.01F,
                             0.99F,
                             static_cast<float>(0.01 / first_correction),
                             static_cast<float>(1 / std::sqrt(second_correction)),
                             1e-3F};
  auto gradients = this->template drawn<float>(kCount, 4), master = this->template drawn<float>(kCount, 0.02);
  auto means = this->template drawn<float>(kCount), squares = this->template drawn<float>(kCount, 0.1, 1);
  auto weights = this->drawn(kCount);
  const auto old_master = master, old_means = means, old_squares = squares;
  this->launch(
      AdamW<TypeParam>{kCount, factors, gradients.data(), master.data(), means.data(), squares.data(), weights.data()});
  for (int64_t index = 0; index < kCount; ++index) {
    const double mean = (0.9 * old_means[index]) + (0.1 * gradients[index] / 4);
    const double square = (0.99 * old_squares[index]) + (0.01 * std::pow(gradients[index] / 4, 2));
    const double step = mean / first_correction / (std::sqrt(square / second_correction) + 1e-3);
    expect_close(means, index, mean);
    expect_close(squares, index, square);
    expect_close(master, index, (old_master[index] * (1 - (0.01 * 0.1))) - (0.01 * step), /*smallest=*/1e-8);
    expect_close(weights, index, master[index], /*smallest=*/1e-7);
  }
}

using CudaKernelInFp32 = CudaKernel<float>;

TEST_F(CudaKernelInFp32, SquareSumsAreRightAndTheSameInEveryOrder) {
  for (const int64_t count : {1, 300, 140'003}) {
    Array<float> values = drawn(count);
    SquareSums kernel{count, values.data()};
    Array<float> sums = drawn(kernel.grid().blocks);
    kernel.sums = sums.data();
    launch(kernel);
    const Array<float> first = sums;
    const double expected = dot(values.slice(0, count), values.slice(0, count));
    EXPECT_NEAR(std::reduce(sums.values.begin(), sums.values.end(), 0.0), expected, 1e-6 * expected);
    launch(kernel);
    EXPECT_EQ(sums.values, first.values);
  }
}

}  // namespace
}  // namespace headroom::cuda
