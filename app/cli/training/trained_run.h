// `train --resume` on a run that has made its last update. Neither its data nor, but for a merge, its base is needed.
#pragma once

#include "app/question/flags.h"

namespace headroom {

// Finishes the model if that is still to do, or else checks it, and prints the outcome. Returns false, having done
// nothing, where there are updates left to make. It throws InputError for flags that ask for another run.
bool conclude_trained_run(const Flags& flags, const fs::path& resumed_plan);

// Slurm's warning that time is running out asks for a checkpoint. Once the weights are saved there is nothing more to
// save.
void ignore_time_warning();

}  // namespace headroom
