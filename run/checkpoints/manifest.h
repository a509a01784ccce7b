// A run's checkpoints: each a folder of safetensors files, one for each shard, and a manifest. See docs/formats.md.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "planner/job/job.h"
#include "support/errors.h"
#include "support/files.h"

namespace headroom {

inline constexpr const char* kManifestFile = "checkpoint.json";

// Sample order and dropout follow from the seed and the step, so this is all the state that is not a tensor.
struct Progress {
  int64_t step = 0;
  int64_t applied_updates = 0;  // the steps that no overflow skipped
  double loss_scale = 1;
  int64_t steps_since_overflow = 0;
  double first_loss = 0;
};

// What must not change when a run is resumed, by the name that the user knows it by.
using RunIdentity = std::map<std::string, std::string>;

struct StateFile {
  std::string name;
  std::string checksum;
};

struct Manifest {
  Progress progress;
  RunIdentity identity;
  std::vector<StateFile> files;
  std::vector<StateFile> companions;  // the config and the tokenizer

  std::vector<StateFile> all_files() const;
};

// Not damage, so the checkpoint before must not be used in its place.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

// Newest first.
std::vector<fs::path> list_checkpoints(const fs::path& folder);
// Throws InputError for one that is damaged.
Manifest read_manifest(const fs::path& checkpoint);
// Empty where the file is as it was written.
std::string damage_to(const fs::path& checkpoint, const StateFile& file);
// Out of the list, but not deleted.
void set_aside(const fs::path& checkpoint);

// Where the ranks write their files.
fs::path unfinished_checkpoint(const fs::path& folder);
// Copies a folder's files there.
std::vector<StateFile> add_companions(const fs::path& folder, const fs::path& companions);
// The checkpoint appears at once and on disk. Only then are all but the newest `kept` deleted.
fs::path publish_checkpoint(const fs::path& folder, const Manifest& manifest, int64_t kept);

// Of one checkpoint's tensors, on the native stack.
int64_t checkpoint_bytes(const Job& job, const Strategy& strategy);

}  // namespace headroom
