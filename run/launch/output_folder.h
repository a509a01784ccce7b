#pragma once

#include <string>

#include "run/checkpoints/model_folder.h"
#include "run/launch/folder_lock.h"
#include "run/launch/run_spec.h"

namespace headroom {

// The --output folder, which is never overwritten nor shared.
class OutputFolder {
 public:
  // A `trained` run has made its last update, and lacks only the steps that make a model of its weights.
  enum class State : uint8_t { free, unfinished, trained, finished };
  // Throws InputError for a folder that this run may not write to. It changes nothing.
  static State inspect(const fs::path& path, bool resumes);
  static RunPaths paths_in(const fs::path& path, const RunSpec& spec);

  // Locks the folder until the process ends, however it ends.
  OutputFolder(const fs::path& path, bool resumes);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  // Writes the plan and the data's counts, clears what a killed run left half done, and checks the disk.
  void prepare(const RunSpec& spec, const std::string& plan_text, const std::string& data_counts_text) const;

 private:
  fs::path path_;
  FolderLock lock_;
};

ModelFolder model_folder_of(const fs::path& path, const RunSpec& spec);

// Throws InputError unless the disk has room for the model and for the checkpoints that the run will keep.
// Returns that need.
int64_t check_disk_space(const fs::path& output, const RunSpec& spec);

}  // namespace headroom
