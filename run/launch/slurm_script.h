#pragma once

#include <string>

#include "planner/advice/answer.h"

namespace headroom {

// An sbatch script that trains with the plan, and goes on from its last checkpoint when submitted again.
// Where the plan names no data, that is the script's argument.
std::string slurm_script(const Answer& answer, const fs::path& plan_file, bool plan_has_data,
                         const std::string& output);

}  // namespace headroom
