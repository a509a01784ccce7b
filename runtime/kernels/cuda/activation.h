// An activation, alone or as the gate of a second input, in one pass each way. Backward computes it again.
#pragma once

#include "runtime/kernels/cuda/packs.h"

namespace headroom::cuda {

enum class Gate : unsigned char { silu, gelu, gelu_tanh };

// All three are x times a smooth step from 0 to 1.
struct SmoothStep {
  float height = 0;
  float slope = 0;

  SmoothStep(Gate gate, float input) {
    if (gate == Gate::gelu) {
      constexpr float kRootOfHalf = 0.70710678F;
      constexpr float kNormalDensityAtZero = 0.39894228F;
      height = 0.5F * (1 + erff(input * kRootOfHalf));
      slope = kNormalDensityAtZero * expf(-0.5F * input * input);
      return;
    }
    // (1 + tanh(y)) / 2 is the sigmoid of 2y. The factors are those of Hendrycks and Gimpel's approximation, doubled.
    const float linear = gate == Gate::silu ? 1 : 1.59576912F;
    const float cubic = gate == Gate::silu ? 0 : 0.07135482F;
    height = 1 / (1 + expf(-input * (linear + (cubic * input * input))));
    slope = height * (1 - height) * (linear + (3 * cubic * input * input));
  }
};

template <typename Value>
struct ActivationForward {
  int64_t count = 0;
  Gate gate{};
  const Value* input = nullptr;
  const Value* gated = nullptr;  // It is null for a plain activation.
  Value* output = nullptr;

  Grid grid() const { return grid_over_elements(count); }

  void run() const {
    const int64_t first = first_own_element();
    if (first >= count) return;
    Pack pack = load(input + first, count - first);
    for (float& value : pack.at) value *= SmoothStep(gate, value).height;
    if (gated != nullptr) {
      const Pack factors = load(gated + first, count - first);
      for (int index = 0; index < kPackElements; ++index) pack.at[index] *= factors.at[index];
    }
    store(output + first, count - first, pack);
  }
};

template <typename Value>
struct ActivationBackward {
  int64_t count = 0;
  Gate gate{};
  const Value* input = nullptr;
  const Value* gated = nullptr;  // This and its gradient are null for a plain activation.
  const Value* gradient = nullptr;
  Value* input_gradient = nullptr;
  Value* gated_gradient = nullptr;

  Grid grid() const { return grid_over_elements(count); }

  void run() const {
    const int64_t first = first_own_element();
    if (first >= count) return;
    const Pack inputs = load(input + first, count - first);
    const Pack factors = gated == nullptr ? Pack{} : load(gated + first, count - first);
    Pack of_input = load(gradient + first, count - first);
    Pack of_gated = of_input;
    for (int index = 0; index < kPackElements; ++index) {
      const SmoothStep step(gate, inputs.at[index]);
      of_input.at[index] *=
          (step.height + (inputs.at[index] * step.slope)) * (gated == nullptr ? 1 : factors.at[index]);
      of_gated.at[index] *= inputs.at[index] * step.height;
    }
    store(input_gradient + first, count - first, of_input);
    if (gated != nullptr) store(gated_gradient + first, count - first, of_gated);
  }
};

}  // namespace headroom::cuda
