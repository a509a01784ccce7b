#pragma once

#include <string_view>

namespace headroom {

// Writes a line to standard error. A closed pipe or a full disk there is no reason to stop the work.
void note(std::string_view line);

}  // namespace headroom
