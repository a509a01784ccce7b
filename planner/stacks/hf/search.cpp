#include "planner/stacks/hf/search.h"

#include "planner/stacks/hf/behaviour.h"

namespace headroom::hf {
namespace {

using emulation::SettingsEdit;

// The sizes that transformers' documentation suggests, which take far less memory than DeepSpeed's own.
SettingsEdit lean_settings(const Strategy& strategy) {
  using enum Setting;
  if (is_fsdp(strategy.sharding)) return strategy.grad_accum > 1 ? SettingsEdit{{fsdp_no_sync, 0}} : SettingsEdit();
  if (strategy.sharding != Sharding::zero3)
    return is_zero(strategy.sharding) ? SettingsEdit{{reduce_bucket_size, kAuto}} : SettingsEdit();
  return {{reduce_bucket_size, kAuto},
          {stage3_prefetch_bucket_size, kAuto},
          {sub_group_size, 100'000'000},
          {stage3_max_live_parameters, 100'000'000},
          {stage3_max_reuse_distance, 0}};
}

std::vector<SettingsEdit> faster_settings(const Job& job, const Strategy& strategy) {
  using enum Setting;
  if (is_fsdp(strategy.sharding)) {
    return {{{fsdp_prefetch, static_cast<int64_t>(FsdpPrefetch::both)}}, {{fsdp_no_sync, 0}}};
  }
  if (!is_zero(strategy.sharding)) return {};
  std::vector<SettingsEdit> edits = {
      {{overlap_comm, 1}}, {{reduce_bucket_size, 200'000'000}}, {{reduce_bucket_size, 50'000'000}}};
  if (strategy.offload != Offload{}) edits.push_back({{pin_memory, 1}});
  if (strategy.sharding != Sharding::zero3) return edits;
  const int64_t parameters = job.model->parameter_count();
  edits.insert(edits.end(), {{{stage3_prefetch_bucket_size, 500'000'000}},
                             {{stage3_param_persistence_threshold, 1'000'000}},
                             {{stage3_max_live_parameters, parameters}, {stage3_max_reuse_distance, 2 * parameters}}});
  return edits;
}

int64_t settled_value(const Job& job, const Strategy& strategy, Setting setting) {
  return Behaviour(job, strategy).value(setting);
}

constexpr emulation::Grid kGrid{open_strategies, lean_settings, faster_settings, settled_value};

}  // namespace

constexpr StackSearch search = emulation::search_over<kGrid>();

std::vector<Strategy> open_strategies(const Job& job, const Choices& choices) {
  const bool is_hf = choices.stack == Stack::hf;
  std::vector<Sharding> shardings = {job.cluster.gpus == 1 ? Sharding::none : Sharding::ddp, Sharding::fsdp_full};
  if (is_hf) shardings.insert(shardings.begin() + 1, {Sharding::zero2, Sharding::zero3});
  if (job.cluster.gpus > 1) shardings.push_back(Sharding::fsdp_grad_op);
  // With --bf16 or --fp16, the sharding decides whether the weights are fp32 or have a master.
  const Strategy usual = with_defaults(job, choices);
  const Precision precision = usual.precision;
  const bool is_bf16 = dtype_of(precision) == DType::bf16;
  // Trainer offers hybrid sharding with FSDP1 only.
  if (job.cluster.nodes > 1 && (!is_hf || Behaviour(job, usual).value(Setting::fsdp_version) == 1))
    shardings.push_back(Sharding::fsdp_hybrid);

  std::vector<Strategy> strategies;
  for (const Offload offload :
       fixed_or(choices.offload, {Offload{}, kOptimizerOffload, {.optimizer = true, .params = true}})) {
    for (const Sharding sharding : fixed_or(choices.sharding, shardings)) {
      if (!choices.sharding && job.cluster.gpus == 1 && sharding != Sharding::none && offload == Offload{}) continue;
      if (!choices.offload && is_fsdp(sharding) && offload == kOptimizerOffload) continue;
      if (!choices.sharding && sharding > Sharding::fsdp_full && offload != Offload{}) continue;
      Choices chosen = choices;
      chosen.offload = offload;
      chosen.sharding = sharding;
      chosen.precision = precision;
      if (!choices.sharding && precision != Precision::fp32 &&
          (is_zero(sharding) || (is_fsdp(sharding) && is_amp(precision))))
        chosen.precision = is_bf16 ? Precision::mixed_bf16 : Precision::mixed_fp16;
      if (!choices.sharding && is_hf && is_mixed(precision) && sharding <= Sharding::ddp &&
          usual.tuning == Tuning::full)
        chosen.precision = is_bf16 ? Precision::amp_bf16 : Precision::amp_fp16;
      if (!choices.micro_batch && !choices.grad_accum) chosen.micro_batch = 1;
      strategies.push_back(with_defaults(job, chosen));
    }
  }
  return strategies;
}

}  // namespace headroom::hf
