#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "models/source.h"
#include "planner/advice/answer_json.h"
#include "run/checkpoints/trained_state.h"
#include "run/checkpoints/trainer_output.h"
#include "run/launch/output_folder.h"
#include "run/launch/resumption.h"

namespace headroom {
namespace {

int print_outcome(const Flags& flags, OrderedJson details, const std::string& text) {
  details["schema"] = kJsonSchema;
  fmt::print("{}", flags.json ? format_json(details) : text + "\n");
  return kExitDone;
}

int advise(const Flags& flags, const fs::path& folder) {
  const TrainerOutput found = inspect_trainer_output(folder, flags.train.output.empty() ? "model" : flags.train.output);
  for (const std::string& cause : found.passed_over) fmt::print(stderr, "Unusable, and passed over: {}\n", cause);
  constexpr std::array kKinds = {"model", "adapter", "needs-conversion"};
  return print_outcome(flags,
                       {{"kind", kKinds.at(static_cast<size_t>(found.kind))},
                        {"folder", found.folder.string()},
                        {"written", false},
                        {"command", found.command.empty() ? OrderedJson() : OrderedJson(found.command)}},
                       found.advice);
}

// By default, the one that the config names.
DType chosen_dtype(const Flags& flags, const ModelSource& source) {
  const Json config = parse_json(source.config_text, source.config_origin);
  const JsonFields fields(config, source.config_origin);
  const std::string name = lowercase(flags.dtype.value_or(fields.text_or("dtype", fields.text_or("torch_dtype", ""))));
  if (is_among(name, "bf16 bfloat16")) return DType::bf16;
  if (is_among(name, "fp16 float16")) return DType::fp16;
  if (is_among(name, "fp32 float32") || !flags.dtype) return DType::fp32;
  throw InputError(fmt::format("--dtype: '{}' must be fp32, bf16 or fp16", name));
}

int export_state(const Flags& flags, const TrainedState& state) {
  if (flags.train.output.empty()) throw InputError("--output is required: a new folder for the model");
  if (!state.adapter && (flags.train.merges || flags.model))
    throw InputError(
        fmt::format("{}: is for LoRA, and this run tuned all weights", flags.model ? "--model" : "--merge"));
  OutputFolder::inspect(flags.train.output, /*resumes=*/false);

  const std::string base_name = flags.model.value_or(state.adapter ? state.adapter->base_name : "");
  const ModelSource source = find_model(fs::exists(state.folder / kConfigFile) ? state.folder.string() : base_name);
  const Model model = describe_model(source);
  const ModelFolder folder{flags.train.output, model, state.adapter ? std::optional(state.adapter->lora) : std::nullopt,
                           flags.train.merges, chosen_dtype(flags, source)};
  fs::path base_weights;
  if (folder.merges) {
    base_weights = fetch_model_files(find_model(base_name), {.weights = true});
    const std::string fingerprint = model_fingerprint(source.config_text, model, base_weights);
    if (!state.base_fingerprint.empty() && fingerprint != state.base_fingerprint)
      throw InputError(fmt::format("--model: '{}' is not the model that the adapter was trained on", base_name));
  }

  const OutputFolder lock(flags.train.output, /*resumes=*/false);
  folder.stage(source.config_text, base_name, state.folder);
  state.write_weights(folder.trained_part(), folder.trained_folder());
  const std::string outcome = folder.publish(base_weights);
  return print_outcome(flags,
                       {{"kind", folder.holds_whole_model() ? "model" : "adapter"},
                        {"folder", flags.train.output},
                        {"written", true},
                        {"from", state.folder.string()}},
                       fmt::format("{} It is of {}, from {}.", outcome, state.description, state.folder.string()));
}

}  // namespace

int run_export(const Flags& flags) {
  const fs::path folder = flags.files.front();
  if (!fs::is_directory(folder))
    throw InputError(fmt::format("{}: is not a folder; name a run's output folder or a checkpoint", folder.string()));
  const std::optional<TrainedState> state = find_trained_state(folder);
  return state ? export_state(flags, *state) : advise(flags, folder);
}

}  // namespace headroom
