// Describes a traced model as far as the planner needs it: by its parameters, and one opaque block for each layer.
#pragma once

#include "models/model.h"

namespace headroom::tracing {

void describe_traced(std::shared_ptr<const Trace> trace, Model& model);

// These return the names that --lora-targets and --modules-to-save may use.
std::vector<std::string> adaptable_modules(const Trace& trace);
std::vector<std::string> savable_modules(const Trace& trace);

}  // namespace headroom::tracing
