// The hf stack (transformers' Trainer), and the torch stack (a lean loop), which is the same parts set otherwise.
#pragma once

#include "planner/stacks/emulation/engine.h"
#include "planner/job/job.h"
#include "planner/schedule/schedule.h"

namespace headroom::hf {

// Runs the job in an emulation of PyTorch, and returns what that did.
// What any PyTorch program starts from: the mesh, the allocator's settings and Python, and no stages yet.
Schedule empty_pytorch_schedule(const Job& job, const Strategy& strategy);
// The forward and the backward pass run on two threads, each with a handle of its own.
std::vector<eager::Tensor> make_cublas_workspaces(eager::Engine& engine, const Job& job, const Strategy& strategy);

Schedule lower(const Job& job, const Strategy& strategy);

int64_t trainable_parameter_count(const Job& job, const Strategy& strategy);

}  // namespace headroom::hf
