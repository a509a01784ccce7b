#include <fmt/format.h>

#include "app/cli/training/planned_run.h"
#include "models/hub/repository.h"
#include "models/weights/checkpoint.h"
#include "run/launch/output_folder.h"
#include "support/units.h"

namespace headroom {
namespace {

// Returns an empty path unless the cache has every file of the weights.
fs::path cached_weights_folder(const ModelSource& source) {
  HubRepository repository(source.hub_repository, /*newest=*/false, source.hub_commit);
  const auto is_cached = [&repository](const std::string& file) { return repository.is_cached(file); };
  if (is_cached(kSingleWeightsFile)) return repository.fetch(kSingleWeightsFile).parent_path();
  if (!is_cached(kWeightsIndexFile)) return {};
  const fs::path index = repository.fetch(kWeightsIndexFile);
  return std::ranges::all_of(shard_names(index), is_cached) ? index.parent_path() : fs::path();
}

// Returns a sentence about the weights. It throws InputError if they are here and damaged.
std::string check_weights_at_hand(const ModelSource& source, const Model& model) {
  const fs::path folder = source.hub_repository.empty() ? source.folder : cached_weights_folder(source);
  if (folder.empty())
    return fmt::format("The weights are not here yet: `headroom download {}` fetches them.",
                       shell_quote(source.hub_repository));
  const auto is_weights = [](const fs::path& file) {
    return contains(file.filename().string(), ".safetensors") || file.extension() == ".bin";
  };
  if (std::none_of(fs::directory_iterator(folder), {}, is_weights))
    return fmt::format("{} has no weights yet, and the run will need them.", folder.string());
  locate_parameters(model, folder);
  read_stored_factors(model, folder);
  return "The weights are whole, and match config.json.";
}

}  // namespace

RunSummary rehearse(const PlannedRun& run) {
  const TrainFlags& train = run.flags.train;
  const Job& job = run.answer.job;
  RunSummary summary;
  if (!train.from_scratch) summary.outcome = check_weights_at_hand(run.source, *job.model);
  if (!train.output.empty() && job.workload.saves) {
    summary.outcome +=
        fmt::format("{}The disk has room for the {} that the run will write.", summary.outcome.empty() ? "" : "\n",
                    format_bytes(check_disk_space(train.output, run.spec)));
  }
  run.spec.hyperparameters.steps = 0;
  summary.ranks = run.launcher.run(run.spec);
  summary.measured = combine_reports(summary.ranks, job.cluster);
  return summary;
}

}  // namespace headroom
