#include "planner/stacks/emulation/pytorch_process.h"

#include <fmt/format.h>

#include "planner/job/model_parallelism.h"
#include "planner/stacks/emulation/versions.h"
#include "support/units.h"

namespace headroom::emulation {
namespace {

// Python with transformers and DeepSpeed takes this beyond LibTorch. In bench/trainer_cpu_ranks.py, a rank's peak RSS
// less its tensors is up to 910 MiB, of which the host's profile counts 464.
constexpr int64_t kInterpreterBytes = 448 * kMiB;

}  // namespace

Schedule empty_pytorch_schedule(const Job& job, const Strategy& strategy) {
  const Settings& settings = strategy.settings;
  return {.mesh = mesh_of(job, strategy),
          .allocator = {.has_expandable_segments = settings[Setting::expandable_segments] == 1 &&
                                                   versions_of(settings).have(Trait::has_expandable_segments),
                        .releases_cache = true,
                        .largest_split_bytes = settings[Setting::max_split_size_mb].value_or(0) * kMiB},
          .interpreter_bytes = kInterpreterBytes};
}

// parseChosenWorkspaceSize in aten/src/ATen/cuda/CublasHandlePool.cpp.
std::vector<Tensor> make_cublas_workspaces(Engine& engine, const Job& job, const Strategy& strategy) {
  if (!engine.is_cuda || !versions_of(strategy.settings).have(Trait::has_sdpa)) return {};
  const int64_t bytes = job.cluster.gpu.compute_capability >= 90 ? 32 * kMiB : (8 * kMiB) + (128 * kKiB);
  return {engine.scratch(bytes), engine.scratch(bytes)};
}

std::string why_attention_cannot_run(Attention kernel, const Job& job, const Strategy& strategy) {
  if (kernel != Attention::flash) return "";
  if (job.cluster.is_cpu()) return "it needs a GPU";
  if (!job.cluster.gpu.has_flash_attention())
    return fmt::format("it needs Ampere or newer, and {} is older", job.cluster.gpu.name);
  if (strategy.precision == Precision::fp32) return "it needs a 16-bit precision";
  const auto is_too_wide = [](const ops::Attention& attention) { return attention.shape.head_width > 256; };
  return std::ranges::any_of(job.model->all<ops::Attention>(), is_too_wide) ? "it takes heads of at most 256" : "";
}

}  // namespace headroom::emulation
