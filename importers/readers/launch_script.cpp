// Finds the training command in a script: its scheduler, its launcher, its script and that script's options.
#include <fmt/format.h>

#include <algorithm>

#include "importers/readers/readers.h"
#include "importers/readers/shell.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom::setup {
namespace {

bool is_option(const Word& word) {
  return word.text.size() > 1 && word.text[0] == '-' && std::isdigit(static_cast<unsigned char>(word.text[1])) == 0;
}

// Word processors and web pages turn two hyphens into a dash.
bool has_typeset_dash(const Word& word) { return word.text.starts_with("\u2013") || word.text.starts_with("\u2014"); }

// Returns the "h100" of gpu:h100:8 or h100:8, or nothing.
std::string card_named_in(std::string_view resources) {
  for (const std::string_view entry : split(resources, ',')) {
    const std::vector<std::string_view> parts = split(entry.starts_with("gpu:") ? entry.substr(4) : entry, ':');
    const bool is_gpu = entry.starts_with("gpu:") || !contains(resources, ",");
    if (is_gpu && !parts.empty() && parts[0] != "gpu" && !parse_number<int64_t>(parts[0], 0, INT32_MAX))
      return std::string(parts[0]);
  }
  return "";
}

// The options of launchers and of srun that take no value.
constexpr std::string_view kSwitches =
    "standalone no_python run_path use_env m module no_local_rank no_ssh no_ssh_check force_multi save_pid "
    "bind_cores_to_rank elastic_training multi_gpu cpu tpu use_deepspeed use_fsdp use_megatron_lm same_network debug "
    "quiet q enable_cpu_affinity downcast_bf16 u O B exclusive dynamo_use_dynamic dynamo_use_fullgraph "
    "dynamo_use_regional_compilation use_parallelism_config virtual_local_rank";

// These options take several words. So do the others whose names are plurals.
constexpr std::string_view kLists =
    "lora_target lora_targets lora_target_modules target_modules trainable fsdp report_to lora_modules_to_save "
    "modules_to_save dataset val_dataset loss_type model_name model_author";

bool names_config(const Word& word) { return is_among(fs::path(word.text).extension().string(), ".yaml .yml .json"); }

// --gres is a list, as in gpu:a100:2,lscratch:200. Empty where it has no GPU.
std::string gpu_resource_in(std::string_view list) {
  int64_t gpus = 0;
  for (const std::string_view entry : split(list, ',')) {
    if (entry == "gpu" || entry.starts_with("gpu:"))
      gpus += parse_number<int64_t>(entry.substr(entry.rfind(':') + 1), 0, INT32_MAX).value_or(1);
  }
  return gpus == 0 ? "" : fmt::format("gpu:{}", gpus);
}

std::string option_name(std::string_view text) {
  text = text.substr(0, text.find('='));
  return replace_all(std::string(text.substr(std::min(text.find_first_not_of('-'), text.size()))), "-", "_");
}

Word after_equals(Word word) {
  const size_t equals = word.text.find('=');
  word.text.erase(0, equals + 1);
  word.span.begin = std::min(word.span.begin + equals + 1, word.span.end);
  return word;
}

struct Launch {
  size_t first = 0;  // the launcher's first word
  size_t options = 0;
  std::string launcher;
};

std::optional<Launch> find_launcher(const std::vector<Word>& words) {
  const auto text = [&words](size_t index) { return index < words.size() ? words[index].text : ""; };
  for (size_t index = 0; index < words.size(); ++index) {
    std::string program = fs::path(words[index].text).filename();
    if (program.starts_with('!') || program.starts_with('$')) program.erase(0, 1);
    const bool runs_in_environment = is_among(program, "conda mamba micromamba") && text(index + 1) == "run";
    if (is_among(program, "pip pip3 conda module which source cd mkdir") && !runs_in_environment) break;
    // An environment may have the name of the framework that it holds.
    if (index > 0 && is_among(text(index - 1), "-n --name -p --prefix -J --job-name")) continue;
    if (program == "torchrun" || program == "deepspeed") return Launch{index, index + 1, program};
    if (program == "accelerate" && text(index + 1) == "launch") return Launch{index, index + 2, program};
    if (is_among(program, "llamafactory-cli lmf axolotl trl swift tune megatron litgpt oumi xtuner") &&
        index + 1 < words.size())
      return Launch{index, index + 2, program == "lmf" ? "llamafactory-cli" : program};
    if (!program.starts_with("python") || program.find_first_not_of("0123456789.", 6) != std::string::npos) continue;
    size_t next = index + 1;
    while (is_among(text(next), "-u -O -B")) ++next;
    if (text(next) == "-c" || text(next + 1) == "pip") break;
    const std::string module = text(next) == "-m" ? text(next + 1) : "";
    if (module.starts_with("torch.distributed.")) return Launch{index, next + 2, "torchrun"};
    if (is_among(module, "swift.cli.main trl.cli llamafactory.cli"))
      return Launch{index, std::min(next + 3, words.size()),
                    module.starts_with("llama") ? "llamafactory-cli" : module.substr(0, module.find('.'))};
    if (module == "accelerate.commands.launch") return Launch{index, next + 2, "accelerate"};
    return Launch{index, next, "python"};
  }
  return std::nullopt;
}

class LaunchReader {
 public:
  LaunchReader(const Document& document, Workspace& workspace, Facts& facts)
      : document_(document), workspace_(workspace), facts_(facts) {}

