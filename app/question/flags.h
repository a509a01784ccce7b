// The command line as typed, before any of it is checked against a model or a machine.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "app/question/report_flags.h"
#include "run/launch/run_spec.h"

namespace headroom {

enum class Command : uint8_t {
  fit,
  check,
  plan,
  train,
  report,
  data,
  calibrate,
  selftest,
  export_model,
  download,
  models,
  gpus,
  build_runtime,
  completion,
  version
};

struct HardwareFlags {
  std::optional<std::string> device;
  std::optional<std::string> gpu;
  std::optional<int64_t> gpus;
  std::optional<int64_t> nodes;
  std::optional<std::string> gpu_memory;
  std::optional<std::string> host_ram;
  std::optional<std::string> link;
  std::optional<std::string> network;
  std::optional<std::string> margin;
  std::optional<std::string> offload_dir;
  std::optional<std::string> offload_drive;
  std::optional<int64_t> launched_threads;  // It is set in a rank that torchrun or srun started.
};

struct StrategyFlags {
  std::optional<std::string> stack;
  std::optional<std::string> objective;
  std::optional<std::string> tuning;
  std::optional<std::string> optimizer;
  std::optional<std::string> precision;
  std::optional<std::string> sharding;
  std::optional<std::string> offload;
  std::optional<std::string> checkpointing;
  std::optional<std::string> attention;
  std::optional<std::string> loss;
  std::optional<std::string> kernels;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> grad_accum;
  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  std::optional<double> lora_dropout;
  std::optional<std::string> lora_targets;
  std::optional<std::string> saved_modules;
  std::optional<int64_t> tensor_degree;
  std::optional<int64_t> pipeline_degree;
  std::optional<std::string> stage_layers;
  std::vector<std::string> settings;
};

struct TrainFlags {
  std::string data;
  std::vector<std::string> from;
  std::string adapter;
  std::string eval_data;
  std::string output;
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<double> lr;
  double warmup = 0;
  std::string lr_schedule = "linear";
  Hyperparameters hyperparameters;
  bool no_shuffle = false;
  bool from_scratch = false;
  bool force = false;
  std::string chat_template;
  std::optional<std::string> overlong;
  std::string columns;
  std::optional<std::string> train_on;
  std::optional<double> dpo_beta;
  std::string report_to;
  double eval_split = 0;
  bool packs = false;
  bool merges = false;
  bool resumes = false;
  bool is_deterministic = false;
  std::optional<std::string> time_limit;
  std::string hang_timeout = "10m";
};

struct Flags {
  Command command{};
  std::optional<std::string> model;
  std::optional<int64_t> seq_len;
  std::optional<int64_t> global_batch;
  std::string hub_commit;  // No flag sets this. It holds a resumed run to the commit that it began with.
  std::string plan_file;
  std::string out_file;
  std::string out_folder;
  std::string emit_folder;
  std::optional<std::string> emit_for;
  std::string fix_folder;
  std::vector<std::string> files;
  std::set<std::string> given;  // each flag that was typed, by its first name
  std::optional<int64_t> parameters;
  std::optional<std::string> compare;
  std::optional<std::string> largest;
  std::optional<double> max_grad_norm;
  std::optional<std::string> dtype;
  std::string shell;
  std::optional<std::string> typed_line;  // This is the line that the shell wants completed.
  std::string allowed;
  std::optional<double> tokens;
  std::vector<std::string> without;
  int64_t calibration_rounds = 7;
  bool no_save = false;
  bool json = false;
  HardwareFlags hardware;
  StrategyFlags strategy;
  TrainFlags train;
  ReportFlags report;
};

// The long flags of a command, or the commands where that is none.
std::vector<std::string> words_after(const std::string& command);

// Returns nothing after printing help. Throws InputError.
std::optional<Flags> parse_flags(std::vector<std::string> words);

// Splits flags that were given as one text.
std::vector<std::string> split_flags(const std::string& text);

// The command again, with the flags in --compare added.
Flags parse_compared_flags(std::vector<std::string> words, const std::string& added);

}  // namespace headroom
