#include "planner/operators/operator_rules.h"

#include <algorithm>

#include "planner/operators/families.h"

namespace headroom {
namespace {

// A sum is made in place, and the rank's own tokens are then copied out. All tokens would take as much on each rank as
// without tensor parallelism, so a layer gathers them again in backward.
OperatorRule exchange_rule(bool gathers, int64_t whole_width, const RuleContext& context) {
  const double bytes = real(context.value_bytes(whole_width));
  const PassRule gather{.cost = {.link_bytes = bytes, .launches = 1, .exchanges = 1}};
  PassRule scatter = gather;
  scatter.cost.exchanges_sum = true;
  scatter.cost.memory_bytes = 2 * bytes / real(context.tensor_ranks);
  if (gathers) return {.is_redone_in_backward = true, .forward = gather, .backward = scatter};
  return {.forward = scatter, .backward = gather};
}

// An operator's weights in NF4 are decoded into one temporary, which lasts for one pass.
void add_dequantization(PassRule& pass, const rules::Site& site) {
  const RuleContext& context = site.context;
  const bool is_composed = !context.is_cpu && !context.kernels.has(Kernel::nf4);
  int64_t bytes = 0;
  for (const ParameterUse& use : site.op.parameters) {
    const Parameter& weight = site.model.parameter_of(site.block, use);
    if (!weight.nf4) continue;
    bytes += weight.elements() * bytes_of(context.dtype);
    pass.cost.memory_bytes += real(weight.nf4_records() * weight.nf4->bytes());
    // LibTorch's calls widen the codes, and then write, scale and read the values in fp32.
    if (is_composed) pass.cost.memory_bytes += 24 * real(weight.elements());
    pass.cost.launches += is_composed ? 12 * real(ceil_div(weight.elements(), kComposedPieceElements)) : 1;
  }
  if (bytes == 0) return;
  pass.cost.memory_bytes += real(bytes);
  pass.scratch.temporary_bytes.insert(pass.scratch.temporary_bytes.begin(), bytes);
  if (is_composed) pass.scratch.workspace_bytes += kComposedWorkspaceBytes;
}

OperatorRule rule_by_kind(const rules::Site& site) {
  switch (site.op.kind) {
    case OperatorKind::embedding:
    case OperatorKind::position_embedding:
      return rules::embedding(site);
    case OperatorKind::rms_norm:
    case OperatorKind::layer_norm:
    case OperatorKind::add_and_norm:
      return rules::norm(site);
    case OperatorKind::linear:
      return rules::linear(site);
    case OperatorKind::rope:
      return rules::rope(site);
    case OperatorKind::qkv_rope:
      return rules::qkv_rope(site);
    case OperatorKind::attention:
      return rules::attention(site);
    case OperatorKind::split: {
      const PassRule pass = elementwise_rule(site.input_width(), 2, real(std::ssize(site.op.outputs)), site.context);
      return {.forward = pass, .backward = pass};
    }
    case OperatorKind::activation:
    case OperatorKind::gated_activation:
      return rules::activation(site);
    case OperatorKind::add:
      return {.input_gradients = InputGradients::passed,
              .forward = elementwise_rule(site.output_width(), 3, 1, site.context)};
    case OperatorKind::dropout:
      return rules::dropout(site);
    case OperatorKind::gather:
      return exchange_rule(/*gathers=*/true, site.output_width(), site.context);
    case OperatorKind::scatter:
      return exchange_rule(/*gathers=*/false, site.input_width(), site.context);
    case OperatorKind::loss:
      return rules::loss(site);
    case OperatorKind::scale:
    case OperatorKind::slice:
      return {.forward = elementwise_rule(site.output_width(), 2, 1, site.context),
              .backward = elementwise_rule(site.input_width(), 2, 2, site.context)};
    case OperatorKind::multiply:
      return rules::multiply(site);
    case OperatorKind::experts:
      return rules::experts(site);
    case OperatorKind::convolution:
      return rules::convolution(site);
    case OperatorKind::delta_rule:
      return rules::delta_rule(site);
    case OperatorKind::join_heads:
    case OperatorKind::traced:
    case OperatorKind::route:
      break;
  }
  throw std::logic_error("the native stack has no rule for " + name_of(site.op.kind));
}

}  // namespace

RuleContext rule_context(const Job& job, const Strategy& strategy) {
  const int64_t ranks = strategy.degrees.tensor;
  const int64_t samples = strategy.micro_batch * strategy.samples_in_a_record();
  const int64_t tokens = round_up(samples * job.workload.seq_len, ranks);
  const int64_t padding_samples = ceil_div(ranks - 1, job.workload.seq_len);
  return {.samples = samples,
          .seq_len = job.workload.seq_len,
          .dtype = strategy.compute_dtype(),
          .attention = strategy.attention,
          .loss_chunk_tokens = strategy.loss == Loss::chunked ? std::min(strategy.loss_chunk_tokens, tokens) : tokens,
          .is_cpu = job.cluster.is_cpu(),
          .threads = job.cluster.threads_per_rank,
          .most_samples = (samples * job.workload.samples_per_sequence) + padding_samples,
          .is_deterministic = job.workload.is_deterministic && !job.cluster.is_cpu(),
          .tensor_ranks = ranks,
          .kernels = strategy.kernels,
          // The tiles are made equal, so that none is left with a few tokens.
          .tile_tokens = strategy.tile_tokens > 0 ? ceil_div(tokens, ceil_div(tokens, strategy.tile_tokens)) : 0,
          .has_pairs = strategy.objective == Objective::dpo};
}

PassRule elementwise_rule(int64_t width, double operands, double launches, const RuleContext& context) {
  return {.cost = {.memory_bytes = operands * real(context.value_bytes(width)), .launches = launches}};
}

bool is_only_reader(const Block& block, const Operator& op, size_t value) {
  if (value == kBlockInput || value + 1 == block.value_widths.size() || std::ranges::count(block.exports, value) > 0 ||
      std::ranges::count(block.imports, value, &SideValue::value) > 0)
    return false;
  return std::ranges::none_of(block.operators, [&](const Operator& other) {
    return other.id != op.id && std::ranges::count(other.inputs, value) > 0;
  });
}

OperatorRule operator_rule(const Model& model, const Block& block, const Operator& op, const RuleContext& context) {
  const rules::Site site{model, block, op, context};
  OperatorRule rule = rule_by_kind(site);
  rule.trains_weights = site.trains() && model.groups[block.group].is_trainable();
  add_dequantization(rule.forward, site);
  if (rule.backward_reads_weights) add_dequantization(rule.backward, site);
  rule.forward.scratch.workspace_bytes += small_workspace_bytes(context);
  rule.backward.scratch.workspace_bytes += small_workspace_bytes(context);
  return rule;
}

}  // namespace headroom
