#include "app/question/flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>

#include "app/question/report_options.h"
#include "importers/readers/shell.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

// A context of 4k has 4,096 tokens.
std::string in_tokens(const std::string& text) {
  const std::optional<int64_t> count = lowercase(text).ends_with('k')
                                           ? parse_number<int64_t>(text.substr(0, text.size() - 1), 1, kLongestSequence)
                                           : std::nullopt;
  return count ? std::to_string(*count * 1024) : text;
}

std::string without_multiple(const std::string& text) {
  const std::optional<double> count = parse_with_unit(text, multiple_named);
  return count ? fmt::format("{:.0f}", *count) : text;
}

// Decimal only: CLI11's own conversion reads 010 as octal, and its range check lets NaN through.
template <typename Number, typename Target>
void add_number(CLI::App& app, const std::string& names, Target& target, Number least, Number most,
                const std::string& help, std::string (*in_digits)(const std::string&) = nullptr) {
  const auto store = [&target, least, most, in_digits,
                      flag = names.substr(0, names.find(','))](const std::string& text) {
    const std::optional<Number> value = parse_number(in_digits == nullptr ? text : in_digits(text), least, most);
    if (!value) {
      throw InputError(fmt::format("{}: '{}' must be a {}number from {} to {}", flag, text,
                                   std::is_integral_v<Number> ? "whole " : "", least, most));
    }
    const Number number = *value;
    target = number;
  };
  app.add_option_function<std::string>(names, store, help)->type_name(std::is_integral_v<Number> ? "N" : "X");
}

template <typename Enum>
std::string listed_names() {
  return fmt::format("{}", fmt::join(names_of(Enum{}), ", "));
}

void add_job_flags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Job");
  app.add_option("--model,--model_name_or_path", flags.model, "A preset, a Hub id, a folder or a config.json");
  add_number<int64_t>(app, "--seq-len,--model_max_length", flags.seq_len, 2, kLongestSequence,
                      "Tokens in the longest sample; 4k is 4096", in_tokens);
  add_number<int64_t>(app, "--global-batch", flags.global_batch, 1, kLargestBatch,
                      "Samples in one update [128, or fewer for little data]");
  app.add_option("--plan", flags.plan_file, "Take whatever is not given from this plan.json");
  add_number<double>(app, "--max-grad-norm,--max_grad_norm", flags.max_grad_norm, 0, 1e30,
                     "Clip to this global norm; 0 does not clip [1]");
  app.add_flag("--packing", flags.train.packs, "Fill each sequence with several samples; batches then count sequences");
  app.add_flag("--deterministic", flags.train.is_deterministic,
               "On the native stack, the same bits from every cuda run");
  app.add_flag("--no-save", flags.no_save, "The job never saves its weights");
  app.add_flag("--json", flags.json, "Print one JSON object");
}

void add_hardware_flags(CLI::App& app, HardwareFlags& flags) {
  app.option_defaults()->group("Hardware");
  app.add_option("--gpu", flags.gpu, "A name from `headroom gpus`, or a profile file [this machine's]");
  add_number<int64_t>(app, "--gpus", flags.gpus, 1, kMostGpus, "GPUs in total; on cpu, processes");
  add_number<int64_t>(app, "--nodes", flags.nodes, 1, kMostGpus, "Machines [the fewest with at most 8 GPUs each]");
  app.add_option("--gpu-memory", flags.gpu_memory, "Usable memory of each GPU, as in 24GiB");
  app.add_option("--host-ram", flags.host_ram, "RAM of each node, as in 256GB");
  app.add_option("--offload-dir", flags.offload_dir,
                 "A folder on a fast drive, for offloaded state that RAM cannot hold");
  app.add_option("--offload-drive", flags.offload_drive,
                 "The size and speed of that drive on each node, as in 2TB or 2TB,6GB/s [as measured, or 3GB/s]");
  app.add_option("--margin", flags.margin, "Of each GPU, to leave free, as in 10% or 4GiB [2% on the native stack]");
  app.add_option("--device", flags.device, listed_names<DeviceKind>());
  app.add_option("--link", flags.link, "Between a node's GPUs, as in nvlink3 or pcie4 [the card's]");
  app.add_option("--network", flags.network, "Between nodes, as in 400gbit [the usual for the card]");
}