  bool read() {
    const ShellContext context{read_directives(), [this](const std::string& path) { return open_beside(path); }};
    const std::vector<ShellCommand> commands = split_script(document_, context);
    const ShellCommand* best = nullptr;
    int64_t best_score = 0;
    int candidates = 0;
    for (const ShellCommand& command : commands) {
      if (!command.is_called && best != nullptr && best->is_called && best_score > 1) break;
      read_srun(command.words);
      const int64_t score = score_of(command);
      candidates += score > kLauncherScore ? 1 : 0;
      if (score > 0 && score >= best_score) std::tie(best, best_score) = std::pair(&command, score);
    }
    if (best == nullptr) return read_wrapped_script(commands) || !facts_.under("slurm.").empty();
    read_command(*best, find_launcher(best->words).value_or(Launch{}));
    if (candidates > 1) {
      facts_.notes.push_back(fmt::format("{} has {} training commands; this is about the one at line {}",
                                         document_.path.string(), candidates,
                                         document_.line_at(best->words.front().span.begin)));
    }
    return true;
  }

 private:
  static constexpr int64_t kLauncherScore = 3;

  // From the script's folder, or from here; or by its name alone, as in "$(dirname "$0")/env.sh".
  const Document* open_beside(const fs::path& path) {
    const fs::path folder = document_.path.parent_path();
    for (const fs::path& candidate : {folder / path, path, folder / path.filename()}) {
      if (workspace_.has(candidate)) return &workspace_.open(candidate);
    }
    facts_.notes.push_back(fmt::format("{} reads {}, which is not here and may change any variable set before it",
                                       document_.path.string(), path.string()));
    return nullptr;
  }

  // A command with no backslash at all, outside a script, lost them in pasting.
  void note_cuts(const ShellCommand& command) {
    if (command.cuts.empty()) return;
    if (!command.has_backslashes && !trim(document_.text).starts_with("#!")) {
      facts_.notes.push_back(fmt::format("The lines of {} are one command, whose backslashes were lost in pasting",
                                         document_.path.string()));
      return;
    }
    const Span gap = command.cuts.front();
    size_t fault = gap.begin;
    while (fault < gap.end && (document_.text[fault] != '\n' || document_.text[fault - 1] == '\\') &&
           document_.text[fault] != '#')
      ++fault;
    const std::string_view line = std::string_view(document_.text).substr(0, fault);
    const std::string_view before = trim(line.substr(line.rfind('\n') + 1));
    const char* const cause = before.ends_with('\\') ? "something stands after the backslash"
                              : !before.empty()      ? "this line has no backslash at its end"
                                                     : "a comment or an empty line stands among its lines";
    // Comments that are taken out of the command go to `entry`.
    Fact cut = fact_at(document_, Syntax::shell, "", cause, gap, {command.start, command.start});
    cut.line = document_.line_at(fault);
    facts_.findings.push_back({.code = "cut-command",
                               .severity = Severity::error,
                               .message = fmt::format("bash ends the command here, since {}. What follows never "
                                                      "reaches the script.",
                                                      cause),
                               .fix = "end each line but the last with a backslash alone, and move comments above",
                               .origin = cut.origin()});
    facts_.add("launch.cut", std::move(cut));
  }

