#include "importers/writers/emit.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "importers/writers/config_text.h"
#include "importers/writers/emitted_options.h"
#include "planner/stacks/hf/behaviour.h"
#include "planner/stacks/stacks.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom::setup {
namespace {

constexpr std::string_view kLaunchScript = R"sh(#!/usr/bin/env bash
# Usage: bash launch.sh DATA OUTPUT_FOLDER [more of {title}'s options]
# Run it again with the same two, and it goes on from the last whole checkpoint.
# headroom: {directive}
set -euo pipefail
{paths}
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf -- "$work"' EXIT
./prepare.py {program} "$data" "$output" "$work" {data_flags}
{environment}
{command}
{ending})sh";

constexpr std::string_view kSlurmScript = R"sh(#!/usr/bin/env bash
# Usage, from this folder: sbatch job.sbatch DATA OUTPUT_FOLDER [more of {title}'s options]
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={gpus}
#SBATCH --cpus-per-task={cores}
#SBATCH --mem={ram_mib}M
#SBATCH --time={time}
#SBATCH --requeue
# A job that is preempted, or is submitted again after its time ran out, goes on from its last whole checkpoint.
set -euo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR
srun --kill-on-bad-exit bash launch.sh "$@"
)sh";

constexpr std::string_view kReadme = R"md(# Training files for {title}, from headroom

    pip install -r requirements.txt
{flash}    bash launch.sh DATA OUTPUT_FOLDER
    sbatch job.sbatch DATA OUTPUT_FOLDER

DATA is any file that `headroom train` takes. headroom tokenizes it at each start, so it must be on that machine too.
Further options go to {title}, as in `{example}`. Run the same command again to resume.

{loading}

Predicted: {gpu} on each GPU and {host} on each host, with the versions in requirements.txt.
After any change, or with other versions, run `headroom check launch.sh`; it takes the output of `pip freeze` too.
)md";

// One line of a script or a comment, whatever the text holds.
std::string as_word(const std::string& text) {
  if (std::ranges::any_of(text, [](unsigned char letter) { return std::iscntrl(letter) != 0; }))
    throw InputError(fmt::format("--emit: the name {} has a control character, which no script could hold safely",
                                 Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)));
  return shell_quote(text);
}

std::string as_words(std::vector<std::string> words) {
  std::ranges::transform(words, words.begin(), as_word);
  return join(words, " ");
}

// This lets pip take a later release that differs only in its last number.
std::string pinned(std::string_view package, Setting setting, int64_t number) {
  return fmt::format("{}~={}", package, format_setting_value(setting, number));
}

class Emitter {
 public:
  explicit Emitter(const EmittedJob& emitted)
      : emitted_(emitted),
        job_(emitted.job),
        strategy_(emitted.strategy()),
        behaviour_(job_, strategy_),
        title_(title_of(emitted.framework)) {}

  std::map<std::string, std::string> files() const {
    std::map<std::string, std::string> files = {{"launch.sh", launch_script()},
                                                {"prepare.py", std::string(emitted_scripts().front().text)},
                                                {"job.sbatch", slurm_script()},
                                                {"requirements.txt", requirements()},
                                                {"README.md", readme()}};
    if (behaviour_.uses_deepspeed) files["ds_config.json"] = format_json(deepspeed_config(strategy_));
    if (has_script()) {
      files["accelerate.yaml"] = format_yaml(accelerate_config(emitted_));
      files["train.py"] = training_script(emitted_);
    } else {
      files["config.yaml"] = format_yaml(is_axolotl() ? axolotl_config(emitted_) : llama_factory_config(emitted_));
    }
    return files;
  }

 private:
  bool has_script() const { return emitted_.framework <= EmittedFor::trl; }
  bool is_axolotl() const { return emitted_.framework == EmittedFor::axolotl; }

  // Returns what no file of the job's own can say, for `headroom check`.
  std::string directive() const {
    using enum Setting;
    const Cluster& cluster = job_.cluster;
    std::error_code ignored;
    const std::string gpu =
        fs::exists(cluster.gpu.name, ignored) ? fs::absolute(cluster.gpu.name).string() : cluster.gpu.name;
    std::string flags =
        cluster.is_cpu() ? fmt::format("--device cpu --gpus {}", cluster.gpus) : "--gpu " + as_word(gpu);
    if (cluster.gpu.capacity_bytes != cluster.card_bytes)
      flags += fmt::format(" --gpu-memory {}B", cluster.gpu.capacity_bytes);
    if (cluster.host_ram_bytes) flags += fmt::format(" --host-ram {}B", *cluster.host_ram_bytes);
    if (cluster.nodes > 1) flags += " --network " + cluster.network.name;
    if (!emitted_.check_flags.empty()) flags += " " + as_words(emitted_.check_flags);
    if (job_.model->has_towers()) flags += " --without images";
    if (!job_.workload.saves) flags += " --no-save";
    for (const Setting setting : {torch, transformers, deepspeed, trl, axolotl, llamafactory, padded, packed,
                                  delta_kernels, dequantize, eval_batch, eval_samples, eval_accumulation_steps}) {
      if (setting <= deepspeed || strategy_.settings[setting])
        flags += " --set " + format_setting(setting, behaviour_.value(setting));
    }
    return flags;
  }

