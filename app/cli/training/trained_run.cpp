#include "app/cli/training/trained_run.h"

#include <fmt/format.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "app/question/stored_run.h"
#include "planner/advice/answer_json.h"
#include "run/checkpoints/base_model.h"
#include "run/checkpoints/staged_run.h"
#include "run/checkpoints/trained_state.h"
#include "run/launch/output_folder.h"
#include "run/launch/resumption.h"
#include "support/checksum.h"
#include "support/console.h"

namespace headroom {
namespace {

// These return nothing where the input cannot be compared with the record, as when it is gone.
std::optional<bool> is_same_data(const Flags& flags, const RunIdentity& identity) {
  if (!identity.contains(kDataFileKey) || !fs::is_regular_file(flags.train.data)) return std::nullopt;
  return checksum_of_file(flags.train.data) == identity.at(kDataFileKey);
}

std::optional<bool> is_same_model(const Flags& flags, const RunIdentity& identity) {
  if (!identity.contains(kModelKey) || !flags.model || !fs::exists(*flags.model)) return std::nullopt;
  try {
    ModelSource source = find_model(*flags.model);
    if (!flags.train.from_scratch) untie_stored_head(source, describe_model(source), /*compares_all=*/true);
    return model_fingerprint(source.config_text, describe_model(source),
                             flags.train.from_scratch ? fs::path() : source.folder) == identity.at(kModelKey);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// A merge that is still to come checks its base itself.
void check_is_same_run(const Flags& flags, const fs::path& resumed_plan, const RunIdentity& identity, bool will_merge) {
  const auto refuse = [&flags](const std::string& change) {
    throw InputError(fmt::format("{} for the run in {}, which has made its last update; name a new --output", change,
                                 flags.train.output));
  };
  const std::optional<bool> same_data = flags.given.contains("--data") ? is_same_data(flags, identity) : std::nullopt;
  std::optional<bool> same_model = flags.given.contains("--model") ? is_same_model(flags, identity) : std::nullopt;
  if (will_merge) same_model = true;
  if (same_data == false) refuse("--data: is not the file that was read");
  if (same_model == false) refuse("--model: is not the model that was loaded");
  if (resumed_plan.empty()) return;
  const Json plan = read_json_file(resumed_plan);
  for (const ChangedFlag& change : changed_flags_between(flags_of_plan({plan, resumed_plan.string()}), flags)) {
    const bool has_moved = (change.flag == "--data" && same_data) || (change.flag == "--model" && same_model);
    const bool follows = change.after.empty() && is_among(change.flag, "--steps --epochs");
    if (!has_moved && !follows && !is_among(change.flag, "--save-every --keep-checkpoints --report-to"))
      refuse(change.describe());
  }
}

void print_conclusion(const Flags& flags, int64_t steps, const std::string& text) {
  fmt::print("{}",
             flags.json
                 ? format_json({{"schema", kJsonSchema}, {"stack", "native"}, {"steps", steps}, {"finished", true}})
                 : text + "\n");
}

}  // namespace

void ignore_time_warning() { std::signal(SIGUSR1, SIG_IGN); }

bool conclude_trained_run(const Flags& flags, const fs::path& resumed_plan) {
  const fs::path output = flags.train.output;
  const OutputFolder::State state = OutputFolder::inspect(output, flags.train.resumes);
  if (state == OutputFolder::State::finished) {
    if (const std::string damage = damage_to_finished_run(output); !damage.empty()) {
      throw RunError(
          fmt::format("the run in {} had finished, but its model is damaged: {}{}", output.string(), damage,
                      list_checkpoints(output / "checkpoints").empty()
                          ? ""
                          : fmt::format("; delete its {} and --resume goes on from its last checkpoint",
                                        fs::exists(output / kConfigFile) ? kConfigFile : kAdapterConfigFile)));
    }
    check_is_same_run(flags, resumed_plan, record_of_finished_run(output).identity, /*will_merge=*/false);
    print_conclusion(flags, 0, fmt::format("The run in {} has finished, so there is nothing to do.", output.string()));
    return true;
  }
  if (state != OutputFolder::State::trained) return false;
  if (lowercase(flags.hardware.device.value_or("")) == "dry") {
    print_conclusion(
        flags, 0,
        fmt::format("The run in {} has made its last update, so there is nothing to rehearse.", output.string()));
    return true;
  }

  const OutputFolder lock(output, /*resumes=*/true);
  const StagedRun run(output);
  if (const std::string damage = run.damage(); !damage.empty()) {
    if (list_checkpoints(output / "checkpoints").empty())
      throw RunError(fmt::format("the trained weights are damaged, and there is no checkpoint: {}", damage));
    note("Damaged, and passed over: " + damage);
    return false;
  }
  check_is_same_run(flags, resumed_plan, run.record().identity, run.folder().merges);
  ignore_time_warning();
  run.finish(flags.model.value_or(""));
  print_conclusion(flags, run.record().progress.step, run.folder().describe());
  return true;
}

}  // namespace headroom
