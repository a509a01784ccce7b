#include "app/check/examination.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "app/check/named_model.h"
#include "hw_profiles/this_machine.h"
#include "importers/readers/readers.h"
#include "planner/stacks/hf/behaviour.h"
#include "planner/stacks/stacks.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

using setup::Fact;

// More than this many kinds of finding bury the ones that matter.
constexpr size_t kMostKindsOfFinding = 6;

Flags parse(const std::vector<std::string>& words) { return parse_flags(words).value_or(Flags()); }

std::vector<std::string> with_settings(const setup::Reading& reading, const std::vector<std::string>& own_words) {
  std::vector<std::string> words = {own_words.front()};
  for (const setup::ReadSetting& setting : reading.settings) words.push_back(setting.flag + "=" + setting.value);
  words.insert(words.end(), own_words.begin() + 1, own_words.end());
  return words;
}

// Drops the needs that the user's flags supply, and the settings that those override or that are still needed.
void apply_overrides(const std::vector<std::string>& own_words, const Flags& given, setup::Reading& reading) {
  std::set<std::string> names;
  for (const std::string& word : own_words) names.insert(word.substr(0, word.find('=')));
  for (const std::string& setting : given.strategy.settings) names.insert(setting.substr(0, setting.find('=')));
  if (given.seq_len) names.insert("--seq-len");
  if (given.strategy.micro_batch) names.insert("--micro-batch");
  if (given.strategy.grad_accum) names.insert("--grad-accum");
  if (given.strategy.lora_rank) names.insert("--lora-rank");
  if (given.strategy.lora_dropout) names.insert("--lora-dropout");
  if (given.strategy.lora_targets) names.insert("--lora-targets");
  std::erase_if(reading.missing, [&names](const setup::Need& need) { return names.contains(need.name()); });
  for (const setup::Need& need : reading.missing) names.insert(need.name());
  // These two describe the machine. How much of it is used is the launcher's to say.
  std::erase_if(reading.settings, [&names](const setup::ReadSetting& setting) {
    const bool is_launchers = is_among(setting.flag, "--gpus --nodes") && setting.default_of.empty();
    return names.contains(setting.name()) && !is_launchers;
  });
}

// A finding stands at the setting that its fix would change.
void place_findings(const setup::Reading& reading, std::vector<Finding>& findings) {
  for (Finding& finding : findings) {
    const std::vector<std::string_view> words = split(finding.fix, ' ');
    for (size_t index = 0; index + 1 < words.size() && finding.origin.file.empty(); ++index) {
      const std::string_view name =
          words[index] == "--set" ? words[index + 1].substr(0, words[index + 1].find('=')) : words[index];
      if (const setup::ReadSetting* setting = reading.find(name)) finding.origin = setting->origin;
    }
    if (is_among(finding.code, "unsupported-attention unsupported-dtype oversized-gpu long-sequence")) continue;
    const setup::ReadSetting* const fallback =
        reading.find(finding.code == "large-logits" ? "--micro-batch" : "--sharding");
    if (finding.origin.file.empty() && fallback != nullptr) finding.origin = fallback->origin;
  }
}

void compare_with_log(Examination& examination) {
  const Fact* const failure = examination.facts.find("log.failure");
  const std::optional<Verdict> predicted = examination.verdict_as_modelled();
  if (failure == nullptr || !examination.answer || predicted == Verdict::invalid) return;
  // A tight job may well run out, and one that runs out on the GPU may have run out on the host first.
  const bool disagrees = predicted == Verdict::fits || (predicted == Verdict::tight && failure->value == "other");
  if (!disagrees) return;
  const std::string message =
      failure->value == "other"
          ? "This log shows a failure that is not for lack of memory, as far as headroom can tell."
          : "This log shows a failure that the prediction does not. Check --seq-len, --host-ram, the versions, and "
            "nvidia-smi for other programs.";
  examination.not_modelled.push_back({"log", message, false, failure->origin()});
}

