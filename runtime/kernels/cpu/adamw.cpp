#include "runtime/kernels/cpu/vectors.h"

namespace headroom::cpu {
namespace {

template <typename Gradient, typename Weight>
void update_range(const AdamWFactors factors, const AdamWBuffers buffers, int64_t first, int64_t end) {
#pragma omp simd
  for (int64_t index = first; index < end; ++index) {
    const float gradient = widen(buffers.gradients.as<Gradient>()[index]) * factors.gradient;
    const float old_mean = buffers.first_moment[index];
    const float mean = old_mean + ((gradient - old_mean) * factors.first_share);
    const float square =
        (buffers.second_moment[index] * factors.second_kept) + (gradient * gradient * factors.second_share);
    const float weight = (buffers.master[index] * factors.decay) -
                         (factors.step * mean / ((std::sqrt(square) * factors.root) + factors.epsilon));
    buffers.first_moment[index] = mean;
    buffers.second_moment[index] = square;
    buffers.master[index] = weight;
    if constexpr (!std::is_same_v<Weight, float>) buffers.weights.as<Weight>()[index] = narrow<Weight>(weight);
  }
}

}  // namespace

AdamWFactors factors_of(const AdamW& settings) {
  return {.gradient = static_cast<float>(1 / settings.gradient_divisor),
          .decay = static_cast<float>(1 - (settings.lr * settings.weight_decay)),
          .first_share = static_cast<float>(1 - settings.beta1),
          .second_share = static_cast<float>(1 - settings.beta2),
          .second_kept = static_cast<float>(settings.beta2),
          .step = static_cast<float>(settings.lr / (1 - std::pow(settings.beta1, settings.step))),
          .root = static_cast<float>(1 / std::sqrt(1 - std::pow(settings.beta2, settings.step))),
          .epsilon = static_cast<float>(settings.epsilon)};
}

void adamw(const AdamW& settings, const AdamWBuffers& buffers) {
  const AdamWFactors factors = factors_of(settings);
  with_type(buffers.gradients.dtype, [&]<typename Gradient>(Gradient /*zero*/) {
    with_type(buffers.weights.dtype, [&]<typename Weight>(Weight /*zero*/) {
      for_each_range(buffers.count, 4 * kPieceElements,
                     [&](int64_t first, int64_t end) { update_range<Gradient, Weight>(factors, buffers, first, end); });
    });
  });
}

}  // namespace headroom::cpu
