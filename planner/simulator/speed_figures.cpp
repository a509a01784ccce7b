// Computes the figures beside an answer's time: how well the card is used, and how far the time may be off.
#include <algorithm>

#include "models/tracing/trace.h"
#include "planner/simulator/timeline.h"
#include "support/units.h"

namespace headroom {
namespace {

// The mean number of keys that a query sees.
double visible_keys(const AttentionShape& shape, int64_t tokens) {
  const double window = real(shape.is_windowed_at(tokens) ? shape.window_tokens : tokens);
  return window - (window * (window - 1) / (2 * real(tokens)));
}

// Backward makes each product twice over, or once where the weight is frozen. Adapters are too small to count.
double flops_per_token(const Job& job, const Strategy& strategy) {
  const Model& model = *job.model;
  const int64_t length = job.workload.seq_len;
  double weights = model.trace ? model.trace->products_of_a_sample(length) / real(length) : 0;
  double attention_terms = 0;
  for (const Block& block : model.blocks) {
    for (const Operator& op : block.operators) {
      const double width = op.inputs.empty() ? 0 : real(block.value_widths[op.inputs.front()]);
      if (op.kind == OperatorKind::linear) weights += width * real(block.value_widths[op.outputs.front()]);
      if (op.kind == OperatorKind::loss && !model.trace) weights += width * real(model.vocabulary);
      if (const auto* route = op.try_as<ops::Route>(); route != nullptr && op.weight() != kNone)
        weights += width * real(route->shape.count);
      if (const auto* experts = op.try_as<ops::Experts>())
        weights += width * real(3 * experts->shape.per_token * experts->shape.inner_width);
      if (const auto* attention = op.try_as<ops::Attention>()) {
        const AttentionShape& shape = attention->shape;
        attention_terms += real(shape.heads * (shape.head_width + shape.value_width())) * visible_keys(shape, length);
      }
      // Each token reads the state twice, and adds to it once.
      if (const auto* rule = op.try_as<ops::DeltaRule>())
        attention_terms += 3 * real(rule->value_heads * rule->key_width * rule->value_width);
    }
  }
  return ((strategy.tuning == Tuning::full ? 6 : 4) * weights) + (6 * attention_terms);
}

// The 10th and 90th percentiles in docs/figures.md.
constexpr TimeRange kOffloadedRange{0.78, 1.07};
constexpr TimeRange kOffloadedOnManyNodesRange{2.57, 3.21};
constexpr TimeRange kCalibratedCpuRange{0.9, 1.2};

}  // namespace

double model_flops_utilization(const Job& job, const Strategy& strategy, double update_seconds) {
  const GpuProfile& gpu = job.cluster.gpu;
  const double peak = strategy.precision == Precision::fp32 ? gpu.fp32_flops_per_second : gpu.tensor_flops_per_second;
  const double tokens = real(job.workload.global_batch * strategy.samples_in_a_record()) * real(job.workload.seq_len);
  return tokens * flops_per_token(job, strategy) / (update_seconds * peak * real(job.cluster.gpus));
}

TimeRange time_range(const Cluster& cluster, const Strategy& strategy) {
  const StackTraits& traits = traits_of(strategy.stack);
  const TimeRange& trainer_range = traits_of(Stack::hf).time_range;
  const bool is_calibrated = cluster.gpu.name != "cpu" && cluster.gpu.calibration.ranks == cluster.gpus;
  if (cluster.is_cpu() && traits.is_executed && is_calibrated)
    return {kCalibratedCpuRange.least_factor, kCalibratedCpuRange.most_factor, true};
  TimeRange range = traits.time_range;
  if (strategy.offload.optimizer || strategy.offload.params) {
    // The runs on many nodes all come from one cluster with a slow network, so they only widen the range.
    range = kOffloadedRange;
    range.most_factor =
        std::max(trainer_range.most_factor, cluster.nodes > 1 ? kOffloadedOnManyNodesRange.most_factor : 0);
  }
  range.is_measured = traits.time_range.is_measured && cluster.gpu.has_published_speeds;
  if (range.is_measured) return range;
  for (const TimeRange& other : {trainer_range, traits_of(Stack::torch).time_range, kOffloadedRange}) {
    range.least_factor = std::min(range.least_factor, other.least_factor);
    range.most_factor = std::max(range.most_factor, other.most_factor);
  }
  return range;
}

}  // namespace headroom
