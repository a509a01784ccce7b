#include "planner/stacks/stacks.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "planner/job/model_parallelism.h"
#include "planner/stacks/emulation/pytorch_process.h"
#include "planner/stacks/hf/findings.h"
#include "planner/stacks/hf/hf_stack.h"
#include "planner/stacks/hf/remedies.h"
#include "planner/stacks/hf/rules.h"
#include "planner/stacks/hf/search.h"
#include "planner/stacks/megatron/megatron_stack.h"
#include "planner/stacks/megatron/remedies.h"
#include "planner/stacks/megatron/rules.h"
#include "planner/stacks/megatron/search.h"
#include "planner/stacks/native/findings.h"
#include "planner/stacks/native/native_stack.h"
#include "planner/stacks/native/rules.h"
#include "planner/stacks/native/search/search.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {

const StackRules& rules_of(Stack stack) {
  constexpr StackRules kPyTorch{hf::search,         trainer_defaults,      hf::lower,
                                hf::take_defaults,  hf::first_unsupported, emulation::why_attention_cannot_run,
                                hf::best_attention, hf::add_findings,      hf::remedies,
                                hf::add_obstacles,  hf::assumed_settings,  hf::sketch,
                                hf::packages,       hf::not_modelled};
  static constexpr std::array kRules = {
      StackRules{native::search, native_defaults, lower_native, native::take_defaults, native::first_unsupported,
                 native::why_attention_cannot_run, native::best_attention, native::add_findings, nullptr,
                 native::add_obstacles, nullptr},
      kPyTorch, kPyTorch,
      StackRules{megatron::search, trainer_defaults, megatron::lower, megatron::take_defaults,
                 megatron::first_unsupported, emulation::why_attention_cannot_run, megatron::best_attention,
                 megatron::add_findings, megatron::remedies, megatron::add_obstacles, megatron::assumed_settings,
                 megatron::sketch}};
  static_assert(kRules.size() == kCountOf<Stack>);
  return kRules.at(static_cast<size_t>(stack));
}

int64_t trainable_parameter_count(const Job& job, const Strategy& strategy) {
  // The native stack trains no towers.
  const bool is_executed = traits_of(strategy.stack).is_executed;
  if (is_executed && strategy.tuning == Tuning::full) return job.model->trainable_parameter_count();
  if (is_executed || !strategy.lora.saved_modules.empty())
    return with_adapters(*job.model, strategy.lora).trainable_parameter_count();
  // The others adapt the modules that peft would, and a reward model has a score in place of its head.
  const bool trains_as_described =
      strategy.tuning == Tuning::full && strategy.objective != Objective::reward && !job.model->trace;
  return trains_as_described ? job.model->parameter_count() : hf::count_trainable_parameters(job, strategy);
}

int64_t drive_need_bytes(const Job& job, const Strategy& strategy) { return drive_bytes_of(job, strategy); }

Strategy with_defaults(const Job& job, const Choices& choices) {
  const bool is_native = choices.stack == Stack::native;
  const Degrees degrees = choices.degrees();
  const int64_t samples = samples_per_rank(job, degrees);
  Strategy strategy = with_given(
      choices,
      Strategy{.sharding = choices.sharding.value_or(data_ranks(job, degrees) > 1 ? Sharding::ddp : Sharding::none),
               .offload = choices.offload.value_or(Offload{}),
               .checkpointed_layers = choices.checkpointed_layers.value_or(0),
               .loss = choices.loss.value_or(is_native ? Loss::chunked : Loss::plain),
               .loss_chunk_tokens = choices.loss_chunk_tokens.value_or(kDefaultLossChunkTokens),
               .prefetch_depth = choices.prefetch_depth.value_or(1),
               .lora = {choices.lora.rank.value_or(Lora().rank), choices.lora.alpha.value_or(Lora().alpha),
                        choices.lora.dropout, choices.lora.targets, choices.lora.saved_modules},
               .shard_ranks = choices.shard_ranks.value_or(0),
               .degrees = degrees});
  if (degrees.pipeline > 1) {
    strategy.stage_layers =
        choices.stage_layers.empty() ? balanced_stages(job, degrees.pipeline, Balance::time) : choices.stage_layers;
  }
  rules_of(choices.stack).take_defaults(job, choices, strategy);
  int64_t usual_micro_batch = std::min(traits_of(choices.stack).default_micro_batch, samples);
  if (forbids_accumulation(choices)) usual_micro_batch = samples;
  const int64_t implied_micro_batch = choices.grad_accum ? ceil_div(samples, *choices.grad_accum) : usual_micro_batch;
  strategy = with_micro_batch(job, strategy, choices.micro_batch.value_or(implied_micro_batch));
  strategy.grad_accum = choices.grad_accum.value_or(strategy.grad_accum);
  return strategy;
}

void check_stack_has(const Job& job, const Choices& choices) {
  const bool is_native = choices.stack == Stack::native;
  if (const std::string cause = why_not_parallel(job, choices); !cause.empty()) throw InputError(cause);
  if (is_native && !job.model->why_not_native.empty()) {
    throw InputError(
        fmt::format("the native stack cannot train this model: {}; --stack hf plans for it, and `headroom plan --emit "
                    "FOLDER` writes the files for Trainer",
                    job.model->why_not_native));
  }
  if (const std::optional<UnsupportedOption> unsupported = rules_of(choices.stack).first_unsupported(job, choices)) {
    const bool is_split = choices.degrees().ranks() > 1;
    const bool is_ours = is_split && job.model->why_not_native.empty() && !native::first_unsupported(job, choices);
    const Stack other = is_ours
                            ? Stack::native
                            : (is_split && !megatron::first_unsupported(job, choices) ? Stack::megatron : Stack::hf);
    throw InputError(fmt::format(
        "{}: '{}' is not supported by the {} stack; --stack {} has it{}{}", unsupported->flag, unsupported->value,
        name_of(choices.stack), name_of(other), is_split && other == Stack::hf ? " without --tp or --pp" : "",
        is_native && other == Stack::hf ? ", and `headroom plan --emit FOLDER` writes the files for Trainer" : ""));
  }
  const int64_t all_ranks = data_ranks(job, choices.degrees());
  if (const int64_t ranks = choices.shard_ranks.value_or(0); ranks > 0 && all_ranks % ranks != 0) {
    throw InputError(fmt::format("--set shard_group: {} does not divide the {}", ranks,
                                 all_ranks == job.cluster.gpus ? fmt::format("{} GPUs", all_ranks)
                                                               : format_plural(all_ranks, "data-parallel rank")));
  }
}

}  // namespace headroom
