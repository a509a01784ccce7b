// Which file is the model, in a folder that Trainer, DeepSpeed or FSDP wrote? Only names and headers are read.
#pragma once

#include <string>
#include <vector>

#include "support/files.h"

namespace headroom {

struct TrainerOutput {
  enum class Kind : uint8_t { model, adapter, needs_conversion };

  Kind kind{};
  fs::path folder;
  std::string command;                   // This command converts it.
  std::string advice;                    // It is in whole sentences.
  std::vector<std::string> passed_over;  // These newer checkpoints cannot be used, and each says why.
};

// Looks at the folder and then at its checkpoint-N, newest first. A conversion writes to `output`.
// Throws InputError where nothing is usable.
TrainerOutput inspect_trainer_output(const fs::path& folder, const fs::path& output);

}  // namespace headroom
