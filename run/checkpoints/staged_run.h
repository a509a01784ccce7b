// A run that has made its last update, and whose trained weights are whole in its folder but not yet a model.
#pragma once

#include "run/checkpoints/model_folder.h"

namespace headroom {

// These are keys of RunIdentity, which say how the model is to be put together.
inline constexpr const char* kMergesKey = "merges";
inline constexpr const char* kDtypeKey = "dtype";

// It depends on nothing outside the folder.
class StagedRun {
 public:
  static bool is_in(const fs::path& output);

  explicit StagedRun(const fs::path& output);
  StagedRun(const StagedRun&) = delete;
  StagedRun& operator=(const StagedRun&) = delete;
  ~StagedRun() = default;

  const Manifest& record() const { return record_; }
  const ModelFolder& folder() const { return folder_; }
  // Returns an empty text if the trained weights are as they were written.
  std::string damage() const;

  // Makes the folder a model. A merge takes its base from `base_name`, and checks it. A failure leaves the weights as
  // they are, and throws RunError with the command that goes on.
  void finish(const std::string& base_name) const;

 private:
  Manifest record_;
  Model model_;
  ModelFolder folder_;
};

// Fetches the weights of an adapter's base. `name` is a folder, a preset or a Hub id.
fs::path find_base_weights(const std::string& name, const PublicName& trained_on);

}  // namespace headroom
