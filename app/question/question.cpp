#include "app/question/question.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "app/question/cluster_flags.h"
#include "data/batches.h"
#include "models/families/families.h"
#include "models/hub/repository.h"
#include "models/preset_names.h"
#include "planner/job/plan_file.h"
#include "planner/stacks/hf/dialects.h"
#include "planner/stacks/stacks.h"
#include "run/checkpoints/first_adapter.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

int64_t read_checkpointing(const std::string& text, const Model& model) {
  if (is_among(lowercase(text), "none false off no")) return 0;
  if (is_among(lowercase(text), "full selective true on yes")) return model.layers;
  if (const std::optional<int64_t> layers = parse_number<int64_t>(text, 0, model.layers)) return *layers;
  throw InputError(
      fmt::format("--checkpointing: '{}' must be none, selective, full, or a number of layers up to the model's {}",
                  text, model.layers));
}

// A plan's stages and accumulation are for its own degrees.
void read_degrees(const StrategyFlags& flags, Choices& choices) {
  const Degrees before = choices.degrees();
  if (flags.tensor_degree) choices.tensor_ranks = flags.tensor_degree;
  if (flags.pipeline_degree) choices.pipeline_stages = flags.pipeline_degree;
  if (flags.stage_layers || choices.degrees().pipeline != before.pipeline) choices.stage_layers.clear();
  const std::string list = flags.stage_layers.value_or("");
  for (const std::string_view count : split(list, ',')) {
    const std::optional<int64_t> layers = parse_number<int64_t>(count, 1, kMostLayers);
    if (!layers || std::ssize(choices.stage_layers) == kMostStages)
      throw InputError(
          fmt::format("--stage-layers: '{}' must be up to {} numbers of layers, as in 11,11,10", list, kMostStages));
    choices.stage_layers.push_back(*layers);
  }
  if (!choices.stage_layers.empty() && !flags.pipeline_degree)
    choices.pipeline_stages = std::ssize(choices.stage_layers);
  if (choices.degrees() != before) choices.grad_accum.reset();
}

// Counts of layers name their kinds of offload too, unless --offload does.
void take_native_settings(const StrategyFlags& flags, Choices& choices) {
  const auto take = [&choices](Setting setting) { return std::exchange(choices.settings[setting], {}); };
  if (const auto depth = take(Setting::prefetch_depth)) choices.prefetch_depth = depth;
  if (const auto tokens = take(Setting::loss_chunk_tokens)) choices.loss_chunk_tokens = tokens;
  if (const auto ranks = take(Setting::shard_group)) choices.shard_ranks = ranks;
  if (const auto tokens = take(Setting::tile_tokens)) choices.tile_tokens = tokens;
  if (const auto layers = take(Setting::drive_layers)) choices.drive_layers = layers;
  if (const auto dtype = traits_of(choices.stack).is_executed ? take(Setting::grad_dtype) : std::nullopt)
    choices.host_gradient_dtype = static_cast<DType>(*dtype);
  if (flags.offload) choices.partial_offload = {};
  for (const auto& [setting, layers, kind] :
       {std::tuple(Setting::optimizer_offload_layers, &OffloadedLayers::optimizer, &Offload::optimizer),
        {Setting::params_offload_layers, &OffloadedLayers::params, &Offload::params},
        {Setting::activations_offload_layers, &OffloadedLayers::activations, &Offload::activations}}) {
    const std::optional<int64_t> count = take(setting);
    if (!count) continue;
    choices.partial_offload.*layers = *count;
    Offload offload = choices.offload.value_or(Offload{});
    offload.*kind = offload.*kind || !flags.offload;
    choices.offload = offload;
  }
}

void read_lora(const StrategyFlags& flags, Choices& choices) {
  if (flags.tuning) choices.tuning = parse_name<Tuning>(*flags.tuning, "--tuning");
  if (!flags.tuning && choices.tuning == Tuning::full &&
      (flags.lora_rank || flags.lora_alpha || flags.lora_dropout || flags.lora_targets || flags.saved_modules))
    throw InputError("--tuning: the --lora flags and --modules-to-save need --tuning lora or qlora");
  LoraChoices& lora = choices.lora;
  lora = {flags.lora_rank ? flags.lora_rank : lora.rank, flags.lora_alpha ? flags.lora_alpha : lora.alpha,
          flags.lora_dropout.value_or(lora.dropout), flags.lora_targets.value_or(lora.targets),
          flags.saved_modules.value_or(lora.saved_modules)};
}

