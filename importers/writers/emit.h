// `plan --emit`: a plan for the hf stack as the files that run it.
#pragma once

#include <map>

#include "models/source.h"
#include "planner/search/prediction.h"

namespace headroom::setup {

// The files that are written here run a job on this stack.
inline constexpr Stack kEmittedStack = Stack::hf;

// The same job under the names that its files will have for it. Throws InputError for what Trainer has no option for.
Strategy as_trainer_runs_it(const Job& job, Strategy strategy);

// Returns each file's text by its name: accelerate.yaml, ds_config.json if it is needed, train.py, launch.sh,
// job.sbatch and README.md.
std::map<std::string, std::string> emit_files(const ModelSource& source, const Job& job, const Prediction& prediction);

}  // namespace headroom::setup
