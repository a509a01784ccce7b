#include "models/source.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "models/families/families.h"
#include "models/hub/repository.h"
#include "models/preset_names.h"
#include "models/tracing/trace_cache.h"
#include "models/weights/checkpoint.h"
#include "support/errors.h"

namespace headroom {
namespace {

// The usual mistake is to name the weights, which would take long to read as text.
constexpr uintmax_t kLargestConfigBytes = uintmax_t{16} << 20U;

ModelSource from_config_file(const std::string& name, const fs::path& config) {
  std::error_code unknown;
  const uintmax_t bytes = fs::file_size(config, unknown);
  if (!unknown && bytes > kLargestConfigBytes) {
    throw InputError(fmt::format("{}: too large for a config.json; give --model the model's folder", config.string()));
  }
  return {.name = name, .config_text = read_text_file(config), .config_origin = config.string()};
}

// Python writes an infinite number as a bare word, as it does for the limits of Mamba 2. This one is as long.
Json parse_config(const ModelSource& source) {
  const std::string finite = replace_all(source.config_text, "Infinity", "1.00e308");
  return parse_json(replace_all(finite, "\"1.00e308\"", "\"Infinity\""), source.config_origin);
}

void fetch_weights(HubRepository& repository) {
  if (!repository.is_cached(kWeightsIndexFile) && repository.fetch_if_present(kSingleWeightsFile)) return;
  const std::optional<fs::path> index = repository.fetch_if_present(kWeightsIndexFile);
  if (!index) {
    throw InputError(
        fmt::format("{} has no safetensors weights, and pickled ones are never read; convert them with "
                    "transformers' save_pretrained and give --model that folder",
                    repository.id()));
  }
  for (const std::string& shard : shard_names(*index)) repository.fetch(shard);
}

}  // namespace

ModelSource find_model(const std::string& name, const std::string& hub_commit) {
  std::error_code ignored;
  const fs::path config = fs::is_directory(name, ignored) ? fs::path(name) / "config.json" : fs::path(name);
  if (fs::exists(config, ignored)) {
    ModelSource source = from_config_file(name, config);
    source.folder = fs::absolute(config).parent_path();
    return source;
  }

  for (const EmbeddedFile& preset : model_presets()) {
    if (preset.name == lowercase(name)) return preset_source(preset);
  }
  if (fs::is_directory(name, ignored))
    throw InputError(fmt::format("--model: the folder '{}' has no config.json", name));
  if (!is_hub_id(name) || name.ends_with(".json")) {
    const std::string nearest = suggest_preset(name);
    throw InputError(fmt::format("--model: '{}' is not a preset, a path or a Hub id (owner/name){}", name,
                                 nearest.empty() ? "; `headroom models` lists the presets" : nearest));
  }
  try {
    return hub_source(name, name, hub_commit);
  } catch (const InputError& error) {
    throw InputError(fmt::format("--model: '{}' is not a path here, so it was taken for a Hub id: {}{}", name,
                                 error.what(), suggest_preset(name)));
  }
}

ModelSource preset_source(const EmbeddedFile& preset) {
  const std::string name(preset.name);
  const Json config = parse_json(preset.text, name);
  return {.name = name,
          .config_text = std::string(preset.text),
          .config_origin = "preset " + name,
          .hub_repository = JsonFields(config, name).text("_name_or_path")};
}

ModelSource hub_source(const std::string& name, const std::string& repository, const std::string& commit) {
  const fs::path config = HubRepository(repository, /*newest=*/false, commit).fetch("config.json");
  ModelSource source = from_config_file(name, config);
  source.hub_commit = config.parent_path().filename();
  source.hub_repository = repository;
  return source;
}

Model describe_model(const ModelSource& source) {
  const Json config = parse_config(source);
  return describe_model(JsonFields(config, source.config_origin), source.name, [&source] {
    // A config of another name need not belong to the weights beside it.
    const fs::path file = source.config_origin;
    return file.filename() == "config.json" ? count_stored_parameters(fs::absolute(file).parent_path()) : 0;
  });
}

Model describe_or_trace_model(const ModelSource& source, std::optional<bool> is_traced) {
  const Json json = parse_config(source);
  const JsonFields config(json, source.config_origin);
  const bool is_of_another_task = config.has("architectures") && !names_causal_model(config) && !is_built_in(config);
  if (!is_traced.value_or(!is_built_in(config)) || is_of_another_task) return describe_model(source);
  tracing::TraceOutcome outcome = tracing::find_trace(json.dump());
  if (outcome.trace) return describe_traced_model(config, source.name, std::move(outcome.trace));
  try {
    Model model = describe_model(source);
    model.why_not_traced = outcome.why_not;
    return model;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}. It cannot be traced, because {}", error.what(), outcome.why_not));
  }
}

bool untie_stored_head(ModelSource& source, const Model& model, bool compares_all) {
  const fs::path file = source.config_origin;
  try {
    if (file.filename() != "config.json" ||
        !stores_tied_weights_apart(model, fs::absolute(file).parent_path(), compares_all))
      return false;
  } catch (const InputError&) {
    return false;  // Weights that cannot be read are no obstacle to planning, and `train` names the damage.
  }
  Json config = parse_json(source.config_text, source.config_origin);
  config["tie_word_embeddings"] = false;
  source.config_text = config.dump(2);
  return true;
}

PublicName public_name_of(const ModelSource& source) {
  if (!source.hub_repository.empty()) return {source.hub_repository, source.hub_commit};
  // A folder in the Hub's cache is models--OWNER--NAME/snapshots/COMMIT.
  const fs::path folder = (source.folder / "").lexically_normal().parent_path();
  const std::string repository = folder.parent_path().parent_path().filename();
  if (constexpr std::string_view kPrefix = "models--";
      folder.parent_path().filename() == "snapshots" && repository.starts_with(kPrefix))
    return {replace_all(repository.substr(kPrefix.size()), "--", "/"), folder.filename()};
  const fs::path typed = fs::path(source.name).lexically_normal();
  const bool is_below_here = typed.is_relative() && !typed.string().starts_with('.') && fs::is_directory(typed);
  return {is_below_here ? typed.string() : folder.filename().string()};
}

fs::path fetch_model_files(const ModelSource& source, WantedFiles wanted) {
  if (source.hub_repository.empty()) return source.folder;
  HubRepository repository(source.hub_repository, wanted.newest, wanted.newest ? "" : source.hub_commit);
  const fs::path config = repository.fetch("config.json");
  if (wanted.tokenizer) repository.fetch_if_present("tokenizer.json");
  if (wanted.companions && !hub_is_offline()) {
    for (const std::string_view file : kCompanionFiles) repository.fetch_if_present(std::string(file));
    repository.fetch_if_present(kChatTemplatesFolder + std::string("/tool_use.jinja"));
  }
  if (wanted.weights) fetch_weights(repository);
  return config.parent_path();
}

}  // namespace headroom
