#include <malloc.h>

#include "app/cli/commands.h"
#include "support/errors.h"

int main(int argc, char** argv) {
  // Each simulated pass frees what the next allocates again, and faulting it back in was a third of a fit's time.
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  try {
    return headroom::run_command({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    return headroom::report_failure(error);
  }
}