// The native stack goes by the modules' names. The emulated ones ask only about the embedding and the head, since the
// norms take next to no memory.
void settle_saved_modules(const Model& model, Choices& choices) {
  std::string& names = choices.lora.saved_modules;
  std::optional<int64_t>& setting = choices.settings[Setting::modules_to_save];
  if (names.empty() && !setting) return;
  check_saved_modules(model, names);
  const std::vector<std::string_view> listed = split(names, ',');
  std::set<std::string> all(listed.begin(), listed.end());
  int64_t ends = 0;
  for (const auto& [bit, module] :
       {std::pair(SavedModules::embedding, embedding_module(model)), {SavedModules::head, head_module(model)}}) {
    if ((static_cast<uint64_t>(setting.value_or(0)) & static_cast<uint64_t>(bit)) != 0) all.emplace(module);
    if (all.contains(std::string(module))) ends += static_cast<int64_t>(bit);
  }
  const bool goes_by_names = traits_of(choices.stack).is_executed;
  setting = goes_by_names ? std::nullopt : std::optional(ends);
  names = goes_by_names ? join(std::vector(all.begin(), all.end()), ",") : "";
}

// A stored adapter fixes its own shape, and names its base.
void fill_from_adapter(Flags& flags) {
  const auto [lora, base] = read_first_adapter(flags.train.adapter);
  if (!flags.model && flags.hub_commit.empty()) flags.hub_commit = base.revision;
  flags.model = flags.model.value_or(base.name);
  StrategyFlags& strategy = flags.strategy;
  if (lowercase(strategy.tuning.value_or("")) == "full" || flags.train.from_scratch)
    throw InputError("--adapter: goes on from an adapter and its base, so leave out --tuning full and --from-scratch");
  const auto fill = [](auto& given, const auto& stored, const char* flag) {
    if (given && *given != stored)
      throw InputError(fmt::format("{}: is {}, but the adapter's is '{}'; leave it out", flag, *given, stored));
    given = stored;
  };
  fill(strategy.lora_rank, lora.rank, "--lora-rank");
  fill(strategy.lora_alpha, lora.alpha, "--lora-alpha");
  // The adapter's tensors show whether these two are right.
  strategy.lora_targets = strategy.lora_targets.value_or(lora.targets);
  strategy.saved_modules = strategy.saved_modules.value_or(lora.saved_modules);
  strategy.lora_dropout = strategy.lora_dropout.value_or(lora.dropout);
  if (flags.plan_file.empty()) strategy.tuning = strategy.tuning.value_or("lora");
}

// A job that was written for Trainer counts on peft's defaults for what it leaves out.
void take_peft_defaults(const Model& model, LoraChoices& lora) {
  lora.rank = lora.rank.value_or(Lora().rank);
  lora.alpha = lora.alpha.value_or(Lora().alpha);
  if (lora.targets.empty()) lora.targets = hf::dialect_of(model).lora_targets;
}

void read_choices(const StrategyFlags& flags, const Model& model, Choices& choices) {
  if (flags.objective) choices.objective = parse_name<Objective>(*flags.objective, "--objective");
  if (flags.precision) choices.precision = parse_name<Precision>(*flags.precision, "--precision");
  choices.keeps_precision = choices.precision.has_value();
  if (flags.sharding) choices.sharding = parse_name<Sharding>(*flags.sharding, "--sharding");
  if (flags.offload) choices.offload = parse_offload(*flags.offload, "--offload");
  if (flags.checkpointing) {
    choices.checkpointed_layers = read_checkpointing(*flags.checkpointing, model);
    choices.checkpointing_is_selective = lowercase(*flags.checkpointing) == "selective";
  }
  if (flags.attention) choices.attention = parse_name<Attention>(*flags.attention, "--attention");
  if (flags.loss) choices.loss = parse_name<Loss>(*flags.loss, "--loss");
  if (flags.kernels && !traits_of(choices.stack).is_executed)
    throw InputError(
        "--kernels: this chooses among the native stack's kernels; on other stacks, use --set kernels=liger");
  if (flags.kernels) choices.kernels = parse_kernels(*flags.kernels, "--kernels");
  if (flags.optimizer) choices.optimizer = parse_name<Optimizer>(*flags.optimizer, "--optimizer");
  read_degrees(flags, choices);
  if (flags.micro_batch || flags.grad_accum) {
    choices.micro_batch = flags.micro_batch;
    choices.grad_accum = flags.grad_accum;
  }
  read_lora(flags, choices);
  for (const std::string& setting : flags.settings) choices.settings.read(setting, choices.stack, "--set");
  take_native_settings(flags, choices);
  settle_saved_modules(model, choices);
}

