#include <cstdio>
#include <cstdlib>

#include "app/runtime/runtime_main.h"

int main(int argc, char** argv) {
  const int status = headroom::runtime_main(argc, argv);
  // LibTorch's static destructors would take a tenth of a second to unregister its operators.
  std::fflush(nullptr);
  std::_Exit(status);
}
