// Tells each file's kind from its contents, and follows references from one to the next.
#include <fmt/format.h>
#include <yaml-cpp/binary.h>

#include <algorithm>
#include <list>
#include <set>

#include "importers/frameworks/detection.h"
#include "importers/readers/readers.h"
#include "support/errors.h"

namespace headroom::setup {
namespace {

// DeepSpeed also takes its config in base64, with the letters that are safe in a URL.
std::optional<std::string> from_base64(const std::string& text) {
  // yaml-cpp 0.7 indexes its table with a signed char, so a byte past ASCII would be read out of bounds.
  if (!std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return std::nullopt;
  const std::vector<unsigned char> bytes = YAML::DecodeBase64(replace_all(replace_all(text, "-", "+"), "_", "/"));
  return !bytes.empty() && bytes.front() == '{' ? std::optional(std::string(bytes.begin(), bytes.end())) : std::nullopt;
}

// A dictionary in Python's spelling, or on a command line.
std::string as_json(std::string text) {
  for (const auto& [python, json] : {std::pair("'", "\""), {"True", "true"}, {"False", "false"}, {"None", "null"}})
    text = replace_all(std::move(text), python, json);
  return text;
}

bool is_python(const Document& document) {
  return document.path.extension() == ".py" || document.path.extension() == ".ipynb" ||
         trim(document.text).starts_with("import ") ||
         document.text.find("\nfrom transformers import ") != std::string::npos;
}

class FileReader {
 public:
  explicit FileReader(Workspace& workspace) : workspace_(workspace) {}

  Facts run(const std::vector<fs::path>& files, std::optional<Framework> stated) {
    named_ = files;
    std::vector<const Document*> scripts;
    for (const fs::path& file : files) {
      const Document& document = workspace_.open(file);
      if (!read_.insert(document.path).second) continue;
      if (is_python(document)) {
        scripts.push_back(file.extension() == ".ipynb" ? &notebooks_.emplace_back(code_of_notebook(document))
                                                       : &document);
      } else {
        read_any(document);
      }
    }
    if (const Document* wrapped = open_optional("launch.wrapped")) read_launch_script(*wrapped, workspace_, facts_);
    follow("option.config", ConfigKind::arguments);
    if (const Document* hosts = open_optional("launch.hostfile")) read_hostfile(*hosts, facts_);
    if (const Document* script = open_optional("launch.script")) scripts.insert(scripts.begin(), script);
    const Framework shown = detect_framework(facts_, scripts);
    facts_.set_framework(shown == Framework::trainer ? stated.value_or(shown) : shown);
    expand_dictionaries();
    follow("accelerate.config_file", ConfigKind::accelerate);
    // The script comes after the options that it refers to, and before the configs that it names.
    read_scripts(scripts);
    if (const Fact* fsdp = facts_.find("arg.fsdp");
        fsdp != nullptr && facts_.framework() == Framework::swift && !contains(fsdp->value, "shard"))
      follow("arg.fsdp", ConfigKind::fsdp);
    follow("accelerate.deepspeed_config_file", ConfigKind::deepspeed);
    follow("arg.deepspeed", ConfigKind::deepspeed);
    follow("arg.fsdp_config", ConfigKind::fsdp);
    return std::move(facts_);
  }

 private:
  void read_scripts(const std::vector<const Document*>& scripts) {
    // The other frameworks' scripts only start the framework.
    if (facts_.framework() > Framework::unsloth && facts_.framework() != Framework::collie) return;
    for (const Document* script : scripts) read_training_script(*script, facts_);
    const Fact* const script = facts_.find("launch.script");
    if (script == nullptr || !scripts.empty()) return;
    if (script->value.ends_with(".py"))
      facts_.notes.push_back(
          fmt::format("{} is not here, so it is taken to pass its options to {} and then load the model", script->value,
                      facts_.table().title()));
  }

  // Reads a dictionary that stands in a value. It is cited at the line that holds it, and never edited in place.
  static Facts read_inline(const Fact& holder, const std::string& text, ConfigKind kind) {
    const Document document{holder.file, std::string(static_cast<size_t>(holder.line - 1), '\n') + as_json(text)};
    Facts inner;
    read_config(document, kind, inner);
    return inner;
  }

  // On a command line, an option such as --model_init_kwargs takes JSON.
  void expand_dictionaries() {
    for (const auto& [name, fact] : facts_.under("option.")) {
      if (!fact->is_known || !fact->value.starts_with("{\"") ||
          is_among(facts_.key_of_option(name), "arg.deepspeed arg.fsdp_config arg.device_map"))
        continue;
      const Facts inner = read_inline(*fact, fact->value, ConfigKind::other);
      for (const auto& [key, entry] : inner.under("file.")) {
        Fact cited = *entry;
        cited.syntax = Syntax::prose;
        facts_.add_option(fmt::format("{}.{}", name, key), cited, Precedence::command);
      }
      Fact section = *fact;
      section.is_section = true;
      facts_.add_option(name, section, Precedence::command);
    }
  }

  bool take_built_in(const std::string& key, const Fact& reference) {
    const std::optional<OptionTable::FactValues> values = facts_.table().built_in(key, reference.value);
    // One of these replaces the reference itself.
    Fact fact = reference;
    for (const auto& [name, value] : values.value_or(OptionTable::FactValues())) {
      std::tie(fact.value, fact.syntax) = std::pair(value, Syntax::prose);
      facts_.add(name, fact, name == key ? Precedence::framework : Precedence::script_default);
    }
    return values.has_value();
  }

  ConfigKind read_config_file(const Document& document, ConfigKind kind) {
    workspace_.open(document.path).text = indented_with_spaces(document);
    return read_config(document, kind, facts_);
  }

  void read_any(const Document& document) {
    const fs::path extension = document.path.extension();
    // Trainer's log begins with a dictionary too, in Python's quotes.
    const bool is_log = is_among(extension.string(), ".log .out .err") || trim(document.text).starts_with("{'");
    const bool is_config = extension == ".json" || extension == ".yaml" || extension == ".yml" ||
                           (trim(document.text).starts_with('{') && !is_log);
    const bool is_shell =
        extension == ".sh" || extension == ".sbatch" || extension == ".slurm" || trim(document.text).starts_with("#!");
    bool is_known = false;
    if (!is_shell) {
      is_known = read_accelerate_env(document, facts_) || read_accelerate_dialogue(document, facts_);
      if (!is_config) is_known = read_log(document, facts_) || is_known;
      is_known = (!is_config && read_nvidia_smi(document, facts_)) || is_known;
      is_known = read_package_list(document, facts_) || is_known;
    }
    if (is_known && facts_.find("log.failure") == nullptr && is_log) note_unread_log(document);
    if (is_known) return read_command_in_log(document);
    if (is_log && !contains(document.text, " --")) return note_unread_log(document);
    if (!is_config && read_launch_script(document, workspace_, facts_)) return;
    if (document.text.find("slots=") != std::string::npos) return read_hostfile(document, facts_);
    const ConfigKind kind = is_shell ? ConfigKind::unknown : read_config_file(document, ConfigKind::unknown);
    if (kind == ConfigKind::model)
      facts_.add("arg.model_name_or_path",
                 fact_at(document, Syntax::prose, "the model", fs::absolute(document.path).string(), {}, {}),
                 Precedence::script);
    if (kind != ConfigKind::unknown) return;
    throw InputError(fmt::format("{}: {}", document.path.string(),
                                 is_shell
                                     ? "has no command that starts training: torchrun, accelerate launch, deepspeed, "
                                       "python, trl, axolotl, llamafactory-cli, swift or tune"
                                     : "is not a launch script, a training config, a training script, a package list, "
                                       "nvidia-smi's output or a log"));
  }

  void note_unread_log(const Document& log) {
    facts_.notes.push_back(fmt::format("{} shows no failure, so there is nothing in it to compare", log.path.string()));
  }

  // DeepSpeed's launcher, as it kills a job, repeats the command as a Python list.
  void read_command_in_log(const Document& log) {
    for (const auto& [line, offset] : lines_of(log)) {
      const size_t open = line.find("['");
      const size_t close = line.find("'] exits with return code");
      if (close == std::string_view::npos || open > close || facts_.find("launch.launcher") != nullptr) continue;
      const std::string words = replace_all(std::string(line.substr(open + 1, close - open)), "', '", "' '");
      const size_t script = words.find(".py'");
      if (script == std::string::npos) continue;
      const Document command{log.path, std::string(static_cast<size_t>(log.line_at(offset) - 1), '\n') + "deepspeed " +
                                           words.substr(words.rfind('\'', script))};
      read_launch_script(command, workspace_, facts_);
      facts_.add("launch.is_from_log", fact_at(log, Syntax::prose, "", "true", {}, {offset, offset}));
    }
  }

  // As written, from the file that names it or from here; or else by its name alone, for a path of another machine.
  std::optional<fs::path> locate(const Fact& reference) const {
    const fs::path written = reference.value;
    const fs::path folder = reference.file.parent_path();
    std::vector<fs::path> candidates = {folder / written, written, folder / written.filename()};
    // torchtune names its own configs without their extension.
    if (facts_.text({"launch.launcher"}) == "tune")
      candidates.emplace_back(folder / (written.filename().string() + ".yaml"));
    for (const fs::path& file : named_) {
      if (file.filename() == written.filename() || file.filename() == written.filename().string() + ".yaml")
        candidates.insert(candidates.begin(), file);
    }
    const auto found = std::ranges::find_if(candidates, [this](const fs::path& path) { return workspace_.has(path); });
    return found == candidates.end() ? std::nullopt : std::optional(*found);
  }

  const Document* open_optional(const std::string& key) {
    const Fact* const reference = facts_.find(key);
    const std::optional<fs::path> path = reference == nullptr ? std::nullopt : locate(*reference);
    if (!path) return nullptr;
    const Document& document = workspace_.open(*path);
    Fact resolved = *reference;
    resolved.value = document.path.string();
    facts_.add("reference." + key, resolved);
    return read_.insert(document.path).second ? &document : nullptr;
  }

  void follow(const std::string& key, ConfigKind kind) {
    const Fact* const reference = facts_.find(key);
    if (reference == nullptr || is_off(*reference) || reference->is_section || take_built_in(key, *reference)) return;
    // Whether it is used at all is asked for later.
    if (reference->is_conditional && key == "arg.deepspeed") return;
    if (!reference->is_known && reference->value.starts_with("**")) return;
    if (reference->is_conditional) reference->reject("");
    const std::optional<std::string> decoded = from_base64(reference->value);
    if (reference->value.starts_with('{') || (decoded && !locate(*reference))) {
      const Facts inner = read_inline(*reference, decoded.value_or(reference->value), kind);
      for (const auto& [name, fact] : inner.under("")) {
        Fact cited = *fact;
        cited.syntax = Syntax::prose;
        facts_.add(name, cited);
      }
      return;
    }
    if (const Document* document = open_optional(key)) read_config_file(*document, kind);
    if (facts_.find("reference." + key) == nullptr) stand_in_for(*reference, kind);
  }

  // Another file stands in only where the name cannot be worked out. `accelerate env` prints the file that was used.
  void stand_in_for(const Fact& reference, ConfigKind kind) {
    const Fact* const other = facts_.find(kind == ConfigKind::deepspeed    ? "place.ds"
                                          : kind == ConfigKind::fsdp       ? "place.fsdp"
                                          : kind == ConfigKind::accelerate ? "accelerate.distributed_type"
                                                                           : "place.arg");
    if (other == nullptr || other->file == reference.file) {
      if (!reference.is_known && kind == ConfigKind::deepspeed && !reference.value.ends_with(".json")) return;
      reference.reject("which is not here; add that file to the command");
    }
    if (reference.is_known && other->syntax != Syntax::prose && !other->file.string().starts_with("pasted"))
      reference.reject(fmt::format("which is not here; if {} is that file, give it that name", other->file.string()));
    facts_.notes.push_back(
        fmt::format("{} is taken to be the {} of {}", other->file.string(), reference.value, reference.place()));
  }

  Workspace& workspace_;
  std::vector<fs::path> named_;
  std::set<fs::path> read_;
  std::list<Document> notebooks_;
  Facts facts_;
};

}  // namespace

Facts read_files(Workspace& workspace, const std::vector<fs::path>& files, std::optional<Framework> stated) {
  return FileReader(workspace).run(files, stated);
}

}  // namespace headroom::setup
