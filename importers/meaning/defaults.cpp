// The framework's version, and the defaults of that version.
#include <fmt/format.h>

#include <set>

#include "importers/meaning/steps.h"

namespace headroom::setup {
namespace {

void take_version(Setting setting, int64_t value, const std::string& whose, const Facts& facts,
                  Surroundings& surroundings, Reading& reading) {
  surroundings.settings[setting] = value;
  reading.assume("--set", format_setting(setting, value), whose, facts);
}

// A framework that is not pinned is taken to be as old as the library under it, and the other way round.
void settle_version_of(const OptionTable& table, bool is_main, const Facts& facts, Surroundings& surroundings,
                       Reading& reading) {
  const std::optional<Setting> setting = table.version_setting();
  if (!setting) return;
  Settings& settings = surroundings.settings;
  const std::string key(rule_of(*setting).key);
  if (const Fact* listed = facts.find("version." + key); listed != nullptr && !settings[*setting]) {
    settings.read(fmt::format("{}={}", key, listed->value), Stack::hf, listed->place() + ":");
    reading.set(*setting, settings[*setting].value_or(0), *listed);
  }
  const Setting library = table.paired_library();
  if (!settings[*setting]) {
    take_version(*setting, table.release_for(settings[library].value_or(emulation::kNever)),
                 settings[library] ? fmt::format("the newest for that {}", rule_of(library).key) : "the newest", facts,
                 surroundings, reading);
  }
  const int64_t release = settings[*setting].value_or(0);
  // The newest PyTorch runs an old framework. The newest transformers does not.
  if (is_main && !settings[library] && library == Setting::transformers &&
      table.library_for(release) < emulation::kNewestTransformers)
    take_version(library, table.library_for(release), fmt::format("the one for that {}", table.title()), facts,
                 surroundings, reading);
}

bool uses_trl(const Facts& facts, Objective objective) {
  const std::string trainer = facts.find("script.trainer") == nullptr ? "" : facts.find("script.trainer")->spelling;
  return facts.framework() == Framework::trl ||
         (facts.framework() == Framework::axolotl && objective != Objective::sft) ||
         (facts.framework() == Framework::unsloth && !is_among(trainer, "Trainer Seq2SeqTrainer"));
}

bool is_in_use(const std::string& section, const Facts& facts, Objective objective) {
  if (section == "always") return true;
  // TRL's own scripts have a ModelConfig. In another script, a LoraConfig brings peft's defaults.
  if (section == "ModelConfig")
    return facts.find("script.file") == nullptr || facts.find("uses.ModelConfig") != nullptr;
  if (facts.framework() == Framework::unsloth && !uses_trl(facts, objective)) return false;
  return section == "_BaseConfig" || lowercase(section) == name_of(objective) + "config";
}

}  // namespace

void settle_versions(const Facts& facts, Surroundings& surroundings, Reading& reading) {
  settle_version_of(facts.table(), /*is_main=*/true, facts, surroundings, reading);
  if (uses_trl(facts, surroundings.objective.value_or(Objective::sft)))
    settle_version_of(table_of(Framework::trl), /*is_main=*/false, facts, surroundings, reading);
}

void apply_defaults(Facts& facts, const Surroundings& surroundings) {
  const OptionTable& trainers = OptionTable::named("trainer");
  const std::optional<Setting> version = facts.table().version_setting();
  if (version && surroundings.settings[*version] == facts.table().newest_release())
    facts.add("uses.newest_release", facts.default_fact(facts.table().title()));
  std::set<std::string> settled;
  for (const auto& [section, name, value, owner] : facts.table().defaults_in(surroundings.settings)) {
    // TRL's trainers also take plain TrainingArguments, which keep their own defaults.
    const bool is_passed_over =
        section != "always" && facts.find("uses.TrainingArguments") != nullptr && trainers.lists(name);
    const bool is_pefts = section == "ModelConfig" && name.starts_with("lora_") &&
                          facts.find({"uses.LoraConfig"}) != nullptr && facts.find("uses.arg." + name) == nullptr;
    const std::string key = facts.key_of_option(name);
    if (!is_in_use(section, facts, surroundings.objective.value_or(Objective::sft)) || is_passed_over || is_pefts ||
        !settled.insert(key).second)
      continue;
    // A length of None means that no sample is cut.
    const bool is_lifted =
        key.ends_with("_length") && facts.find("empty." + key) != nullptr && facts.framework() == Framework::trl;
    if (value.empty() || is_lifted || facts.find(key) != nullptr) continue;
    Fact fact = facts.default_fact(owner);
    std::tie(fact.value, fact.spelling) = std::pair(value, name);
    facts.add(key, std::move(fact));
  }
}

}  // namespace headroom::setup