  // A script also runs Python to prepare data, or to count cards.
  static int64_t score_of(const ShellCommand& command) {
    const std::optional<Launch> launch = find_launcher(command.words);
    if (!launch || launch->options >= command.words.size()) return 0;
    // A framework's command also serves, merges and exports models.
    if (is_among(command.words[launch->options - 1].text,
                 "infer deploy rollout export eval chat vllm-serve preprocess merge-lora download"))
      return 1;
    return (launch->launcher == "python" ? 1 : kLauncherScore + 1) +
           std::ranges::count_if(command.words, [](const Word& word) {
             return is_among(table_of(Framework::trainer).canonical(option_name(word.text)),
                             "per_device_train_batch_size gradient_accumulation_steps output_dir bf16 fp16 deepspeed "
                             "learning_rate do_train");
           });
  }

  // `srun bash launch.sh`
  bool read_wrapped_script(const std::vector<ShellCommand>& commands) {
    for (const ShellCommand& command : commands) {
      const auto script =
          std::ranges::find_if(command.words, [](const Word& word) { return word.text.ends_with(".sh"); });
      if (script == command.words.end() || is_among(command.words.front().text, "source .")) continue;
      facts_.add("launch.wrapped", fact_of("the script", *script, script->span.begin));
      add_variables(command);
    }
    return facts_.find("launch.wrapped") != nullptr;
  }

  Fact fact_of(const std::string& spelling, const Word& value, size_t begin) const {
    Fact fact = fact_at(document_, value.is_sourced ? Syntax::prose : Syntax::shell, spelling, value.text, value.span,
                        {begin, value.span.end});
    fact.is_known = value.is_known;
    fact.is_conditional = value.is_conditional;
    return fact;
  }

  void add_variables(const ShellCommand& command) {
    for (const auto& [name, value] : command.variables) {
      if (value.span.end > 0)
        facts_.add("env." + name, fact_of(name, value, value.span.begin - std::min(value.span.begin, name.size() + 1)));
    }
  }

  // Reads one option, and moves past it. Only a script's options take lists.
  std::pair<std::string, Fact> read_option(const std::vector<Word>& words, size_t& index, bool is_of_script) const {
    const Word& flag = words[index++];
    const std::string name = option_name(flag.text);
    const size_t equals = flag.text.find('=');
    const std::string spelling = flag.text.substr(0, equals);
    Word value{"true", {flag.span.end, flag.span.end}};
    if (equals != std::string::npos) {
      value = after_equals(flag);
    } else if (index < words.size() && !is_option(words[index]) && !has_typeset_dash(words[index]) &&
               (is_of_script || !is_among(name, kSwitches))) {
      value = words[index++];
      const auto continues_list = [&](const Word& next) {
        return is_of_script && name != "config" && !is_option(next) && !has_typeset_dash(next) && next.text != "--" &&
               (is_among(name, kLists) || (next.is_known && !contains(next.text, "=") && !names_config(next) &&
                                           name.ends_with('s') && !parse_number(value.text, -1e30, 1e30)));
      };
      for (; index < words.size() && continues_list(words[index]); ++index) {
        value.text += "," + words[index].text;
        value.span.end = words[index].span.end;
        value.is_known = value.is_known && words[index].is_known;
      }
    }
    value.is_conditional |= flag.is_conditional;
    value.is_known = value.is_known && !flag.is_conditional;
    value.is_sourced |= flag.is_sourced;
    return {name, fact_of(spelling, value, flag.span.begin)};
  }

