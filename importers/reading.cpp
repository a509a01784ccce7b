#include "importers/reading.h"

#include <algorithm>

namespace headroom::setup {

void Reading::add(const std::string& flag, const std::string& value, const Fact& fact) {
  const ReadSetting setting{flag, value, fact.origin()};
  std::erase_if(settings, [&setting](const ReadSetting& other) { return other.name() == setting.name(); });
  settings.push_back(setting);
}

void Reading::assume(const std::string& flag, const std::string& value, const std::string& whose, const Facts& facts) {
  const Fact* const place = facts.find({"launch.launcher", "place.arg", "place.accelerate", "place.ds"});
  add(flag, value, place == nullptr ? Fact() : *place);
  settings.back().default_of = whose;
}

void Reading::ask(const std::string& flag, std::string cause, Origin origin) {
  if (std::ranges::count(missing, flag, &Need::flag) == 0)
    missing.push_back({flag, std::move(cause), std::move(origin)});
}

void Reading::ask(const std::string& flag, const Fact& unknown) {
  ask(flag, unknown.place() + " " + unknown.why_unknown(), unknown.origin());
}

const ReadSetting* Reading::find(std::string_view name) const {
  const auto found = std::ranges::find(settings, name, &ReadSetting::name);
  return found == settings.end() ? nullptr : &*found;
}

std::string Reading::value_of(std::string_view name) const {
  const ReadSetting* const setting = find(name);
  if (setting == nullptr) return "";
  return setting->flag == "--set" ? setting->value.substr(name.size() + 1) : setting->value;
}

Framework framework_of(const Facts& facts) {
  const std::string launcher = facts.text({"launch.launcher"});
  const Fact* const model = facts.find("arg.model_name_or_path");
  const bool is_yaml_base_model = model != nullptr && model->spelling == "base_model" && model->syntax == Syntax::yaml;
  if (launcher == "axolotl" || facts.text({"launch.script"}).starts_with("axolotl.") || is_yaml_base_model)
    return Framework::axolotl;
  return launcher == "llamafactory-cli" || facts.find("arg.finetuning_type") != nullptr ? Framework::llama_factory
                                                                                        : Framework::trainer;
}

Wrapping wrapping_of(const Facts& facts) {
  // Either flag makes accelerate pass over its file's type.
  std::string type = facts.text({"accelerate.distributed_type"});
  if (facts.if_on({"accelerate.multi_gpu"}) != nullptr && !type.empty()) type = "multi_gpu";
  if (facts.if_on({"accelerate.use_fsdp"}) != nullptr) type = "fsdp";
  const bool has_launcher = facts.find({"launch.launcher", "accelerate.distributed_type"}) != nullptr;
  const bool names_config = facts.find("arg.deepspeed") != nullptr && facts.text({"arg.deepspeed"}) != "none";
  // A config that was handed to us, and that nothing rules out, is taken to be in use.
  const bool has_loose_config = facts.find("place.ds") != nullptr && (!has_launcher || type.empty());
  if (type == "deepspeed" || facts.if_on({"accelerate.use_deepspeed"}) != nullptr || names_config || has_loose_config)
    return Wrapping::deepspeed;
  const std::string options = facts.text({"arg.fsdp"}, "false");
  const bool has_fsdp_config = !has_launcher && facts.find("place.fsdp") != nullptr;
  const bool uses_fsdp = type == "fsdp" || facts.if_on({"accelerate.use_fsdp"}) != nullptr ||
                         (!options.empty() && options != "false") || has_fsdp_config ||
                         (framework_of(facts) == Framework::axolotl && !facts.under("accelerate.fsdp_").empty());
  return uses_fsdp ? Wrapping::fsdp : Wrapping::none;
}

}  // namespace headroom::setup