// Flags win over the plan.
void fill_from_plan(Flags& flags, StoredPlan& plan) {
  HardwareFlags& hardware = flags.hardware;
  flags.model = flags.model.value_or(plan.model_name);
  flags.seq_len = flags.seq_len.value_or(plan.workload.seq_len);
  flags.global_batch = flags.global_batch.value_or(plan.workload.global_batch);
  if (!hardware.gpus && !hardware.nodes) hardware.nodes = plan.nodes;
  hardware.gpus = hardware.gpus.value_or(plan.gpus);
  flags.train.packs = flags.train.packs || plan.packs;
  flags.train.is_deterministic = flags.train.is_deterministic || plan.workload.is_deterministic;
  if (!plan.workload.clips) flags.max_grad_norm = flags.max_grad_norm.value_or(0);
  if (flags.global_batch != plan.workload.global_batch || hardware.gpus != plan.gpus) plan.choices.grad_accum.reset();

  hardware.network = hardware.network.value_or(plan.network);
  if (!hardware.host_ram && plan.host_ram_bytes > 0) hardware.host_ram = fmt::format("{}B", plan.host_ram_bytes);

  if (!hardware.offload_dir && !hardware.offload_drive && plan.drive)
    hardware.offload_drive = fmt::format("{}B,{:.0f}B/s", plan.drive->capacity_bytes, plan.drive->bytes_per_second);
  const bool was_for_cpu = plan.device == DeviceKind::cpu;
  if (!hardware.device) hardware.device = was_for_cpu && !hardware.gpu ? "cpu" : "cuda";
  if (hardware.gpu || (lowercase(*hardware.device) == "cpu") != was_for_cpu) return;
  const bool trains_on_own_gpus = flags.command == Command::train && lowercase(*hardware.device) == "cuda";
  if (!was_for_cpu && !trains_on_own_gpus) {
    hardware.gpu = plan.gpu;
    hardware.link = hardware.link.value_or(plan.link);
  }
  if (was_for_cpu && plan.gpu != "cpu") hardware.gpu = plan.gpu;
  hardware.gpu_memory = hardware.gpu_memory.value_or(fmt::format("{}B", plan.gpu_memory_bytes));
}

void check_plan_is_for(const Model& model, const StoredPlan& plan, const std::string& file) {
  if (model.family != plan.model_family || model.parameter_count() != plan.model_parameters ||
      plan.choices.checkpointed_layers > model.layers) {
    throw InputError(fmt::format("{}: was made for {} ({} parameters), and does not suit {} ({}); plan again", file,
                                 plan.model_name, plan.model_parameters, model.name, model.parameter_count()));
  }
}

// Within a tenth, it is the same machine with other programs on it, and simulating the plan again decides.
void check_plan_suits(const Cluster& here, const StoredPlan& plan, const Flags& given) {
  const auto reject_if_larger = [&](int64_t planned_bytes, int64_t real_bytes, const char* what, const char* flag) {
    if (planned_bytes - (planned_bytes / 10) <= real_bytes) return;
    throw InputError(fmt::format(
        "{}: was made for a machine with {} {}, and this one has {}; plan again, or give {} to try the plan here",
        given.plan_file, format_bytes(planned_bytes), what, format_bytes(real_bytes), flag));
  };
  if (!given.hardware.gpu_memory && (plan.device == DeviceKind::cpu) == here.is_cpu())
    reject_if_larger(plan.gpu_memory_bytes, here.card_bytes, "on each device", "--gpu-memory");
  if (!given.hardware.host_ram)
    reject_if_larger(plan.host_ram_bytes, here.host_ram_bytes.value_or(INT64_MAX), "of RAM", "--host-ram");
}

// Left to itself, Trainer keeps the checkpoint's 16 bits and no master, which a plan must not recommend.
void choose_trainer_precision(Question& question) {
  Choices& choices = question.choices;
  const Cluster& cluster = question.job.cluster;
  const bool does_without_master = choices.optimizer == Optimizer::lomo || choices.optimizer == Optimizer::adalomo;
  if (!traits_of(choices.stack).keeps_checkpoint_precision || choices.precision || choices.tuning != Tuning::full ||
      does_without_master || cluster.is_cpu())
    return;
  const bool has_bf16 = cluster.gpu.has_bf16();
  choices.precision = has_bf16 ? Precision::amp_bf16 : Precision::amp_fp16;
  if (choices.sharding > Sharding::ddp) choices.precision = has_bf16 ? Precision::mixed_bf16 : Precision::mixed_fp16;
  question.assumptions.push_back(fmt::format(
      "Trainer's --{}, with weights or a master in fp32; --precision sets another", has_bf16 ? "bf16" : "fp16"));
}

