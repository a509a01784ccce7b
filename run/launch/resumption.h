#pragma once

#include "run/launch/run_spec.h"

namespace headroom {

// Of the config and the start of each tensor. `weights` is empty for random ones.
std::string model_fingerprint(const std::string& config_text, const Model& model, const fs::path& weights);
// `data_fingerprint` stands for the tokens. The model's is of its config and of the start of each tensor.
RunIdentity identity_of(const RunSpec& spec, const std::string& data_fingerprint, int64_t started_unix_seconds);
// When the run with these checkpoints first started, which a chat template may print; now, if there are none.
int64_t first_start_of(const fs::path& checkpoints);

// Throws InputError, naming what differs, unless the newest checkpoint that can be read is of this very run.
void check_can_resume(const RunSpec& spec);
// Adds the newest checkpoint, if there is one.
std::string with_resume_hint(const std::string& failure, const fs::path& checkpoints);

// When the run must have ended, in Unix seconds: after --time-limit, or with Slurm's job. 0 is never.
double deadline_of(const std::optional<std::string>& time_limit);

// "90s", "30m", "12h", "2d", or as Slurm writes it: "90", "12:00:00", "1-06:00:00".
double parse_duration_seconds(const std::string& text, const char* flag);

}  // namespace headroom