void gather_unmodelled(Examination& examination, const std::vector<std::string>& vouched_for) {
  std::vector<Unmodelled>& items = examination.not_modelled =
      setup::find_unmodelled(examination.facts, examination.reading);
  compare_with_log(examination);
  drop_vouched_for(vouched_for, items, examination.answer ? examination.answer->assumptions : examination.facts.notes);
  if (!examination.answer) return;
  items.insert(items.end(), examination.answer->not_modelled.begin(), examination.answer->not_modelled.end());
  if (const Fact* model = examination.facts.find("arg.model_name_or_path");
      model != nullptr && !items.empty() && items.back().name == kFamilyItem)
    items.back().origin = model->origin();
  examination.answer->not_modelled = items;
}

void gather_findings(Examination& examination) {
  std::vector<Finding>& findings = examination.findings = examination.reading.findings;
  if (examination.answer) {
    std::vector<Finding> simulated = examination.answer->findings;
    place_findings(examination.reading, simulated);
    for (Finding& finding : simulated) {
      if (finding.code != "zero-init-off" || examination.facts.find("arg.model_quantization_config") == nullptr)
        continue;
      finding.message =
          "transformers does not partition a quantised checkpoint as it loads, so every rank holds the whole model.";
      finding.fix = "save the dequantised model once, and train from that copy";
    }
    findings.insert(findings.end(), simulated.begin(), simulated.end());
  }
  const auto urgency = [](const Finding& finding) {
    if (finding.severity == Severity::error) return 0;
    return is_among(finding.code,
                    "unused-gpus zero-init-off no-wrap misspelt-option ignored-option not-strict-json set-twice")
               ? 1
           : finding.gpu_bytes + finding.host_bytes > 0 ? 2
                                                        : 3;
  };
  std::ranges::stable_sort(findings, {}, urgency);
  std::set<std::string> codes;
  std::erase_if(findings, [&codes](const Finding& finding) {
    if (codes.size() < kMostKindsOfFinding) codes.insert(finding.code);
    return !codes.contains(finding.code);
  });
  if (!examination.answer) return;

  Prediction& prediction = examination.answer->prediction;
  examination.answer->findings = findings;
  if (!findings.empty() && findings.front().severity == Severity::error) {
    prediction.verdict = Verdict::invalid;
    prediction.phase = Phase::load;
  }
}

// The user's flags, after any that the launch script has in a `# headroom:` line.
std::vector<std::string> own_words_of(const setup::Facts& facts, const CheckRequest& request) {
  std::vector<std::string> words = request.words;
  const Fact* const directive = facts.find("launch.flags");
  if (directive == nullptr) return words;
  const std::vector<std::string> more = split_flags(directive->value);
  try {
    std::vector<std::string> alone = {"fit"};
    alone.insert(alone.end(), more.begin(), more.end());
    if (std::ranges::count(more, "--help") + std::ranges::count(more, "-h") > 0 || parse(alone).json)
      throw InputError("it takes only the flags of a set-up");
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}:{}: {}", directive->file.string(), directive->line, error.what()));
  }
  words.insert(words.begin() + 1, more.begin(), more.end());
  return words;
}

Settings settings_of(const Flags& flags) {
  Settings settings;
  for (const std::string& setting : flags.strategy.settings) settings.read(setting, Stack::hf, "--set");
  return settings;
}

// `--set trl=VERSION` says that a script which is not here uses that framework.
std::optional<setup::Framework> framework_named_by(const Flags& flags) {
  const Settings settings = settings_of(flags);
  std::optional<setup::Framework> named;
  for (const setup::Framework framework : all_of<setup::Framework>()) {
    const std::optional<Setting> version = setup::table_of(framework).version_setting();
    if (version && settings[*version]) named = framework;
  }
  return named;
}

