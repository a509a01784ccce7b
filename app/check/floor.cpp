#include "app/check/floor.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "models/families/families.h"
#include "planner/stacks/stacks.h"
#include "support/units.h"

namespace headroom {
namespace {

// A Llama has 12 times its width squared in each layer, and about one layer for each head of 128. Its vocabulary is
// small here, so that nearly all can be quantised and sharded.
Model llama_with(int64_t parameters) {
  constexpr int64_t kHeadWidth = 128;
  const int64_t heads =
      std::clamp<int64_t>(std::llround(std::cbrt(real(parameters) / 12 / kHeadWidth / kHeadWidth)), 1, 256);
  const Json config = {{"model_type", "unknown"},           {"architectures", {"LlamaForCausalLM"}},
                       {"hidden_size", heads * kHeadWidth}, {"num_hidden_layers", heads},
                       {"num_attention_heads", heads},      {"vocab_size", 256}};
  return describe_model(JsonFields(config, "--parameters"), "the model", [parameters] { return parameters; });
}

// The Llama's shapes decide the digits after the third.
int64_t state_bytes(const BytesByKind& bytes, double share) {
  const double sum =
      share * real(bytes[MemoryKind::weights] + bytes[MemoryKind::gradients] + bytes[MemoryKind::optimizer]);
  const double unit = std::pow(10.0, std::floor(std::log10(std::max(sum, 100.0))) - 2);
  return std::llround(std::round(sum / unit) * unit);
}

}  // namespace

Floor floor_of(int64_t parameters, Job job, const Strategy& strategy) {
  job.model = std::make_shared<Model>(llama_with(parameters));
  job.workload = {.seq_len = 2, .global_batch = job.cluster.gpus, .saves = false};
  const Choices choices = with_given(
      strategy, Choices{.precision = strategy.precision, .sharding = strategy.sharding, .offload = strategy.offload});
  const Prediction prediction = predict(job, with_defaults(job, choices));
  // The smallest Llama has more parameters than some models do.
  const double share = real(parameters) / real(job.model->parameter_count());
  const bool offloads = strategy.offload.optimizer || strategy.offload.params;
  Floor floor{parameters, state_bytes(prediction.gpu.by_kind, share),
              offloads ? state_bytes(prediction.host.by_kind, share) : 0};
  if (floor.host_bytes > job.cluster.host_ram_bytes.value_or(INT64_MAX)) floor.verdict = Verdict::host_oom;
  if (floor.gpu_bytes > job.cluster.gpu.capacity_bytes) floor.verdict = Verdict::gpu_oom;
  return floor;
}

}  // namespace headroom
