#include "run/checkpoints/staged_run.h"

#include <fmt/format.h>

namespace headroom {

bool StagedRun::is_in(const fs::path& output) { return fs::exists(output / kStagingFolder / kRunRecordFile); }

StagedRun::StagedRun(const fs::path& output)
    : record_(read_manifest_file(output / kStagingFolder / kRunRecordFile)), folder_{output, model_} {
  model_ = describe_model(find_model(folder_.companions_folder()));
  if (const fs::path config = folder_.companions_folder() / kAdapterConfigFile; fs::exists(config))
    folder_.lora = read_adapter_config(config).lora;
  folder_.merges = record_.identity[kMergesKey] == "on";
  folder_.dtype = parse_name<DType>(record_.identity[kDtypeKey], kRunRecordFile);
}

std::string StagedRun::damage() const {
  for (const StateFile& file : record_.files) {
    const fs::path place = folder_.trained_file(file.name);
    if (std::string found = damage_to(place.parent_path(), {place.filename(), file.checksum}); !found.empty())
      return found;
  }
  return "";
}

void StagedRun::finish(const std::string& base_name) const {
  const auto find_base = [&] {
    return find_base_weights(base_name, read_adapter_config(folder_.companions_folder() / kAdapterConfigFile).base);
  };
  try {
    folder_.publish(find_base, record_, /*leaves_record=*/true);
  } catch (const std::runtime_error& error) {
    const bool has_adapter = folder_.merges && fs::exists(folder_.adapter_folder() / kAdapterConfigFile);
    throw RunError(fmt::format(
        "{}. {}, and `headroom train --output {} --resume{}` finishes the job", error.what(),
        has_adapter ? "The adapter is kept in " + folder_.adapter_folder().string() : "The trained weights are kept",
        shell_quote(folder_.path.string()), has_adapter ? " --model BASE" : ""));
  }
}

fs::path find_base_weights(const std::string& name, const PublicName& trained_on) {
  ModelSource source = find_model(name, name == trained_on.name ? trained_on.revision : "");
  if (source.hub_repository == trained_on.name) source.hub_commit = trained_on.revision;
  return fetch_model_files(source, {.weights = true});
}

}  // namespace headroom