setup::Surroundings surroundings_of(const Flags& flags, setup::Reading& reading) {
  setup::Surroundings surroundings{.settings = settings_of(flags),
                                   .is_cpu = lowercase(flags.hardware.device.value_or("")) == "cpu",
                                   .gpus = flags.hardware.gpus.value_or(0),
                                   .nodes = flags.hardware.nodes.value_or(0)};
  if (flags.hardware.gpu) {
    surroundings.has_bf16 = find_gpu(*flags.hardware.gpu).has_bf16();
  } else if (const std::vector<InstalledGpu> installed =
                 surroundings.is_cpu ? std::vector<InstalledGpu>() : installed_gpus();
             !installed.empty()) {
    surroundings.has_bf16 = GpuProfile{.compute_capability = installed.front().compute_capability}.has_bf16();
    surroundings.gpus_per_node_here = std::ssize(installed);
  } else if (!surroundings.is_cpu) {
    reading.ask("--gpu", "this machine has none, and the files name none; nvidia-smi's output will do too");
  }
  if (flags.strategy.objective)
    surroundings.objective = parse_name<Objective>(*flags.strategy.objective, "--objective");
  if (flags.strategy.tuning) surroundings.tuning = parse_name<Tuning>(*flags.strategy.tuning, "--tuning");
  return surroundings;
}

// Figures that were pasted for one card say nothing about another card, so they are dropped.
void forget_other_card(const HardwareFlags& given, setup::Reading& reading) {
  const std::string pasted = reading.value_of("--gpu");
  const bool is_cpu = lowercase(given.device.value_or("")) == "cpu";
  if (!is_cpu && (!given.gpu || pasted.empty() || find_gpu(*given.gpu).name == pasted)) return;
  std::erase_if(reading.settings, [](const auto& setting) { return is_among(setting.flag, "--gpu --gpu-memory"); });
  std::erase_if(reading.missing, [](const auto& need) { return is_among(need.flag, "--gpu --gpu-memory"); });
}

}  // namespace

std::optional<Verdict> Examination::verdict() const {
  const std::optional<Verdict> as_modelled = verdict_as_modelled();
  return as_modelled ? std::optional(verdict_despite(not_modelled, *as_modelled)) : std::nullopt;
}

std::optional<Verdict> Examination::verdict_as_modelled() const {
  if (answer) return answer->prediction.verdict;
  if (!findings.empty() && findings.front().severity == Severity::error) return Verdict::invalid;
  return floor ? floor->verdict : std::nullopt;
}

std::pair<Job, Strategy> with_flags(const Examination& examination, const std::string& flags) {
  std::vector<std::string> words = examination.words;
  for (const std::string& word : split_flags(flags)) words.push_back(word);
  if (examination.answer) {
    const Question question = resolve_question(parse(words));
    Job job = question.job;
    job.workload = examination.answer->job.workload;
    return {job, with_defaults(job, question.choices)};
  }
  const Flags given = parse(words);
  const StrategyFlags& chosen = given.strategy;
  // Without a card, only the host can be found too small.
  Job job{.cluster = {.gpu = find_gpu(given.hardware.gpu.value_or("h100-80gb")),
                      .gpus = given.hardware.gpus.value_or(1),
                      .nodes = given.hardware.nodes.value_or(1)}};
  if (!given.hardware.gpu) job.cluster.gpu.capacity_bytes = int64_t{1} << 56U;
  if (given.hardware.gpu_memory)
    job.cluster.gpu.capacity_bytes = parse_bytes(*given.hardware.gpu_memory, "--gpu-memory");
  if (given.hardware.host_ram) job.cluster.host_ram_bytes = parse_bytes(*given.hardware.host_ram, "--host-ram");
  Strategy strategy =
      with_given({.stack = Stack::hf,
                  .tuning = parse_name<Tuning>(chosen.tuning.value_or("full"), "--tuning"),
                  .optimizer = parse_name<Optimizer>(chosen.optimizer.value_or("adamw"), "--optimizer")},
                 Strategy{.precision = parse_name<Precision>(chosen.precision.value_or("fp32"), "--precision"),
                          .sharding = parse_name<Sharding>(chosen.sharding.value_or("none"), "--sharding"),
                          .offload = parse_offload(chosen.offload.value_or("none"), "--offload")});
  strategy.settings = settings_of(given);
  return {job, strategy};
}

