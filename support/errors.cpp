#include "support/errors.h"

#include <cstdio>
#include <string>

namespace headroom {

int report_failure(const std::exception& error) {
  std::fputs((std::string("headroom: ") + error.what() + "\n").c_str(), stderr);
  return dynamic_cast<const InputError*>(&error) != nullptr ? kExitBadInput : kExitRunFailed;
}

}  // namespace headroom