  void add_slurm_option(const std::vector<Word>& words, size_t& index) {
    const std::string text = words[index].text;
    if (text.size() > 2 && text[1] != '-') {
      // -N2
      const Word& word = words[index++];
      facts_.add("slurm." + text.substr(1, 1),
                 fact_of(text.substr(0, 2), {text.substr(2), word.span}, word.span.begin));
      return;
    }
    auto [name, fact] = read_option(words, index, /*is_of_script=*/false);
    if (Fact card = fact; is_among(name, "gres gpus gpus_per_node G") && fact.is_known &&
                          (name != "gres" || contains(fact.value, "gpu:"))) {
      card.value = card_named_in(fact.value);
      if (!card.value.empty()) facts_.add("slurm.card", std::move(card));
    }
    if (name == "gres") fact.value = gpu_resource_in(fact.value);
    if (fact.is_known && !(name == "gres" && fact.value.empty())) facts_.add("slurm." + name, std::move(fact));
  }

  void read_srun(const std::vector<Word>& words) {
    if (words.front().text != "srun") return;
    for (size_t index = 1; index < words.size() && is_option(words[index]);) add_slurm_option(words, index);
  }

  // #SBATCH lines, and our own `# headroom: FLAGS`. Returns the variables that Slurm would set.
  std::map<std::string, std::string> read_directives() {
    bool is_past_directives = false;
    for (const auto& [line, offset] : lines_of(document_)) {
      constexpr std::string_view kOurs = "# headroom:";
      const Span whole{offset, offset + line.size()};
      if (line.starts_with(kOurs))
        facts_.add("launch.flags",
                   fact_at(document_, Syntax::shell, std::string(kOurs), std::string(line.substr(kOurs.size())),
                           {offset + kOurs.size(), whole.end}, whole));
      // sbatch stops reading at the first command.
      is_past_directives = is_past_directives || (!trim(line).empty() && !trim(line).starts_with('#'));
      if (is_past_directives || !line.starts_with("#SBATCH")) continue;
      const std::string spaced = replace_all(std::string(line.substr(0, line.find('#', 1))), "\t", " ");
      std::vector<Word> words;
      for (const std::string_view word : split(spaced, ' ')) {
        const size_t begin = offset + static_cast<size_t>(word.data() - spaced.data());
        words.push_back({std::string(word), {begin, begin + word.size()}});
      }
      for (size_t index = 1; index < words.size() && is_option(words[index]);) add_slurm_option(words, index);
    }
    std::map<std::string, std::string> given;
    if (const Fact* nodes = facts_.find({"slurm.nodes", "slurm.N"}))
      given["SLURM_NNODES"] = given["SLURM_JOB_NUM_NODES"] = nodes->value;
    if (const Fact* gpus = facts_.find({"slurm.gpus_per_node", "slurm.gres"}))
      given["SLURM_GPUS_ON_NODE"] = given["SLURM_GPUS_PER_NODE"] = gpus->value.substr(gpus->value.rfind(':') + 1);
    return given;
  }

