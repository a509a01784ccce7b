// Describes a traced model as far as the planner needs it: by its parameters, and one opaque block for each layer.
#pragma once

#include "models/model.h"
#include "models/tracing/trace.h"

namespace headroom::tracing {

void describe_traced(std::shared_ptr<const Trace> trace, Model& model);

AttentionShape shape_of(const AttentionStep& step);

// Returns the block of each of the trace's layers. It is kNone for a layer that never runs, or that a sketch leaves
// out.
std::vector<size_t> blocks_of_layers(const Model& model);

// These return the names that --lora-targets and --modules-to-save may use.
std::vector<std::string> adaptable_modules(const Trace& trace);
std::vector<std::string> savable_modules(const Trace& trace);

}  // namespace headroom::tracing