void imply_global_batch(Question& question, bool searches) {
  Choices& choices = question.choices;
  if (!traits_of(choices.stack).has_global_batch && !searches && !(choices.micro_batch && choices.grad_accum)) {
    const int64_t micro_batch = traits_of(choices.stack).default_micro_batch;
    if (!choices.micro_batch && question.largest != Dimension::batch)
      question.assumptions.push_back(fmt::format("--micro-batch {}", micro_batch));
    // Fewer would leave a pipeline part empty, and its memory too low.
    const int64_t grad_accum = choices.degrees().pipeline;
    if (!choices.grad_accum) question.assumptions.push_back(fmt::format("--grad-accum {}", grad_accum));
    choices.micro_batch = choices.micro_batch.value_or(question.largest == Dimension::batch ? 1 : micro_batch);
    choices.grad_accum = choices.grad_accum.value_or(grad_accum);
  }
  const int64_t usual = rules_of(choices.stack).training_defaults.global_batch(question.samples_in_data);
  const int64_t samples = implied_global_batch(choices, question.job.cluster.gpus, usual);
  if (samples > kLargestBatch) {
    throw InputError(fmt::format("--micro-batch, --grad-accum and --gpus make {} samples an update; the most is {}",
                                 samples, kLargestBatch));
  }
  question.job.workload.global_batch = samples;
  if ((choices.micro_batch && (choices.grad_accum || forbids_accumulation(choices))) ||
      question.largest == Dimension::batch)
    return;
  question.assumptions.push_back(
      fmt::format("--global-batch {}{}", samples, samples == question.samples_in_data ? ", all of the data" : ""));
}

// Planning needs only the shapes, so a preset can stand in for a model that the Hub does not give.
ModelSource find_model_or_preset(const Flags& flags, const std::string& name, std::vector<std::string>& assumptions) {
  try {
    return find_model(name, flags.hub_commit);
  } catch (const std::runtime_error&) {
    std::error_code ignored;
    if (flags.command == Command::train || !is_hub_id(name) || fs::exists(name, ignored)) throw;
    const std::optional<ModelSource> preset = preset_standing_for(name);
    if (!preset) throw;
    assumptions.push_back(fmt::format("{} cannot be had from the Hub, so it is taken by its name to be {}", name,
                                      preset_named_like(name)));
    return *preset;
  }
}

}  // namespace

std::optional<bool> choice_to_trace(const StrategyFlags& flags, Stack stack, Settings settings) {
  if (!stack_has(stack, Setting::traced)) return false;
  for (const std::string& setting : flags.settings) {
    if (lowercase(trim(setting)).starts_with(rule_of(Setting::traced).key)) settings.read(setting, stack, "--set");
  }
  const std::optional<int64_t> value = settings[Setting::traced];
  return value ? std::optional(*value != 0) : std::nullopt;
}

bool take_stored_head(Question& question, bool compares_all) {
  if (!untie_stored_head(question.source, *question.job.model, compares_all)) return false;
  question.job.model = std::make_shared<Model>(describe_model(question.source));
  question.assumptions.emplace_back(
      "The head is untied, whatever config.json says, since the weights hold one of its own");
  return true;
}

