#pragma once

#include "run/launch/prepared_data.h"
#include "run/launch/run_spec.h"

namespace headroom {

// These keys of RunIdentity are no flags. The first four let a resumed run make the same tokens from the same base, and
// the last recognises the data file without tokenizing it.
inline constexpr const char* kStartedKey = "started";  // A chat template may print the time.
inline constexpr const char* kTextTokensKey = "text_tokens";
inline constexpr const char* kLearnsBaseStopKey = "learns_base_stop";
inline constexpr const char* kBaseCommitKey = "base_commit";
inline constexpr const char* kDataFileKey = "data_file";

// Leaves out what takes long to hash: kBaseWeightsKey and kDataFileKey.
RunIdentity identity_of(const RunSpec& spec, const PreparedData& data, const DataRequest& request,
                        const ModelSource& source);

// Makes the request ask for the tokens that the run with this identity made.
void ask_as_before(RunIdentity identity, DataRequest& request);

// Throws InputError, naming what differs, unless the newest checkpoint that can be read is of this very run.
void check_can_resume(const RunSpec& spec);
// Adds the newest checkpoint, if there is one.
std::string with_resume_hint(const std::string& failure, const fs::path& checkpoints);

// When the run must have ended, in Unix seconds: after --time-limit, or with Slurm's job. 0 is never.
double deadline_of(const std::optional<std::string>& time_limit);

// "90s", "30m", "12h", "2d", or as Slurm writes it: "90", "12:00:00", "1-06:00:00".
double parse_duration_seconds(const std::string& text, const char* flag);

}  // namespace headroom