  std::string paths() const {
    std::string text;
    const auto argument = [&text](std::string_view name, int place, const std::string& usual, std::string_view wanted) {
      if (usual.empty()) return fmt::format("${{{}:?name {}}}", place, wanted);
      text += fmt::format("{}={}\n", name, as_word(usual));
      return fmt::format("${{{}:-${}}}", place, name);
    };
    const std::string data = argument("data", 1, emitted_.data, "a data file");
    const std::string output = argument("output", 2, emitted_.output, "an output folder");
    return text + fmt::format("data=$(realpath -- \"{}\")\noutput=$(realpath -m -- \"{}\")\nshift 2 || shift $#", data,
                              output);
  }

  std::string script_command() const {
    std::vector<std::string> lines = {"accelerate launch --config_file accelerate.yaml"};
    if (job_.cluster.nodes > 1)
      lines.back() += fmt::format(R"( --machine_rank "{}" --main_process_ip "{}" --main_process_port "{}")", kNode,
                                  kAddress, kPort);
    lines.back() += " train.py";
    lines.insert(lines.end(), {"--data_path \"$work/tokens\"", "--output_dir \"$output\""});
    const OrderedJson options = script_options(emitted_);
    for (const auto& [name, value] : options.items()) {
      const std::string text = value.is_string()    ? value.get<std::string>()
                               : value.is_boolean() ? (value == true ? "True" : "False")
                                                    : value.dump();
      lines.push_back(fmt::format("--{} {}", name, as_word(text)));
    }
    lines.emplace_back("\"$@\"");
    return join(lines, " \\\n  ");
  }

  std::string axolotl_command() const {
    const Cluster& cluster = job_.cluster;
    std::string text = fmt::format(
        "# Its command line cannot name a dataset, so it runs beside the tokens.\ncp config.yaml {}\"$work\"\ncd "
        "\"$work\"\n"
        "axolotl train config.yaml --output-dir \"$output\" \"$@\" --launcher ",
        behaviour_.uses_deepspeed ? "ds_config.json " : "");
    if (!has_process_group()) return text + "python";
    text += fmt::format("torchrun -- --nnodes {} --nproc_per_node {}", cluster.nodes, cluster.gpus_per_node());
    if (cluster.nodes == 1) return text;
    return text + fmt::format(R"( --node_rank "{}" --master_addr "{}" --master_port "{}")", kNode, kAddress, kPort);
  }

  std::string llama_factory_command() const {
    const Cluster& cluster = job_.cluster;
    // Left to itself, it starts a process on every GPU that it sees.
    std::string text =
        fmt::format("export FORCE_TORCHRUN=1 NNODES={} NPROC_PER_NODE={}\n", cluster.nodes, cluster.gpus_per_node());
    if (cluster.is_cpu() && !has_process_group()) text.clear();
    if (cluster.nodes > 1)
      text += fmt::format("export NODE_RANK=\"{}\" MASTER_ADDR=\"{}\" MASTER_PORT=\"{}\"\n", kNode, kAddress, kPort);
    return text + R"(llamafactory-cli train config.yaml tokenized_path="$work/tokens" output_dir="$output" "$@")";
  }

  bool has_process_group() const { return job_.cluster.gpus > 1 || strategy_.sharding != Sharding::none; }

  std::string launch_script() const {
    const std::string allocator = allocator_options(strategy_.settings);
    return fmt::format(
        kLaunchScript, fmt::arg("title", title_), fmt::arg("directive", directive()), fmt::arg("paths", paths()),
        fmt::arg("program", as_word(emitted_.program)), fmt::arg("data_flags", as_words(emitted_.data_flags)),
        fmt::arg("environment", allocator.empty() ? "" : "export PYTORCH_CUDA_ALLOC_CONF=" + allocator + "\n"),
        fmt::arg("command", has_script()   ? script_command()
                            : is_axolotl() ? axolotl_command()
                                           : llama_factory_command()),
        fmt::arg("ending", job_.workload.saves
                               ? "\n# The model goes with the template and the stop tokens that it was trained on.\n"
                                 "cp -R \"$work/tokenizer/.\" \"$output\"\n"
                               : ""));
  }

