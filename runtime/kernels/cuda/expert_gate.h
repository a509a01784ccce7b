// The experts' gated activation, with each row scaled by its share of the token. It is one pass each way.
#pragma once

#include "runtime/kernels/cuda/activation.h"
#include "runtime/kernels/cuda/reduce.h"

namespace headroom::cuda {

// gpt-oss gates by the sigmoid of this many times the gate, which is near to GELU (Hendrycks and Gimpel, 2016).
inline constexpr float kClampedGateSlope = 1.702F;

// The gate's and the up values' factors in a product, and their derivatives.
struct GateFactors {
  float gate = 0;
  float gate_slope = 0;
  float up = 0;
  float up_slope = 1;

  GateFactors(Gate function, float clamp, float gate_input, float up_input) : up(up_input) {
    const float held = clamp > 0 ? fminf(gate_input, clamp) : gate_input;
    const float steepness = clamp > 0 ? kClampedGateSlope : 1;
    const SmoothStep step(clamp > 0 ? Gate::silu : function, steepness * held);
    gate = held * step.height;
    gate_slope = held < gate_input ? 0 : step.height + (steepness * held * step.slope);
    if (clamp == 0) return;
    up = fmaxf(fminf(up_input, clamp), -clamp) + 1;
    up_slope = fabsf(up_input) > clamp ? 0 : 1;
  }
};

// A row has the gate's values and then the up values, or else the two by turns.
struct GateLayout {
  int64_t columns = 0;  // The gate and the up values each have so many.
  bool is_interleaved = false;

  template <typename Value>
  void read(const Value* row, int64_t column, Pack& gate, Pack& up) const {
    const int64_t left = columns - column;
    if (!is_interleaved) {
      gate = load(row + column, left);
      up = load(row + columns + column, left);
      return;
    }
    const Pack low = load(row + (2 * column), 2 * left);
    const Pack high = load(row + (2 * column) + kPackElements, (2 * left) - kPackElements);
    constexpr int64_t kHalf = kPackElements / 2;
    for (int64_t index = 0; index < kHalf; ++index) {
      gate.at[index] = low.at[2 * index];
      up.at[index] = low.at[(2 * index) + 1];
      gate.at[kHalf + index] = high.at[2 * index];
      up.at[kHalf + index] = high.at[(2 * index) + 1];
    }
  }

  template <typename Value>
  void write(Value* row, int64_t column, const Pack& gate, const Pack& up) const {
    const int64_t left = columns - column;
    if (!is_interleaved) {
      store(row + column, left, gate);
      store(row + columns + column, left, up);
      return;
    }
    Pack low;
    Pack high;
    constexpr int64_t kHalf = kPackElements / 2;
    for (int64_t index = 0; index < kHalf; ++index) {
      low.at[2 * index] = gate.at[index];
      low.at[(2 * index) + 1] = up.at[index];
      high.at[2 * index] = gate.at[kHalf + index];
      high.at[(2 * index) + 1] = up.at[kHalf + index];
    }
    store(row + (2 * column), 2 * left, low);
    store(row + (2 * column) + kPackElements, (2 * left) - kPackElements, high);
  }
};

template <typename Value>
struct ExpertGateForward {
  static constexpr const char* kName = "ExpertGateForward";

  int64_t rows = 0;
  GateLayout layout;
  Gate function{};
  float clamp = 0;
  const Value* gate_up = nullptr;
  const float* shares = nullptr;
  Value* output = nullptr;

  Grid grid() const { return grid_over_matrix(rows, layout.columns); }

  void run() const {
    const OwnPack own(layout.columns);
    if (own.row >= rows) return;
    Pack gate;
    Pack up;
    layout.read(gate_up + (2 * own.row * layout.columns), own.column, gate, up);
    UNROLLED
    for (int index = 0; index < kPackElements; ++index) {
      const GateFactors factors(function, clamp, gate.at[index], up.at[index]);
      gate.at[index] = factors.gate * factors.up * shares[own.row];
    }
    store(output + (own.row * layout.columns) + own.column, layout.columns - own.column, gate);
  }
};

// A block takes a row, since the share's gradient is a sum over it.
template <typename Value>
struct ExpertGateBackward {
  static constexpr const char* kName = "ExpertGateBackward";

  int64_t rows = 0;
  GateLayout layout;
  Gate function{};
  float clamp = 0;
  Value* gate_up = nullptr;  // It becomes its gradient.
  const float* shares = nullptr;
  Value* gradient = nullptr;  // It becomes the output, which the next weight's gradient needs.
  float* share_gradients = nullptr;

  Grid grid() const { return {rows, threads_for_row(layout.columns), true}; }

  void run() const {
    const int64_t row = block_index();
    const float share = shares[row];
    Value* const inputs = gate_up + (2 * row * layout.columns);
    float total = 0;
    for_own_packs(layout.columns, [&](int64_t column, int64_t left) {
      Pack gate;
      Pack up;
      layout.read(inputs, column, gate, up);
      Pack pack = load(gradient + (row * layout.columns) + column, left);
      UNROLLED
      for (int index = 0; index < kPackElements; ++index) {
        const GateFactors factors(function, clamp, gate.at[index], up.at[index]);
        const float incoming = pack.at[index];
        total += incoming * factors.gate * factors.up;
        gate.at[index] = incoming * share * factors.gate_slope * factors.up;
        up.at[index] = incoming * share * factors.gate * factors.up_slope;
        pack.at[index] = factors.gate * factors.up * share;
      }
      layout.write(inputs, column, gate, up);
      store(gradient + (row * layout.columns) + column, left, pack);
    });
    total = block_sum(total);
    if (thread_index() == 0) share_gradients[row] = total;
  }
};

}  // namespace headroom::cuda
