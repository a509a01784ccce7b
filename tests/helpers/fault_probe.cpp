// The runtime, with a fault in the rank that has FAULT_RANK, once the file FAULT_AFTER exists. FAULT is `hang`, `nan`,
// `stall`, which never enters a collective, or `crowd`, which takes most of the device's memory as another program
// would. Or it is the number of a signal, which the launcher gets in the tenth micro-batch.
#include <ATen/ops/empty.h>
#include <unistd.h>

#include <csignal>

#include "app/runtime/runtime_main.h"
#include "runtime/executor/buffer_table.h"

int main(int argc, char** argv) {
  using namespace headroom;
  const std::string fault = environment_variable("FAULT").value_or("");
  const fs::path trigger = environment_variable("FAULT_AFTER").value_or("");
  const bool is_victim =
      environment_variable("SLURM_PROCID").value_or(argv[argc - 1]) == environment_variable("FAULT_RANK");
  return runtime_main(argc, argv, [&](const Step& step, const BufferTable& buffers) {
    while (is_victim && fault == "stall" && step.communicates() && fs::exists(trigger)) pause();
    if (!is_victim || step.action != Action::backward || step.phase != Phase::loss || !fs::exists(trigger)) return;
    if (fault == "nan") buffers.tensor(step, Role::input).fill_(NAN);
    while (fault == "hang") pause();
    static int micro_batches = 0;
    if (const int signal = static_cast<int>(std::strtol(fault.c_str(), nullptr, 10));
        signal > 0 && ++micro_batches == 10) {
      kill(getppid(), signal);
      sleep(1);
    }
    static Tensors taken;
    if (fault == "crowd") taken.push_back(at::empty({int64_t{1} << 20U}, at::TensorOptions(at::kByte)));
  });
}