Examination examine(setup::Workspace& workspace, const CheckRequest& request) {
  Examination examination{.facts = setup::read_files(workspace, request.files)};
  setup::Facts& facts = examination.facts;
  setup::Reading& reading = examination.reading;
  if (facts.find({"launch.launcher", "place.arg", "place.ds", "place.fsdp", "accelerate.distributed_type",
                  "empty.accelerate.distributed_type", "accelerate.num_processes", "script.load", "script.trainer"}) ==
      nullptr)
    throw InputError("none of these files says how the job is run; add its launch script, or a config");
  const std::vector<std::string> own_words = own_words_of(facts, request);
  const Flags given = parse(own_words);
  if (const std::optional<setup::Framework> named = framework_named_by(given);
      named && facts.framework() == setup::Framework::trainer)
    facts = setup::read_files(workspace, request.files, named);

  setup::read_surroundings(facts, reading);
  forget_other_card(given.hardware, reading);
  setup::Surroundings surroundings = surroundings_of(parse(with_settings(reading, own_words)), reading);
  const std::optional<Model> model = read_model(given, examination);
  if (model)
    std::tie(surroundings.checkpoint_dtype, surroundings.layers) = std::pair(model->checkpoint_dtype, model->layers);
  setup::read_job(facts, surroundings, reading);
  const std::string stack = reading.find("--stack") == nullptr ? "hf" : reading.value_of("--stack");
  if (lowercase(given.strategy.stack.value_or(stack)) != stack)
    throw InputError(fmt::format("--stack: these files are {}'s, which is the {} stack", facts.table().title(), stack));
  setup::find_mistakes(facts, surroundings, reading);
  if (model) keep_known_targets(*model, examination);
  const setup::Reading as_written = reading;
  apply_overrides(own_words, given, reading);

  examination.words = with_settings(reading, own_words);
  if (reading.processes > 0)
    examination.words.insert(examination.words.end(),
                             {fmt::format("--gpus={}", reading.processes),
                              fmt::format("--nodes={}", reading.processes == 1 ? 1 : reading.nodes)});
  if (model && reading.missing.empty()) {
    Question question = resolve_question(parse(examination.words));
    question.advice = request.advice;
    Answer& answer = examination.answer.emplace(ask(std::move(question), /*searches=*/false));
    answer.assumptions.insert(answer.assumptions.begin(), facts.notes.begin(), facts.notes.end());
  } else {
    setup::Reading unsimulated = as_written;
    // A placeholder for an unknown value must be neither explained nor criticised.
    for (const setup::Need& need : as_written.missing)
      std::erase_if(unsimulated.settings, [&need](const auto& setting) { return setting.name() == need.name(); });
    setup::find_mistakes_without_model(surroundings, unsimulated);
    reading.findings = unsimulated.findings;
    examination.explanation = setup::explain(unsimulated);
    const auto bears_on_floor = [](const setup::Need& need) {
      return is_among(need.flag, "--tuning --precision --sharding --optimizer");
    };
    if (const int64_t parameters = given.parameters.value_or(model ? model->parameter_count() : 0);
        parameters > 0 && reading.processes > 0 && std::ranges::none_of(reading.missing, bears_on_floor)) {
      const auto [job, strategy] = with_flags(examination, "");
      examination.floor = floor_of(parameters, job, strategy);
    }
  }
  gather_findings(examination);
  gather_unmodelled(examination, given.without);
  return examination;
}

}  // namespace headroom
