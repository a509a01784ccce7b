// Resolves --model, which names a preset, a Hub id, a folder or a config.json.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "models/model.h"
#include "support/embedded.h"
#include "support/files.h"

namespace headroom {

struct ModelSource {
  std::string name;
  std::string config_text;
  std::string config_origin;
  std::string hub_repository;  // empty for a local model
  fs::path folder;             // Only a local model has one.
  std::string hub_commit;      // Every file is taken at this commit. A preset has none.
};

// A path that exists wins over a preset, and a preset over the Hub. Only a Hub id may need the network.
// `hub_commit` holds a Hub model to the commit that a run began with.
ModelSource find_model(const std::string& name, const std::string& hub_commit = "");
Model describe_model(const ModelSource& source);
// The same, or else the model of a trace. `is_traced` is left empty to trace only a family that is not built in.
Model describe_or_trace_model(const ModelSource& source, std::optional<bool> is_traced);

// Where the config says that the head is tied but the weights beside it hold another, this changes the config to say
// untied, as transformers does, and returns true. See stores_tied_weights_apart for `compares_all`.
bool untie_stored_head(ModelSource& source, const Model& model, bool compares_all);

// How a model is named in files that leave this machine.
struct PublicName {
  std::string name;      // a Hub id, or else a name with no part of an absolute path
  std::string revision;  // the Hub's commit, if known
};
PublicName public_name_of(const ModelSource& source);

// A preset holds only a model's shapes. To train it, its repository's own config.json is needed.
std::span<const EmbeddedFile> model_presets();
ModelSource preset_source(const EmbeddedFile& preset);
ModelSource hub_source(const std::string& name, const std::string& repository, const std::string& commit = "");

// The folder that holds the model's files, after fetching whichever of the wanted ones it has.
struct WantedFiles {
  bool tokenizer = false;   // tokenizer.json, which offline must be in the cache
  bool companions = false;  // Offline, only those that are in the cache are used.
  bool weights = false;
  bool newest = false;  // ask the Hub even where the cache has the model
};
fs::path fetch_model_files(const ModelSource& source, WantedFiles wanted);

// These files are copied with the weights into a trained model's folder.
inline constexpr auto kCompanionFiles =
    spellings("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
              "merges.txt", "tokenizer.model", "chat_template.jinja", "chat_template.json", "generation_config.json");

}  // namespace headroom
