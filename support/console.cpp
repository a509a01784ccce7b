#include "support/console.h"

#include <cstdio>
#include <string>

namespace headroom {

void note(std::string_view line) {
  const std::string text = std::string(line) + '\n';
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace headroom