  void read_command(const ShellCommand& command, const Launch& launch) {
    const std::vector<Word>& words = command.words;
    add_variables(command);
    note_cuts(command);
    for (size_t at = 0; at < launch.first; ++at) {
      const Word& word = words[at];
      if (is_among(word.text, "srun mpirun mpiexec"))
        facts_.add("launch.tasks", fact_of(word.text, word, word.span.begin));
      if (is_among(word.text, "-np --np -n") && facts_.text({"launch.tasks"}).starts_with("mpi"))
        facts_.add("launch.mpi_processes", fact_of(word.text, words[at + 1], word.span.begin));
    }
    if (words[launch.first].is_conditional)
      throw InputError(fmt::format("{}:{}: the launcher depends on a branch; check the command that runs, in quotes",
                                   document_.path.string(), document_.line_at(words[launch.first].span.begin)));
    const Span launcher{words[launch.first].span.begin, words[launch.options - 1].span.end};
    facts_.add("launch.launcher",
               fact_at(document_, words[launch.first].is_sourced ? Syntax::prose : Syntax::shell, "the launcher",
                       launch.launcher, launcher, {words.front().span.begin, launcher.end}));

    size_t index = launch.options;
    const bool runs_a_script = is_among(launch.launcher, "python torchrun deepspeed accelerate tune");
    while (runs_a_script && index < words.size() && is_option(words[index])) {
      auto [name, fact] = read_option(words, index, /*is_of_script=*/false);
      facts_.add((launch.launcher == "accelerate" ? "accelerate." : "launch.") + name, std::move(fact),
                 Precedence::command);
    }
    if (runs_a_script && index < words.size()) {
      facts_.add("launch.script", fact_of("the script", words[index], words[index].span.begin));
      ++index;
    } else if (!runs_a_script) {
      facts_.add("launch.subcommand", fact_of("the command", words[index - 1], words[index - 1].span.begin));
    }
    read_script_options(words, index);
  }

  void note_typeset_dash(const Word& word) {
    const Fact fact = fact_of(word.text, word, word.span.begin);
    facts_.findings.push_back(
        {.code = "typeset-dash",
         .severity = Severity::error,
         .message = fmt::format("{} begins with a dash instead of two hyphens, so it is no option.", word.text),
         .fix = "write two hyphens",
         .origin = fact.origin()});
    facts_.add("launch.dash", fact);
  }

  void read_script_options(const std::vector<Word>& words, size_t index) {
    // A new option goes before the last one, or else at the end.
    Span place{words.back().span.end, words.back().span.end};
    bool has_place = !words.back().is_sourced && !words.back().is_conditional;
    while (index < words.size()) {
      const Word& word = words[index];
      const size_t equals = word.text.find('=');
      if (has_typeset_dash(word)) note_typeset_dash(word);
      if (is_option(word) && word.text != "--") {
        if (!word.is_sourced && !word.is_conditional) std::tie(place, has_place) = std::pair(word.span, true);
        auto [name, fact] = read_option(words, index, /*is_of_script=*/true);
        facts_.add_option(name, fact, Precedence::command);
        continue;
      }
      if (equals != std::string::npos) {
        facts_.add_option(option_name(word.text),
                          fact_of(word.text.substr(0, equals), after_equals(word), word.span.begin),
                          Precedence::command);
      } else if (names_config(word) && fs::path(words[index - 1].text).extension() != fs::path(word.text).extension()) {
        facts_.add_option("config", fact_of("the config", word, word.span.begin), Precedence::command);
      } else if (!word.is_known) {
        facts_.notes.push_back(fmt::format("{} at {}:{} adds no options; it is not set in that file", word.text,
                                           document_.path.string(), document_.line_at(word.span.begin)));
      }
      ++index;
    }
    facts_.add("place.arg", fact_at(document_, has_place ? Syntax::shell : Syntax::prose, "", "", place, place),
               Precedence::script_default);
  }

  const Document& document_;
  Workspace& workspace_;
  Facts& facts_;
};

}  // namespace

bool read_launch_script(const Document& document, Workspace& workspace, Facts& facts) {
  return LaunchReader(document, workspace, facts).read();
}

void read_hostfile(const Document& document, Facts& facts) {
  int64_t nodes = 0;
  for (const auto& [line, offset] : lines_of(document)) {
    const size_t slots = line.substr(0, line.find('#')).find("slots=");
    if (slots == std::string_view::npos) continue;
    const Span span{offset, offset + line.size()};
    facts.add("machine.gpus_per_node",
              fact_at(document, Syntax::prose, "slots",
                      std::string(trim(line.substr(slots + 6, line.find('#') - slots - 6))), span, span));
    facts.add("machine.nodes", fact_at(document, Syntax::prose, "the hosts", std::to_string(++nodes), span, span));
  }
}

}  // namespace headroom::setup
