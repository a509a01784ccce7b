// Under torchrun or srun every rank prepares the run for itself. These bring them all to the same result.
#pragma once

#include <functional>

#include "app/question/flags.h"
#include "planner/advice/answer.h"
#include "run/launch/launcher.h"

namespace headroom {

// Takes the number of ranks and nodes from the launcher, and throws InputError where the flags state others.
Flags with_launched_shape(Flags flags, const Launcher& launcher);

// Every rank plans for the least hardware that any has, and so comes to the same plan.
void take_least_hardware(Cluster& cluster, Launcher& launcher);

// Every rank goes without the kernels that failed their check on any card.
void reject_faulty_kernels(Cluster& cluster, Launcher& launcher);

// The other ranks wait for rank 0, and then find what it fetched in the cache.
void rank_zero_first(Launcher& launcher, const std::function<void()>& fetch);

bool all_agree(Launcher& launcher, bool own);

// Throws InputError unless all ranks have the same model, data, flags and plan.
void check_ranks_agree(const RunSpec& spec, const Answer& answer, Launcher& launcher);

}  // namespace headroom
