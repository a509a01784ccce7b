// Plays a trace of transformers' own model under the job's precision, adapters, attention and wrapper.
#pragma once

#include "models/tracing/trace.h"
#include "planner/stacks/hf/model/modules.h"

namespace headroom::hf {

ModelOutput run_traced_model(Pass pass);

}  // namespace headroom::hf
