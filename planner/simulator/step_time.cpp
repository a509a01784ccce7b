#include "planner/simulator/step_time.h"

#include <algorithm>

#include "support/units.h"

namespace headroom {
namespace {

// docs/predictions.md says what each of these rests on.
constexpr double kLinkEfficiency = 0.75;
constexpr double kHostLinksOfANode = 4;  // GPUs beyond these share them, through PCIe switches
constexpr double kDiskBytesPerSecond = 5e9;

// Where the rings of one axis lie. All of them run at once.
struct Rings {
  double ranks = 1;     // Each ring has so many.
  double nodes = 1;     // Each ring passes through so many.
  double per_node = 1;  // So many rings share one node's network.
};

Rings rings_of(MeshAxis axis, const Mesh& mesh, const Cluster& cluster) {
  const int64_t ranks = mesh.size_of(axis);
  const int64_t stride = mesh.stride_of(axis);
  const int64_t node_ranks = cluster.gpus_per_node();
  if (cluster.nodes == 1 || node_ranks % (stride * ranks) == 0) return {real(ranks)};
  const int64_t spanned_nodes = std::max<int64_t>(2, ((stride * ranks) + node_ranks - 1) / node_ranks);
  const int64_t rings = mesh.stride_of(std::min(axis, MeshAxis::pipeline));
  return {real(ranks), real(std::min(ranks, spanned_nodes)), real(std::min(rings, node_ranks))};
}

Transfer transfer_of(Action collective) {
  if (collective == Action::all_gather) return Transfer::all_gather;
  return collective == Action::reduce_scatter ? Transfer::reduce_scatter : Transfer::all_reduce;
}

// A ring passes all but one rank's part over its slowest link, and an all-reduce goes round twice.
double collective_seconds(Action action, const Rings& rings, double bytes, double tensors, const Cluster& cluster) {
  const double hops = rings.ranks - 1;
  const double share_bytes = bytes / rings.ranks;
  const double rounds = action == Action::all_reduce ? 2 : 1;
  const GpuProfile& gpu = cluster.gpu;
  const auto hop_seconds = [&](const Link& link, double sharers) {
    return rounds * (link.latency_seconds + (share_bytes * sharers / (link.bytes_per_second * kLinkEfficiency)));
  };
  const Curve& curve = gpu.calibration.curves[transfer_of(action)];
  const double inner_seconds = curve.is_measured() && gpu.calibration.link == gpu.link.name
                                   ? curve.seconds(share_bytes, std::max(1.0, tensors))
                                   : hop_seconds(gpu.link, 1);
  if (rings.nodes == 1) return hops * inner_seconds;

  // Chunks are pipelined, so the network's bandwidth holds back every hop, and its latency only those that cross it.
  const double inner_hops = rings.ranks - rings.nodes;
  const double crossing_seconds = hop_seconds(cluster.network, rings.per_node);
  const double saved_seconds = rounds * (cluster.network.latency_seconds - gpu.link.latency_seconds);
  return std::max(inner_hops > 0 ? hops * inner_seconds : 0, (hops * crossing_seconds) - (inner_hops * saved_seconds));
}

// Both directions at once, as in one hop of a gather between two ranks.
double send_recv_seconds(const Step& step, const Mesh& mesh, const Cluster& cluster) {
  const int64_t stage_ranks = mesh.stride_of(MeshAxis::pipeline);
  const int64_t node_ranks = cluster.gpus_per_node();
  const int64_t first = step.boundary * stage_ranks;
  const bool leaves_node = first / node_ranks != (first + (2 * stage_ranks) - 1) / node_ranks;
  const Rings pair{2, leaves_node ? 2.0 : 1.0, real(std::min(stage_ranks, node_ranks))};
  return collective_seconds(Action::all_gather, pair, 2 * step.cost.link_bytes, 1, cluster);
}

// More ranks than were measured share what those reached together. The cpu device's curves are already for its ranks.
double measured_seconds(const Curve& curve, double bytes, const Cost& cost, double ranks, const Cluster& cluster) {
  const double crowding = cluster.is_cpu() ? 1 : std::max(1.0, ranks / real(cluster.gpu.calibration.ranks));
  return curve.seconds(bytes * crowding, cost.launches);
}

double host_seconds(const Step& step, const Cluster& cluster) {
  const double ranks = real(cluster.gpus_per_node());
  const double bytes = step.cost.memory_bytes;
  if (step.action == Action::read_weights || step.action == Action::write_weights)
    return bytes * ranks / kDiskBytesPerSecond;
  const Transfer transfer = step.action == Action::update ? Transfer::host_update : Transfer::host_pass;
  if (const Curve& curve = cluster.gpu.calibration.curves[transfer]; curve.is_measured())
    return measured_seconds(curve, bytes, step.cost, ranks, cluster);
  return bytes / std::min(cluster.host.rank_bytes_per_second, cluster.host.memory_bytes_per_second / ranks);
}

double host_link_seconds(const Step& step, const Cluster& cluster) {
  const double bytes = step.cost.link_bytes;
  if (bytes == 0) return 0;
  const double ranks = step.cost.is_in_turns ? 1 : real(cluster.gpus_per_node());
  const Transfer transfer = step.lane == Lane::to_host ? Transfer::to_host : Transfer::to_device;
  if (const Curve& curve = cluster.gpu.calibration.curves[transfer]; curve.is_measured())
    return measured_seconds(curve, bytes, step.cost, ranks, cluster);
  const Link& link = cluster.gpu.host_link;
  const double link_bytes_per_second =
      link.bytes_per_second * kLinkEfficiency * std::min(1.0, kHostLinksOfANode / ranks);
  return (std::max(1.0, step.cost.launches) * link.latency_seconds) +
         (bytes / std::min(link_bytes_per_second, cluster.host.memory_bytes_per_second / ranks));
}

}  // namespace

// The terms add, rather than the longer one hiding the other, so a product's efficiency rises smoothly with its FLOPs
// a byte and with its size. Sums of kernels then cost what the kernels do, and a linear fit finds the rates.
double compute_seconds(const Cost& cost, const Cluster& cluster) {
  const GpuProfile& gpu = cluster.gpu;
  const KernelRates& kernels = gpu.kernels;
  const double fp32_rate = gpu.fp32_flops_per_second * kernels.fp32_efficiency;
  const double product_rate = cost.is_16_bit ? gpu.tensor_flops_per_second * kernels.tensor_efficiency : fp32_rate;
  // The cpu's attention kernel works in fp32 whatever it is given.
  const double attention_peak =
      cost.is_16_bit && !cluster.is_cpu() ? gpu.tensor_flops_per_second : gpu.fp32_flops_per_second;
  return (cost.flops / product_rate) + (cost.fp32_flops / fp32_rate) +
         (cost.attention_flops / (attention_peak * kernels.attention_efficiency)) +
         ((cost.memory_bytes + cost.pointwise_bytes) / (gpu.memory_bytes_per_second * kernels.memory_efficiency)) +
         (cost.launches * kernels.launch_seconds) + (cluster.is_cpu() ? cost.interpreter_seconds : 0);
}

double communication_seconds(const Step& step, const Mesh& mesh, const Cluster& cluster) {
  if (!step.communicates()) return 0;
  if (step.action == Action::send_recv) return send_recv_seconds(step, mesh, cluster);
  const Cost& cost = step.cost;
  const Rings rings = rings_of(step.axis, mesh, cluster);
  if (is_collective(step.action))
    return collective_seconds(step.action, rings, cost.link_bytes, cost.launches, cluster);
  return cost.exchanges * collective_seconds(cost.exchanges_sum ? Action::reduce_scatter : Action::all_gather, rings,
                                             cost.link_bytes, 1, cluster);
}

double seconds_of_step(const Step& step, const Mesh& mesh, const Cluster& cluster) {
  if (step.communicates())
    return communication_seconds(step, mesh, cluster) +
           (step.lane == Lane::compute ? compute_seconds(step.cost, cluster) : 0);
  if (step.lane == Lane::drive) {
    return step.cost.link_bytes * real(cluster.gpus_per_node()) /
           (cluster.drive ? cluster.drive->bytes_per_second : kUsualDriveBytesPerSecond);
  }
  if (step.lane == Lane::host) return host_seconds(step, cluster);
  if (step.lane == Lane::to_device || step.lane == Lane::to_host) return host_link_seconds(step, cluster);
  const double seconds = compute_seconds(step.cost, cluster);
  const Curve& update = cluster.gpu.calibration.curves[Transfer::update];
  if (step.action != Action::update || !update.is_measured()) return seconds;
  return std::max(seconds, update.seconds(step.cost.memory_bytes, step.cost.launches));
}

double share_taken_from_compute(const Step& step, const Cluster& cluster) {
  if (step.lane == Lane::compute || step.lane == Lane::drive) return 0;
  if (is_collective(step.action)) return cluster.gpu.kernels.collective_share;
  // A GPU has engines of its own for copies, but a kernel on the network's stream needs the same memory bandwidth.
  return cluster.is_cpu() || step.lane == Lane::network ? 1 : 0;
}

}  // namespace headroom
