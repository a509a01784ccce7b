#include "planner/stacks/hf/traced/limits.h"

#include <fmt/format.h>

#include "models/adapters.h"
#include "models/tracing/trace.h"

namespace headroom::hf {

std::vector<Unmodelled> beyond_the_trace(const Job& job, const Strategy& strategy, const Behaviour& behaviour) {
  const Model& model = *job.model;
  const tracing::Trace& trace = *model.trace;
  std::vector<Unmodelled> items;
  const auto add = [&items](bool applies, const char* name, std::string message) {
    if (applies) items.push_back({name, std::move(message), true});
  };
  const bool asks_for_kernels = behaviour.is_passed_over_by_liger() || behaviour.fuses(Setting::fused_norm) ||
                                behaviour.fuses(Setting::fused_rope) || behaviour.fuses(Setting::fused_gate);
  add(behaviour.is_under(Setting::unsloth), "unsloth",
      fmt::format("Unsloth may run {} with code of its own, and the figures are for transformers'.", model.family));
  add(asks_for_kernels && !behaviour.is_under(Setting::unsloth), "kernels",
      "The job fuses or compiles kernels, and the figures are for transformers' own code, which was traced.");
  add(!trace.kernel_packages.empty() && !job.cluster.is_cpu(), "kernel-packages",
      fmt::format("The model would use {}, and the figures are for transformers' own code, which was traced.",
                  join(trace.kernel_packages, " and ")));
  add(!behaviour.has(Trait::is_version_5), "transformers",
      fmt::format("The job runs under transformers 4, and the model was traced with {}.", trace.transformers_version));
  add(trace.has_experts() && behaviour.has(Trait::is_version_5) &&
          behaviour.choice<ExpertKernel>(Setting::experts) != ExpertKernel::grouped_mm,
      "experts", "The experts were traced with transformers' default kernel, and the job chooses another.");
  add(trace.has_experts() && behaviour.stored_quantization != nullptr, "quantization",
      "The checkpoint's experts may be quantised, and the figures take them to be in 16 bits.");
  add(trace.firm_length > 0 && job.workload.seq_len > trace.firm_length, "long-samples",
      fmt::format("Past {} tokens the model takes steps that its trace does not have.", trace.firm_length));
  add(job.workload.seq_len % trace.firm_multiple != 0, "uneven-samples",
      fmt::format("Unless the length is a multiple of {}, the model takes steps that its trace does not have.",
                  trace.firm_multiple));
  const bool all_layers_attend = std::ranges::all_of(model.blocks, [](const Block& block) {
    return block.role != BlockRole::layer || block.find<ops::Attention>() != nullptr;
  });
  add(strategy.objective == Objective::grpo && !all_layers_attend, "generation",
      "Some layers keep a state other than keys and values while they generate, which the trace does not show.");
  return items;
}

void add_adapter_obstacle(const Model& model, const Strategy& strategy, std::vector<Finding>& found) {
  if (strategy.tuning == Tuning::full) return;
  const std::vector<std::string_view> targets = split(strategy.lora.targets, ',');
  for (const std::string& module : model.trace->unadaptable_modules) {
    if (std::ranges::count(targets, module) == 0 && std::ranges::count(targets, kAllLinear) == 0) continue;
    found.push_back({"unsupported-adapter", Severity::error,
                     fmt::format("peft cannot put an adapter on {} in {}.", module, model.family),
                     "--lora-targets " + model.trace->lora_targets});
    return;
  }
}

}  // namespace headroom::hf