Question resolve_question(Flags flags) {
  const Flags given = flags;
  std::optional<StoredPlan> plan;
  if (!flags.plan_file.empty()) {
    const Json json = read_json_file(flags.plan_file);
    plan = read_plan(JsonFields(json, flags.plan_file));
    fill_from_plan(flags, *plan);
  }
  if (!flags.train.adapter.empty()) fill_from_adapter(flags);
  if (!flags.model)
    throw InputError("--model is required: a preset from `headroom models`, a Hub id, a folder or a config.json");

  Question question;
  question.source = find_model_or_preset(flags, *flags.model, question.assumptions);
  Job& job = question.job;
  if (plan) question.choices = plan->choices;
  Stack& stack = question.choices.stack;
  if (flags.strategy.stack) {
    const auto named = parse_name<Stack>(*flags.strategy.stack, "--stack");
    if (named != stack) question.choices.settings = {};
    stack = named;
  } else if (!plan && (flags.command <= Command::check || !flags.emit_folder.empty())) {
    stack = Stack::hf;
  }
  const bool may_change_stack = !flags.strategy.stack && !plan && flags.command != Command::train;
  job.model = std::make_shared<Model>(describe_or_trace_model(
      question.source,
      choice_to_trace(flags.strategy, may_change_stack ? Stack::hf : stack, question.choices.settings)));
  if (job.model->trace && !stack_has(stack, Setting::traced)) {
    stack = Stack::hf;
    question.assumptions.emplace_back(
        "--stack hf, since `headroom train` has no traced models; --emit FOLDER writes the files for Trainer");
  }
  if (!flags.train.from_scratch && !job.model->trace)
    take_stored_head(question, /*compares_all=*/flags.command == Command::train);
  job.cluster = resolve_cluster(flags.hardware, flags.command == Command::train, question.assumptions);
  if (plan) {
    check_plan_is_for(*job.model, *plan, flags.plan_file);
    if (flags.command == Command::train && job.cluster.device != DeviceKind::dry)
      check_plan_suits(job.cluster, *plan, given);
  }
  if (flags.command == Command::train && !traits_of(stack).is_executed)
    throw InputError(
        fmt::format("--stack: `train` runs the native stack, and only `fit` and `plan` take {}", name_of(stack)));
  read_choices(flags.strategy, *job.model, question.choices);
  Choices& choices = question.choices;
  if (!flags.train.from.empty()) take_peft_defaults(*job.model, choices.lora);
  // A plan whose degrees took every GPU had nothing to shard.
  const bool was_split = plan && plan->choices.degrees().ranks() == plan->gpus && plan->gpus > 1;
  if (was_split && !flags.strategy.sharding && choices.sharding == Sharding::none &&
      data_ranks(job, choices.degrees()) > 1)
    choices.sharding = Sharding::zero1;
  check_stack_has(job, choices);
  if (job.cluster.drive && !traits_of(stack).is_executed) {
    throw InputError(fmt::format("{}: is for the native stack; DeepSpeed's NVMe offload is --set offload_device=nvme",
                                 flags.hardware.offload_dir ? "--offload-dir" : "--offload-drive"));
  }
  if (!flags.train.adapter.empty() && !traits_of(stack).is_executed)
    throw InputError("--adapter: is for the native stack");
  question.allowed = parse_allowed(flags.allowed);
  if (flags.largest) question.largest = parse_name<Dimension>(*flags.largest, "--max");

  job.workload = {.seq_len = flags.seq_len.value_or(0),
                  .global_batch = flags.global_batch.value_or(0),
                  .saves = !flags.no_save,
                  .clips = flags.max_grad_norm != 0,
                  .is_deterministic = flags.train.is_deterministic};
  question.packs = flags.train.packs;
  question.vouched_for = flags.without;
  return question;
}

void complete_workload(Question& question, bool searches) {
  Job& job = question.job;
  if (job.workload.global_batch == 0) imply_global_batch(question, searches);
  if (searches) choose_trainer_precision(question);
  // Offload would move memory to where it already is.
  if (job.cluster.gpu.shares_host_memory) question.choices.offload = question.choices.offload.value_or(Offload{});
  if (question.largest == Dimension::seq_len) job.workload.seq_len = 2;
  if (job.workload.seq_len == 0) throw InputError("--seq-len is required: the tokens in the longest sample");
  if (question.packs) job.workload.samples_per_sequence = most_samples_in_a_packed_sequence(job.workload.seq_len);
  const int64_t tokens = with_defaults(job, question.choices).micro_batch * job.workload.seq_len;
  if (tokens > kMostMicroBatchTokens) {
    throw InputError(fmt::format("--micro-batch and --seq-len make {} tokens at once; the most is {}", tokens,
                                 kMostMicroBatchTokens));
  }
}

Answer ask(Question question, bool searches) {
  complete_workload(question, searches);
  Job& job = question.job;
  if (searches) take_allowed_changes(job, question.choices, question.allowed, question.assumptions);
  Answer answer = question.largest ? answer_largest(job, question.choices, *question.largest)
                  : searches       ? answer_plan(job, question.choices)
                                   : answer_fit(job, question.choices, question.advice);
  answer.assumptions.insert(answer.assumptions.begin(), question.assumptions.begin(), question.assumptions.end());
  drop_vouched_for(question.vouched_for, answer.not_modelled, answer.assumptions);
  return answer;
}

}  // namespace headroom
