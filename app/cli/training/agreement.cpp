#include "app/cli/training/agreement.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "planner/job/plan_file.h"
#include "run/launch/kernel_check.h"
#include "support/checksum.h"
#include "support/console.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {

Flags with_launched_shape(Flags flags, const Launcher& launcher) {
  const std::optional<Launcher::Shape> shape = launcher.shape();
  if (!shape) return flags;
  HardwareFlags& hardware = flags.hardware;
  if (hardware.gpus.value_or(shape->ranks) != shape->ranks)
    throw InputError(fmt::format("--gpus: the launcher started {} ranks; start one for each GPU", shape->ranks));
  if (hardware.nodes.value_or(shape->nodes) != shape->nodes)
    throw InputError(fmt::format("--nodes: the launcher started ranks on {}", format_plural(shape->nodes, "node")));
  hardware.gpus = shape->ranks;
  hardware.nodes = shape->nodes;
  hardware.launched_threads = shape->threads_per_rank;
  return flags;
}

void take_least_hardware(Cluster& cluster, Launcher& launcher) {
  const auto least = [&launcher](int64_t own) {
    for (const std::string& theirs : launcher.exchange(std::to_string(own)))
      own = std::min<int64_t>(own, std::stoll(theirs));
    return own;
  };
  cluster.gpu.capacity_bytes = least(cluster.gpu.capacity_bytes);
  cluster.gpu.compute_capability = static_cast<int>(least(cluster.gpu.compute_capability));
  if (cluster.host_ram_bytes) cluster.host_ram_bytes = least(*cluster.host_ram_bytes);
  if (cluster.drive)
    cluster.drive = {least(cluster.drive->capacity_bytes), real(least(std::llround(cluster.drive->bytes_per_second)))};
  if (cluster.margin_bytes) cluster.margin_bytes = least(*cluster.margin_bytes);
}

void reject_faulty_kernels(Cluster& cluster, Launcher& launcher) {
  if (cluster.usable_kernels().empty()) return;
  const std::optional<Launcher::Shape> shape = launcher.shape();
  KernelCheck own;
  for (const int64_t gpu :
       shape ? std::vector{shape->local_rank} : spaced_ranks(cluster, cluster.is_cpu() ? 1 : cluster.gpus))
    own.merge(check_kernels(cluster, gpu, CheckDepth::cached));
  KernelCheck all;
  for (const std::string& theirs : launcher.exchange(encode_kernel_check(own))) all.merge(decode_kernel_check(theirs));
  cluster.rejected_kernels = all.rejected();
  if (!all.faults.empty()) note(describe_faults(all));
}

void rank_zero_first(Launcher& launcher, const std::function<void()>& fetch) {
  if (launcher.is_rank_zero()) fetch();
  launcher.exchange("");
  if (!launcher.is_rank_zero()) fetch();
}

bool all_agree(Launcher& launcher, bool own) {
  const std::vector<std::string> all = launcher.exchange(own ? "yes" : "");
  return std::ranges::count(all, "yes") == std::ssize(all);
}

void check_ranks_agree(const RunSpec& spec, const Answer& answer, Launcher& launcher) {
  const auto differs = [&launcher](const std::string& own) {
    const std::vector<std::string> all = launcher.exchange(checksum_of(own));
    return std::ranges::count(all, all.front()) != std::ssize(all);
  };
  if (differs(Json(spec.identity).dump())) throw InputError("the ranks do not all see the same model, data and flags");
  if (differs(strategy_to_json(answer.job, answer.prediction.strategy).dump()))
    throw InputError("the ranks have different hardware, and came to different plans; give them one with --plan");
}

}  // namespace headroom
