#include "planner/advice/answer.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/tracing/trace.h"
#include "planner/advice/advice.h"
#include "planner/advice/changes.h"
#include "planner/advice/findings.h"
#include "planner/advice/ways_out.h"
#include "planner/job/model_parallelism.h"
#include "planner/search/search.h"
#include "planner/stacks/stacks.h"

namespace headroom {
namespace {

std::string assumed_lora_flags(const LoraChoices& given, const Strategy& strategy) {
  if (strategy.tuning == Tuning::full) return "";
  std::vector<std::string> flags;
  if (given.targets.empty()) flags.push_back("--lora-targets " + strategy.lora.targets);
  if (!given.rank) flags.push_back(fmt::format("--lora-rank {}", strategy.lora.rank));
  if (!given.alpha) flags.push_back(fmt::format("--lora-alpha {}", strategy.lora.alpha));
  return join(flags, " ");
}

void add_what_the_model_rests_on(const Model& model, Answer& answer) {
  if (model.trace) {
    answer.assumptions.push_back(
        fmt::format("The model runs as transformers {} does here, with no extra kernel package",
                    model.trace->transformers_version));
  }
  const std::string cause =
      model.why_not_traced.empty() ? "" : " It cannot be traced, because " + model.why_not_traced + ".";
  if (model.is_approximate) {
    answer.not_modelled.push_back(
        {kFamilyItem,
         fmt::format("'{}' is no known family, so the figures are for the Llama of the same sizes.{}", model.family,
                     cause),
         true});
  } else if (!cause.empty()) {
    answer.not_modelled.push_back({"traced", "The figures are from the model's built-in description." + cause, true});
  }
}

Answer explain(const Job& job, const Choices& choices, const Strategy& strategy, AdviceLevel level) {
  CriticalPath waits;
  const Prediction prediction = predict(job, strategy, &waits);
  const bool advises = level > AdviceLevel::none && rules_of(strategy.stack).remedies != nullptr;
  Advice advice = advises ? advise(job, prediction, /*seeks_room=*/level > AdviceLevel::mistakes) : Advice();
  Answer answer{.job = job,
                .prediction = prediction,
                .trainable_parameters = trainable_parameter_count(job, strategy),
                .findings = diagnose(job, prediction, advice.findings),
                .changes = std::move(advice.changes),
                .packages = packages_for(job, strategy),
                .waits = waits};
  answer.drive_bytes = drive_need_bytes(job, strategy);
  if (const auto not_modelled = rules_of(strategy.stack).not_modelled)
    answer.not_modelled = not_modelled(job, strategy);
  for (const std::string& key : job.model->unread_keys) {
    answer.not_modelled.push_back({key,
                                   fmt::format("The model's config has \"{}\", which may change its shapes and is not "
                                               "understood; --set traced=true asks transformers.",
                                               key),
                                   true});
  }
  if (const std::string& cause = job.cluster.gpu.why_not_trainable;
      !cause.empty() && traits_of(strategy.stack).is_executed) {
    answer.findings.push_back(
        {"cannot-train", Severity::warning,
         fmt::format("`headroom train` does not run on {}, since {}.", job.cluster.gpu.name, cause), "--stack hf"});
  }
  if (job.model->has_towers())
    answer.assumptions.emplace_back("The data is text alone, so the model's towers are loaded and never run");
  add_what_the_model_rests_on(*job.model, answer);
  if (!choices.precision) {
    answer.assumptions.push_back(fmt::format(
        "--precision {}, {}{}", name_of(strategy.precision),
        traits_of(strategy.stack).keeps_checkpoint_precision ? "as Trainer has it with neither --bf16 nor --fp16"
                                                             : "the default on " + job.cluster.gpu.name,
        trains_without_master(strategy) ? ". That keeps no fp32 master, which changes the result of training" : ""));
  }
  if (const std::string flags = assumed_lora_flags(choices.lora, strategy); !flags.empty())
    answer.assumptions.push_back(flags);
  const auto assumed_settings = rules_of(strategy.stack).assumed_settings;
  if (assumed_settings == nullptr) return answer;
  if (const std::vector<std::string> settings = assumed_settings(job, strategy); !settings.empty())
    answer.assumptions.push_back("--set " + join(settings, " --set "));
  return answer;
}

void add_wider_changes(Answer& answer, const Choices& choices, bool was_all_searched, AdviceLevel level) {
  const std::optional<Change> searched =
      was_all_searched ? std::nullopt : searched_change(answer.job, answer.prediction, choices);
  std::vector<Change> changes;
  if (searched) {
    changes = {*searched};
  } else if (level == AdviceLevel::all) {
    changes = changes_to_the_job(answer.job, answer.prediction, choices);
  }
  // Changes that leave the result alone come first.
  for (Change& change : changes) {
    if (std::ranges::count(answer.changes, change.flags, &Change::flags) > 0) continue;
    const auto place = change.changes_the_result ? answer.changes.end()
                                                 : std::ranges::find_if(answer.changes, &Change::changes_the_result);
    answer.changes.insert(place, std::move(change));
  }
}

bool leaves_all_open(const Choices& choices) {
  return !choices.sharding && !choices.offload && !choices.checkpointed_layers && !choices.attention && !choices.loss &&
         !choices.micro_batch && !choices.grad_accum && !choices.prefetch_depth && !choices.shard_ranks &&
         !choices.tensor_ranks && !choices.pipeline_stages && !choices.tile_tokens && !choices.drive_layers;
}

}  // namespace

Verdict verdict_despite(const std::vector<Unmodelled>& not_modelled, Verdict as_modelled) {
  if (not_modelled.empty() || as_modelled == Verdict::invalid) return as_modelled;
  const bool fails = as_modelled == Verdict::gpu_oom || as_modelled == Verdict::host_oom;
  return fails && std::ranges::none_of(not_modelled, &Unmodelled::may_save_memory) ? as_modelled : Verdict::unknown;
}

void drop_vouched_for(const std::vector<std::string>& names, std::vector<Unmodelled>& items,
                      std::vector<std::string>& assumptions) {
  for (const std::string& name : names) {
    if (std::erase_if(items, [&name](const Unmodelled& item) { return names_item(name, item.name); }) > 0)
      assumptions.push_back(fmt::format("{} does not change the memory, as --without says", name));
  }
}

Verdict Answer::verdict() const { return verdict_despite(not_modelled, prediction.verdict); }

Answer answer_fit(const Job& job, const Choices& choices, AdviceLevel level) {
  Answer answer = explain(job, choices, with_defaults(job, choices), level);
  const Strategy& strategy = answer.prediction.strategy;
  std::vector<std::string> defaults;
  if (!choices.sharding) defaults.push_back("--sharding " + name_of(strategy.sharding));
  if (!choices.offload) defaults.push_back("--offload " + name_of(strategy.offload));
  if (!choices.checkpointed_layers) defaults.emplace_back("--checkpointing none");
  if (!choices.attention) defaults.push_back("--attention " + name_of(strategy.attention));
  if (!choices.loss) defaults.push_back("--loss " + name_of(strategy.loss));
  if (!choices.micro_batch) defaults.push_back(fmt::format("--micro-batch {}", strategy.micro_batch));
  if (!defaults.empty()) answer.assumptions.push_back(join(defaults, " "));

  const bool fails = answer.prediction.verdict == Verdict::gpu_oom || answer.prediction.verdict == Verdict::host_oom;
  if (!fails || level < AdviceLevel::same_job) return answer;
  const bool has_remedies = rules_of(strategy.stack).remedies != nullptr;
  if (!has_remedies) answer.changes = single_changes(job, answer.prediction);
  if (!has_remedies || std::ranges::all_of(answer.changes, &Change::changes_the_result))
    add_wider_changes(answer, choices, /*was_all_searched=*/false,
                      answer.changes.empty() || !has_remedies ? level : AdviceLevel::same_job);
  return answer;
}

Answer answer_largest(const Job& job, const Choices& choices, Dimension dimension) {
  const Strategy given = with_defaults(job, choices);
  const bool is_batch = dimension == Dimension::batch;
  const auto sized = [&](int64_t value) {
    std::pair question(job, choices);
    if (!is_batch) {
      question.first.workload.seq_len = value;
      return question;
    }
    question.second.micro_batch = value;
    question.second.grad_accum = choices.grad_accum.value_or(given.degrees.pipeline);
    question.first.workload.global_batch =
        value * choices.grad_accum.value_or(given.degrees.pipeline) * data_ranks(job, given.degrees);
    return question;
  };
  const int64_t least = is_batch ? 1 : 2;
  int64_t most = is_batch ? std::min(kLargestBatch, kMostMicroBatchTokens / job.workload.seq_len)
                          : std::min(kLongestSequence, kMostMicroBatchTokens / given.micro_batch);
  if (!is_batch && has_position_limit(job, given)) most = std::min(most, job.model->max_positions);

  const int64_t found = largest_where(least, most, [&](int64_t value) {
    const auto [sized_job, sized_choices] = sized(value);
    return predict(sized_job, with_defaults(sized_job, sized_choices)).verdict == Verdict::fits;
  });
  const auto [sized_job, sized_choices] = sized(std::max(least, found));
  Answer answer = answer_fit(sized_job, sized_choices);
  answer.largest = {dimension, found < least ? 0 : found, found == most};
  return answer;
}

Answer answer_plan(const Job& job, const Choices& choices) {
  const Ranking ranking = rank_plans(job, choices);
  const std::optional<Prediction>& found = ranking.fastest ? ranking.fastest : ranking.nearest;
  Answer answer = explain(job, choices, (found ? *found : find_leanest(job, choices)).strategy,
                          ranking.fastest ? AdviceLevel::mistakes : AdviceLevel::all);
  answer.was_searched = ranking.had_choice;
  if (job.cluster.gpus > 1 && !(choices.tensor_ranks && choices.pipeline_stages) && fixes_degrees(choices) &&
      traits_of(choices.stack).has_model_parallelism()) {
    const char* const cause = choices.grad_accum    ? "--grad-accum"
                              : choices.shard_ranks ? "shard_group"
                              : choices.micro_batch ? "--micro-batch"
                                                    : "--sharding";
    answer.assumptions.push_back(fmt::format("--tp {} --pp {}, which are not searched once {} is given",
                                             choices.degrees().tensor, choices.degrees().pipeline, cause));
  }
  const auto as_change = [&](const Prediction& alternative) {
    Change change = change_to(job, answer.prediction.strategy, alternative);
    for (const Setting setting : answer.prediction.strategy.settings.given()) {
      if (!alternative.strategy.settings[setting])
        change.flags += fmt::format(" --set {}=default", rule_of(setting).key);
    }
    change.flags = std::string(trim(change.flags));
    return change;
  };
  if (ranking.too_large) answer.too_large = as_change(*ranking.too_large);
  std::ranges::transform(ranking.roomier, std::back_inserter(answer.roomier), as_change);
  if (!ranking.fastest && answer.prediction.verdict != Verdict::invalid)
    add_wider_changes(answer, choices, leaves_all_open(choices), AdviceLevel::all);
  return answer;
}

WholeJob whole_job_of(const Answer& answer, int64_t updates, int64_t mean_tokens) {
  Job typical = answer.job;
  if (!traits_of(answer.prediction.strategy.stack).pads_samples)
    typical.workload.seq_len = std::max<int64_t>(2, mean_tokens);
  return {updates, static_cast<double>(updates) * predict(typical, answer.prediction.strategy).step_seconds};
}

}  // namespace headroom