void add_strategy_flags(CLI::App& app, StrategyFlags& flags) {
  app.option_defaults()->group("Strategy");
  app.add_option("--stack", flags.stack,
                 "native (headroom's runtime), hf (Trainer), torch (a lean loop), megatron (Megatron-LM, nanotron) "
                 "[hf for fit, check and --emit, else native]");
  app.add_option("--precision", flags.precision, listed_names<Precision>());
  app.add_option("--sharding", flags.sharding, listed_names<Sharding>());
  app.add_option("--offload", flags.offload, "none, or a list of optimizer, params, activations");
  app.add_option("--checkpointing", flags.checkpointing, "none, selective, full, or a number of layers");
  app.add_option("--attention", flags.attention, listed_names<Attention>());
  app.add_option("--loss", flags.loss, listed_names<Loss>());
  app.add_option("--kernels", flags.kernels,
                 "On the native stack, the fused GPU kernels to use: all, none, or a list [all]");
  add_number<int64_t>(app, "--micro-batch,--per_device_train_batch_size", flags.micro_batch, 1, kLargestBatch,
                      "Samples on each GPU at once");
  add_number<int64_t>(app, "--grad-accum,--gradient_accumulation_steps", flags.grad_accum, 1, kLargestBatch,
                      "Micro-batches in one update");
  app.add_option("--objective", flags.objective, listed_names<Objective>() + " [sft]");
  app.add_option("--tuning", flags.tuning, listed_names<Tuning>());
  add_number<int64_t>(app, "--lora-rank,--lora_r", flags.lora_rank, 1, kHighestLoraRank, "[16; on other stacks, 8]");
  add_number<double>(app, "--lora-alpha,--lora_alpha", flags.lora_alpha, 0, 1e9,
                     "[twice the rank; on other stacks, 8]");
  add_number<double>(app, "--lora-dropout,--lora_dropout", flags.lora_dropout, 0, 0.99, "[0]");
  app.add_option("--lora-targets,--lora_target_modules", flags.lora_targets,
                 "As in q_proj,v_proj, or all-linear [all-linear; on other stacks, peft's]");
  app.add_option("--modules-to-save,--modules_to_save", flags.saved_modules,
                 "Embeddings, heads and norms to train in full beside the adapters, as in embed_tokens,lm_head");
  app.add_option("--optimizer", flags.optimizer, listed_names<Optimizer>());
  add_number<int64_t>(app, "--tp", flags.tensor_degree, 1, kMostGpus, "Tensor parallelism: GPUs that share each layer");
  add_number<int64_t>(app, "--pp", flags.pipeline_degree, 1, kMostStages, "Pipeline parallelism: stages");
  app.add_option("--stage-layers", flags.stage_layers, "Layers in each stage, as in 11,11,10 [balanced]");
  app.add_option("--set", flags.settings,
                 "KEY=VALUE, as in transformers=4.48 or zero_init=false; see docs/reference.md")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void add_sample_flags(CLI::App& app, TrainFlags& flags) {
  app.add_option("--chat-template", flags.chat_template,
                 "For conversations: a built-in name or a Jinja file [the model's]");
  app.add_option("--overlong", flags.overlong,
                 "For samples past --seq-len: cut, skip, shorten-prompt or refuse [cut, if that loses at most a tenth "
                 "of the targets]");
  app.add_option("--columns", flags.columns,
                 "The data's own names for fields, as in prompt=question,completion=answer");
  app.add_option("--train-on", flags.train_on, "answers; chats, which learns whole chats too; or all [answers]");
  app.add_option("--eval-data", flags.eval_data, "Held-out data, whose loss is taken at the end");
  add_number<double>(app, "--eval-split", flags.eval_split, 0, 0.5, "Or hold out this share of the data");
}

void add_train_flags(CLI::App& app, TrainFlags& flags) {
  constexpr int64_t kMostSteps = 1'000'000'000;
  Hyperparameters& values = flags.hyperparameters;
  app.option_defaults()->group("Training");
  app.add_option("--data,--data_path", flags.data,
                 "Files, folders or Hub datasets, separated by commas; see docs/data.md");
  add_sample_flags(app, flags);
  app.add_option("--from", flags.from, "Take the model, data and hyperparameters from these files of a Trainer job")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  app.add_option("--output,--output_dir", flags.output, "A new folder for the model");
  add_number<int64_t>(app, "--eval-every,--eval_steps", values.eval_every_steps, 1, kMostSteps,
                      "Take it every so many updates too");
  add_number<int64_t>(app, "--steps,--max_steps", flags.steps, 1, kMostSteps, "Updates; overrides --epochs");
  add_number<double>(app, "--epochs,--num_train_epochs", flags.epochs, 1e-6, 1e6, "Passes over the data [3]");
  add_number<double>(app, "--lr,--learning_rate", flags.lr, 0, 1e3, "Peak learning rate [2e-5; with LoRA, 2e-4]");
  app.add_option("--lr-schedule,--lr_scheduler_type", flags.lr_schedule, listed_names<LrSchedule>() + " [linear]");
  add_number<double>(app, "--warmup,--warmup_steps,--warmup_ratio", flags.warmup, 0, kMostSteps,
                     "Updates, or below 1 a share of them [0]");
  add_number<double>(app, "--weight-decay,--weight_decay", values.weight_decay, 0, 1e3,
                     "Of matrices, not of norms or biases [0]");
  add_number<double>(app, "--adam-beta1,--adam_beta1", values.adam_beta1, 0, 0.999999, "[0.9]");
  add_number<double>(app, "--adam-beta2,--adam_beta2", values.adam_beta2, 0, 0.999999, "[0.999]");
  add_number<double>(app, "--adam-eps,--adam_epsilon", values.adam_eps, 1e-30, 1, "[1e-8]");
  add_number<double>(app, "--loss-scale", values.initial_loss_scale, 1, 1e30,
                     "With fp16, the first loss scale [65536]");
  add_number<uint64_t>(app, "--seed", values.seed, 0, UINT64_MAX, "Of sample order, dropout and new weights [42]");
  add_number<double>(app, "--dpo-beta", flags.dpo_beta, 1e-6, 1e3, "How firmly DPO holds to the reference [0.1]");
  app.add_option("--report-to,--report_to", flags.report_to,
                 "Any of tensorboard, wandb and mlflow, separated by commas");
  app.add_flag("--no-shuffle", flags.no_shuffle, "Keep the file's order");
  app.add_flag("--from-scratch", flags.from_scratch, "Start from random weights");
  app.add_option("--adapter", flags.adapter, "Go on from this folder's LoRA adapter, with its rank and targets");
  app.add_flag("--merge", flags.merges, "With LoRA, save the whole model with the adapter merged in");
  add_number<int64_t>(app, "--save-every,--save_steps", values.save_every_steps, 1, kMostSteps,
                      "Updates between checkpoints [500]");
  add_number<int64_t>(app, "--keep-checkpoints,--save_total_limit", values.kept_checkpoints, 1, 1'000'000, "[2]");
}

void add_without_flag(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Job");
  app.add_option("--without", flags.without, "Go on as if the job lacked this item, by the name that the answer gave")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void add_allow_flag(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Strategy");
  app.add_option(
      "--allow", flags.allowed,
      "What may change though it changes the result: a list of precision, optimizer, tuning, global-batch, seq-len");
}

void add_fit_command(CLI::App& fit, Flags& flags) {
  fit.option_defaults()->group("Job");
  CLI::Option* const compare = fit.add_option(
      "--compare", flags.compare, "Show it beside the same set-up with these flags, as in '--checkpointing full'");
  fit.add_option("--max", flags.largest, "batch or seq-len: find the largest that fits")->excludes(compare);
}

void add_check_command(CLI::App& check, Flags& flags) {
  check.option_defaults()->group("Job");
  check
      .add_option(
          "files", flags.files,
          "Launch scripts, configs, the training script, pip freeze, nvidia-smi, logs; a command in quotes; or -")
      ->required()
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  check.add_option("--fix", flags.fix_folder, "Write corrected copies to this new folder");
  add_number<int64_t>(check, "--parameters", flags.parameters, 1, 100'000'000'000'000,
                      "Of a model that headroom cannot read, as in 7B, for a floor on memory", without_multiple);
}

void add_plan_command(CLI::App& plan, Flags& flags) {
  add_allow_flag(plan, flags);
  plan.option_defaults()->group("Job");
  plan.add_option("--out", flags.out_file, "Write the plan to this file");
  plan.add_option("--emit", flags.emit_folder,
                  "Write the job's configs and scripts to this new folder; with --stack native, an sbatch script");
  plan.add_option("--for", flags.emit_for, "The framework of --emit: trainer, trl, axolotl or llama-factory [trainer]");
  add_number<double>(plan, "--tokens", flags.tokens, 1, 1e15,
                     "To train on, as in 500M or 2e9, for the time of the whole job", without_multiple);
  add_train_flags(plan, flags.train);
}

void add_train_command(CLI::App& train, Flags& flags) {
  add_allow_flag(train, flags);
  add_train_flags(train, flags.train);
  train.add_flag("--resume", flags.train.resumes, "Go on from the last checkpoint in --output, if there is one");
  train.add_option("--time-limit", flags.train.time_limit, "Save and stop within this time, as in 12h [Slurm's]");
  train.add_option("--hang-timeout", flags.train.hang_timeout, "End the job when a rank hangs for this long [10m]");
  train.add_flag("--force", flags.train.force, "Run even if it is predicted not to fit");
}

void add_data_flags(CLI::App& app, Flags& flags) {
  TrainFlags& train = flags.train;
  app.add_option("file", train.data, "Anything that `train` takes as --data")->required();
  app.add_option("--model", flags.model, "A preset, a Hub id or a folder, for its tokenizer")->required();
  add_number<int64_t>(app, "--seq-len", flags.seq_len, 2, kLongestSequence, "Tokens in the longest sample; 4k is 4096",
                      in_tokens);
  add_sample_flags(app, train);
  add_number<uint64_t>(app, "--seed", train.hyperparameters.seed, 0, UINT64_MAX, "Of the held-out share [42]");
  app.add_flag("--packing", train.packs, "Fill each sequence with several samples");
  app.add_option("--tuning", flags.strategy.tuning, "full, lora or qlora, which decides the token that ends an answer");
  app.add_option("--objective", flags.strategy.objective, "sft, or dpo for preferences [sft]");
  app.add_option("--out", flags.out_folder, "Write the tokens and labels to this new folder, for another trainer");
  app.add_flag("--json", flags.json, "Print one JSON object");
}

void add_calibrate_flags(CLI::App& app, Flags& flags) {
  app.add_option("--out", flags.out_file, "Write the profile to this file")->required();
  app.add_option("--device", flags.hardware.device, "cuda or cpu [cuda where there is a GPU]");
  app.add_option("--gpu", flags.hardware.gpu, "The profile to start from, for a card that is not built in");
  add_number<int64_t>(app, "--gpus", flags.hardware.gpus, 1, kMostGpusPerNode, "As many as training will use");
  add_number<int64_t>(app, "--rounds", flags.calibration_rounds, 1, 1000, "Times that each thing is measured [7]");
  app.add_flag("--json", flags.json, "Print one JSON object");
}

void add_selftest_flags(CLI::App& app, Flags& flags) {
  app.add_option("--out", flags.out_file, "Write what was measured to this file, as JSON");
  app.add_option("--device", flags.hardware.device,
                 "cuda, cpu, or dry to compile the kernels for --gpu [cuda where there is a GPU]");
  app.add_option("--gpu", flags.hardware.gpu, "A name from `headroom gpus`, or a profile file [this machine's]");
  add_number<int64_t>(app, "--gpus", flags.hardware.gpus, 1, kMostGpusPerNode,
                      "How many to test [all; on cpu, 2 processes]");
  app.add_flag("--json", flags.json, "Print one JSON object");
}

void add_export_flags(CLI::App& app, Flags& flags) {
  app.add_option("folder", flags.files, "A run's output folder or one checkpoint: headroom's, Trainer's or DeepSpeed's")
      ->required()
      ->expected(1);
  app.add_option("--output", flags.train.output, "A new folder for the model");
  app.add_option("--dtype", flags.dtype, "fp32, bf16 or fp16 [the one in config.json]");
  app.add_flag("--merge", flags.train.merges, "With LoRA, write the whole model with the adapter merged in");
  app.add_option("--model", flags.model, "The adapter's base, if it has moved");
  app.add_flag("--json", flags.json, "Print one JSON object");
}

std::vector<std::string> words_of(const CLI::App& app) {
  std::vector<std::string> known;
  for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  return known;
}

[[noreturn]] void reject_unknown(const CLI::App& app, const std::string& word) {
  const std::string command = app.get_parent() == nullptr ? "headroom" : "headroom " + app.get_name();
  const std::string nearest = suggestion(word.substr(0, word.find('=')), words_of(app));
  throw InputError(fmt::format("`{}` does not take '{}'{}", command, word,
                               nearest.empty() ? fmt::format("; see `{} --help`", command) : nearest));
}

void add_commands(CLI::App& app, Flags& flags) {
  app.name("headroom")
      ->description(
          "Tells whether a fine-tuning job fits in memory, finds the fastest plan that does, and trains with it.");
  app.footer("Example:\n  headroom plan --model llama-7b --gpu a100-80gb --gpus 8 --seq-len 2048");
  app.add_flag("--version")->description("Print the version, the LibTorch and the devices found");
  app.allow_extras()->require_subcommand(0, 1);
  // A flag given again wins, so that a suggested change can simply be added to a command.
  app.option_defaults()->take_last();

  const auto add_command = [&](Command command, const char* name, const char* help,
                               const std::string& example) -> CLI::App& {
    CLI::App& added = *app.add_subcommand(name, help);
    added.parse_complete_callback([&flags, command] { flags.command = command; });
    added.footer(std::string(trim(fmt::format("Example:\n  headroom {} {}", name, example))));
    if (command > Command::report) return added;
    add_job_flags(added, flags);
    add_hardware_flags(added, flags.hardware);
    add_strategy_flags(added, flags.strategy);
    if (command != Command::report) add_without_flag(added, flags);
    (command == Command::report ? add_report_flags : add_job_page_flags)(added, flags.report);
    return added;
  };
  const std::string job = "--model llama-7b --gpu a100-80gb --gpus 8 --seq-len 2048";
  add_fit_command(
      add_command(Command::fit, "fit", "Does this exact set-up fit?", job + " --sharding zero3 --micro-batch 2"),
      flags);
  add_check_command(add_command(Command::check, "check", "Will my launch script and configs work, and if not, why?",
                                "launch.sh --gpu a100-80gb --fix fixed"),
                    flags);
  add_plan_command(
      add_command(Command::plan, "plan", "What is the fastest set-up that fits?", job + " --out plan.json"), flags);
  add_train_command(add_command(Command::train, "train", "Plan, then train",
                                "--model HuggingFaceTB/SmolLM2-135M-Instruct --data alpaca.json --output tuned"),
                    flags);
  add_command(Command::report, "report", "Which models run on which hardware, how fast and at what cost?",
              "--model llama-7b,llama-13b --gpu a100-80gb,h100-80gb --seq-len 2048 --tokens 2B --out report.html");
  add_data_flags(add_command(Command::data, "data", "Show a data file's samples and targets, as `train` makes them",
                             "chats.jsonl --model qwen3-0.6b"),
                 flags);
  add_calibrate_flags(
      add_command(Command::calibrate, "calibrate", "Measure this machine, for --gpu", "--out profile.json"), flags);
  add_selftest_flags(
      add_command(Command::selftest, "selftest", "Check this machine's kernels, collectives and memory predictions",
                  "--out selftest.json"),
      flags);
  add_export_flags(add_command(Command::export_model, "export", "Turn a checkpoint into a model folder",
                               "tuned --dtype bf16 --output model"),
                   flags);
  CLI::App& download = add_command(Command::download, "download",
                                   "Cache a model's weights and tokenizer, for nodes that are offline", "qwen3-0.6b");
  download.add_option("model", flags.model, "A preset or a Hub id")->required();
  for (CLI::App* command : {&download, &add_command(Command::models, "models", "List the built-in models", "--json"),
                            &add_command(Command::gpus, "gpus", "List the built-in GPUs", "--json")}) {
    command->add_flag("--json", flags.json, "Print one JSON object");
  }
  add_command(Command::build_runtime, "build-runtime", "Build what `train` needs, against the active PyTorch", "");
  CLI::App& completion =
      add_command(Command::completion, "completion", "Print what makes a shell complete commands, flags and names",
                  "bash >> ~/.bashrc");
  completion.add_option("shell", flags.shell, "bash, zsh or fish")->required();
  completion.add_option("--line", flags.typed_line, "List what may follow this, as the shell asks");
}

}  // namespace

std::vector<std::string> words_after(const std::string& command) {
  Flags unused;
  CLI::App app;
  add_commands(app, unused);
  const auto named = app.get_subcommands([&command](const CLI::App* known) { return known->get_name() == command; });
  return words_of(named.empty() ? app : *named.front());
}

std::optional<Flags> parse_flags(std::vector<std::string> words) {
  Flags flags;
  CLI::App app;
  add_commands(app, flags);
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  if (app.count("--version") > 0) return Flags{.command = Command::version};
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  if (!app.remaining().empty()) reject_unknown(app, app.remaining().front());
  if (chosen.empty()) throw InputError("name a command\n\n" + app.help());
  if (!chosen.front()->remaining().empty()) reject_unknown(*chosen.front(), chosen.front()->remaining().front());
  double& clip_norm = flags.train.hyperparameters.max_grad_norm;
  clip_norm = flags.max_grad_norm.value_or(clip_norm);
  for (const CLI::Option* option : chosen.front()->parse_order()) flags.given.insert(option->get_name());
  return flags;
}

std::vector<std::string> split_flags(const std::string& text) {
  std::vector<std::string> words;
  for (const setup::ShellCommand& command : setup::split_script({"the flags", text})) {
    for (const setup::Word& word : command.words) words.push_back(word.text);
  }
  return words;
}

Flags parse_compared_flags(std::vector<std::string> words, const std::string& added) {
  const std::vector<std::string> more = split_flags(added);
  if (more.empty())
    throw InputError("--compare: give the flags that differ, in quotes, as in --compare '--checkpointing full'");
  words.insert(words.end(), more.begin(), more.end());
  try {
    if (std::optional<Flags> flags = parse_flags(std::move(words))) return std::move(*flags);
  } catch (const InputError& error) {
    throw InputError(fmt::format("--compare: {}; put all the flags that differ in one pair of quotes", error.what()));
  }
  throw InputError("--compare: takes only the flags of a set-up");
}

}  // namespace headroom
