#include "app/check/named_model.h"

#include <fmt/format.h>

#include <algorithm>

#include "app/question/question.h"
#include "models/hub/repository.h"
#include "models/preset_names.h"
#include "planner/stacks/hf/weights.h"

namespace headroom {
namespace {

using setup::Fact;

// The model itself where it can be had, and else a preset of that name, which the answer then says.
std::optional<ModelSource> source_named_by(const Fact& fact, std::vector<std::string>& notes) {
  std::error_code ignored;
  if (fact.is_conditional) return std::nullopt;
  for (const fs::path& path : {fact.file.parent_path() / fact.value, fs::path(fact.value)}) {
    if (fs::exists(path / "config.json", ignored) || fs::is_regular_file(path, ignored))
      return find_model(path.string());
  }
  const std::string like = preset_named_like(fact.value);
  std::optional<ModelSource> preset;
  for (const EmbeddedFile& file : model_presets()) {
    if (file.name == like) preset = preset_source(file);
  }
  if (preset && lowercase(preset->hub_repository) == lowercase(fact.value)) return preset;
  std::string cause = "is not here";
  try {
    if (is_hub_id(fact.value)) return find_model(fact.value);
  } catch (const std::runtime_error&) {
    cause = "cannot be had from the Hub";
  }
  if (preset && lowercase(fact.value) != like)
    notes.push_back(
        fmt::format("{} {}, so it is taken by its name to be {}; give --model if it is not", fact.value, cause, like));
  return preset;
}

// A checkpoint that is already quantised says so in its name, and the model that stands in for it does not.
void take_quantization_from_name(const Fact& name, setup::Facts& facts) {
  const std::string words = replace_all(lowercase(fs::path(name.value).filename().string()), "_", "-");
  if (contains(words, "bnb-4bit") || contains(words, "bnb-nf4")) {
    // Unsloth loads the unquantised model of the same name where it is asked to.
    if (facts.framework() == setup::Framework::unsloth) return;
    Fact quantized = name;
    quantized.value = "true";
    return facts.add("arg.load_in_4bit", std::move(quantized), setup::Precedence::script_default);
  }
  for (const std::string_view word : split(words, '-')) {
    if (is_among(word, "gptq awq aqlm fp8 nvfp4 mxfp4 int4 int8 gguf"))
      facts.add_not_modelled("quantization", name,
                             fmt::format("By its name, this checkpoint is quantised as {}.", word), true);
  }
}

// A model that is made for images is taken to get some. Any other gets them if an option or the data's name says so.
void look_for_images(const Model& model, const Fact* name, setup::Facts& facts) {
  const auto has_word = [](const std::string& text, std::string_view words) {
    return std::ranges::any_of(split(words, ' '),
                               [lower = lowercase(text)](std::string_view word) { return contains(lower, word); });
  };
  std::optional<Fact> sign;
  if (contains(model.family, "_vl")) sign = name != nullptr ? *name : facts.default_fact("the model");
  for (const auto& [key, fact] : facts.under("")) {
    const bool is_of_data = has_word(key, "data train_file");
    const bool is_sign =
        has_word(key, "image video audio pixel vision _vit processor") ||
        (is_of_data && has_word(fact->value, "image img video audio vision vqa ocr mllm llava caption"));
    if (is_sign && fact->default_of.empty() && !setup::is_off(*fact)) sign = *fact;
  }
  if (sign)
    facts.add_not_modelled("images", *sign, "The job may have images or sound, and the figures are for text alone.",
                           false);
}

}  // namespace

std::optional<Model> read_model(const Flags& given, Examination& examination) {
  const Fact* const fact = examination.facts.find("arg.model_name_or_path");
  if (!given.model && fact == nullptr) {
    examination.why_no_model = "the files name no model";
    return std::nullopt;
  }
  if (!given.model && fact->syntax == setup::Syntax::shell && fact->span.begin == fact->span.end) fact->reject("");
  const std::optional<ModelSource> source =
      given.model ? find_model(*given.model) : source_named_by(*fact, examination.facts.notes);
  if (!source) {
    const std::string cause = !fact->is_known ? fmt::format("{} {}", fact->place(), fact->why_unknown())
                                              : fmt::format("'{}' at {} is not here, and cannot be had from the Hub{}",
                                                            fact->value, fact->place(), suggest_preset(fact->value));
    if (given.parameters) examination.why_no_model = cause;
    if (!given.parameters) examination.reading.ask("--model", cause, fact->origin());
    return std::nullopt;
  }
  try {
    Model model = describe_or_trace_model(*source, choice_to_trace(given.strategy, Stack::hf));
    if (!given.model) examination.reading.add("--model", source->name, *fact);
    if (fact != nullptr && fact->is_known && !model.quantization) take_quantization_from_name(*fact, examination.facts);
    if (model.has_towers()) look_for_images(model, fact, examination.facts);
    return model;
  } catch (const std::runtime_error& error) {
    // A config that the user named and that is broken is a slip. One of no language model is not.
    if (given.model && !contains(error.what(), "\"model_type\"")) throw;
    examination.why_no_model = error.what();
    return std::nullopt;
  }
}

void keep_known_targets(const Model& model, Examination& examination) {
  setup::Reading& reading = examination.reading;
  const setup::ReadSetting* const targets = reading.find("--lora-targets");
  if (targets == nullptr) return;
  const std::vector<std::string> known = hf::adaptable_modules(model);
  std::vector<std::string> kept;
  for (const std::string_view target : split(targets->value, ',')) {
    const std::string module(target.substr(target.rfind('.') + 1));
    if (std::ranges::count(known, module) > 0) kept.push_back(module);
  }
  if (kept.empty())
    examination.facts.notes.push_back(fmt::format(
        "The model has no layer named {}, so every linear layer is taken to have an adapter", targets->value));
  std::ranges::find(reading.settings, "--lora-targets", &setup::ReadSetting::flag)->value =
      kept.empty() ? std::string(kAllLinear) : join(kept, ",");
}

}  // namespace headroom