  std::string slurm_script() const {
    const Cluster& cluster = job_.cluster;
    const int64_t peak_bytes = emitted_.prediction.host.peak_bytes;
    // A third over the prediction leaves room for the unwritten pages of a checkpoint, so that the limit is not tight.
    const int64_t ram_bytes =
        std::min(cluster.host_ram_bytes.value_or(INT64_MAX), peak_bytes + (peak_bytes / 3) + kGiB);
    return fmt::format(kSlurmScript, fmt::arg("title", title_), fmt::arg("nodes", cluster.nodes),
                       fmt::arg("gpus", cluster.gpus_per_node()), fmt::arg("cores", 4 * cluster.gpus_per_node()),
                       fmt::arg("ram_mib", ram_bytes / kMiB), fmt::arg("time", emitted_.time_limit));
  }

  std::string requirements() const {
    using enum Setting;
    std::vector<std::string> lines;
    for (const Setting setting : {torch, transformers, trl, axolotl, llamafactory}) {
      if (setting <= transformers || strategy_.settings[setting])
        lines.push_back(pinned(rule_of(setting).key, setting, behaviour_.value(setting)));
    }
    lines.insert(lines.end(), {"accelerate", "datasets"});
    for (const std::string& package : rules_of(strategy_.stack).packages(job_, strategy_)) {
      if (package == "deepspeed") {
        lines.push_back(pinned(package, deepspeed, behaviour_.value(deepspeed)));
      } else if (package == "flash-attn") {
        lines.push_back(fmt::format("# It builds against torch, so it comes afterwards: {}", kInstallFlash));
      } else {
        lines.push_back(package);
      }
    }
    return join(lines, "\n") + "\n";
  }

  std::string how_to_load() const {
    if (!job_.workload.saves) return "This plan never saves. Plan again without `--no-save` to keep the model.";
    std::string text =
        "`OUTPUT_FOLDER` then holds the model, ready for `from_pretrained`. Its `checkpoint-*` folders are only for "
        "resuming.";
    if (strategy_.sharding == Sharding::zero3 && !behaviour_.is_on(Setting::stage3_gather_16bit_weights_on_model_save))
      text =
          "`OUTPUT_FOLDER` then holds shards. Join them with `python OUTPUT_FOLDER/zero_to_fp32.py OUTPUT_FOLDER "
          "MODEL_FOLDER`, and copy config.json there.";
    if (is_fsdp(strategy_.sharding) && !behaviour_.is_on(Setting::fsdp_state_dict))
      text =
          "The last `checkpoint-*` folder then holds shards. Join them with `accelerate merge-weights "
          "CHECKPOINT/pytorch_model_fsdp_0 MODEL_FOLDER`, and copy config.json there.";
    return strategy_.tuning == Tuning::full ? text
                                            : text +
                                                  "\nWhat is saved is the adapters: "
                                                  "`peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER).merge_and_"
                                                  "unload()` makes one model of them.";
  }

  std::string readme() const {
    return fmt::format(
        kReadme, fmt::arg("title", title_),
        fmt::arg("flash", strategy_.attention == Attention::flash ? fmt::format("    {}\n", kInstallFlash) : ""),
        fmt::arg("example", has_script()   ? "--logging_steps 10"
                            : is_axolotl() ? "--logging-steps 10"
                                           : "logging_steps=10"),
        fmt::arg("loading", how_to_load()), fmt::arg("gpu", format_bytes(emitted_.prediction.gpu.peak_used_bytes())),
        fmt::arg("host", format_bytes(emitted_.prediction.host.peak_bytes)));
  }

  static constexpr std::string_view kNode = "${SLURM_NODEID:-${MACHINE_RANK:?}}";
  static constexpr std::string_view kAddress = "${MASTER_ADDR:?}";
  static constexpr std::string_view kPort = "${MASTER_PORT:-29500}";
  static constexpr std::string_view kInstallFlash = "pip install flash-attn --no-build-isolation";

  const EmittedJob& emitted_;
  const Job& job_;
  const Strategy& strategy_;
  const hf::Behaviour behaviour_;
  const std::string title_;
};

}  // namespace

std::string EmittedJob::model_name() const {
  return source.hub_repository.empty() ? source.folder.string() : source.hub_repository;
}

std::map<std::string, std::string> emit_files(const EmittedJob& emitted) { return Emitter(emitted).files(); }

}  // namespace headroom::setup
