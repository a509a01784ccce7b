// A folder that transformers or peft loads. It is put together in a subfolder and moved up only when whole, with its
// config last, so a failure never leaves something that loads.
#pragma once

#include <optional>
#include <string>

#include "models/adapters.h"
#include "support/dtype.h"
#include "support/files.h"

namespace headroom {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr const char* kStagingFolder = ".unfinished";

struct ModelFolder {
  fs::path path;
  const Model& base;
  std::optional<Lora> lora;
  bool merges = false;
  DType dtype{};

  bool holds_whole_model() const { return !lora || merges; }
  // The adapters, or else the model.
  Model trained_part() const;
  int64_t weight_bytes() const;

  // Where the trained part is to be written, and all that is not weights.
  fs::path trained_folder() const { return path / kStagingFolder / "trained"; }
  fs::path companions_folder() const { return path / kStagingFolder / "companions"; }

  // Takes the disk space, and gathers the configs and the tokenizer's files from `source_folder`, if there is one.
  void stage(const std::string& config_text, const std::string& base_name, const fs::path& source_folder) const;
  // Returns a sentence that says what is there now. Only a merge reads `base_weights`.
  std::string publish(const fs::path& base_weights) const;
};

struct StoredAdapter {
  Lora lora;
  std::string base_name;
};
StoredAdapter read_adapter_config(const fs::path& file);

void copy_file_durably(const fs::path& from, const fs::path& to);

}  // namespace headroom
