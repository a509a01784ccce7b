#include "app/check/floor.h"

#include <cmath>

namespace headroom {

Floor floor_of(int64_t parameters, const Job& job, const Strategy& strategy) {
  const auto shards = static_cast<double>(shard_group(job, strategy));
  const bool is_full = strategy.tuning == Tuning::full;
  const bool is_16_bit =
      is_pure(strategy.precision) || (is_mixed(strategy.precision) && (!is_full || !is_fsdp(strategy.sharding)));
  const double value_bytes = is_16_bit ? 2 : 4;
  const bool has_master = is_full && is_16_bit && (is_mixed(strategy.precision) || is_zero(strategy.sharding));
  const double moment_bytes = strategy.optimizer == Optimizer::adamw ? 2 * (has_master ? 4 : value_bytes) : 0;
  const double weights =
      (strategy.tuning == Tuning::qlora ? 0.5 : value_bytes) / (strategy.sharding >= Sharding::zero3 ? shards : 1);
  const double gradients = is_full && strategy.optimizer < Optimizer::lomo
                               ? value_bytes / (strategy.sharding >= Sharding::zero2 ? shards : 1)
                               : 0;
  const double state =
      is_full && strategy.optimizer < Optimizer::lomo ? (moment_bytes + (has_master ? 4 : 0)) / shards : 0;
  const double on_host =
      (strategy.offload.params ? weights : 0) +
      (strategy.offload.optimizer ? state + (strategy.sharding == Sharding::zero1 ? 0 : gradients) : 0);
  const auto count = static_cast<double>(parameters);
  Floor floor{parameters, std::llround(count * (weights + gradients + state - on_host)),
              std::llround(count * on_host) * job.cluster.gpus_per_node()};
  if (strategy.settings[Setting::offload_device] == 1) floor.host_bytes = 0;
  if (floor.host_bytes > job.cluster.host_ram_bytes.value_or(INT64_MAX)) floor.verdict = Verdict::host_oom;
  if (floor.gpu_bytes > job.cluster.gpu.capacity_bytes) floor.verdict = Verdict::gpu_oom;
  return floor;
}

}  // namespace headroom
