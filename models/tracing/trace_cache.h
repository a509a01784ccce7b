// Gets a config's trace from the cache, or else from the tracer in the user's Python.
#pragma once

#include <memory>
#include <string>

#include "models/tracing/trace.h"

namespace headroom::tracing {

struct TraceOutcome {
  std::shared_ptr<const Trace> trace;
  std::string why_not;  // Where there is no trace, this finishes the sentence "It cannot be traced, because ...".
};

// Several threads may call this at once. A config is traced only once for the same Python and libraries.
TraceOutcome find_trace(const std::string& config_text);

}  // namespace headroom::tracing
