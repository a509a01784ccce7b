#include "planner/job/plan_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/families/families.h"

namespace headroom {
namespace {

constexpr const char* kPlanFormat = "headroom-plan";
constexpr int kPlanVersion = 1;

std::vector<int64_t> read_stage_layers(const JsonFields& strategy) {
  const Json& layers = strategy.at("stage_layers");
  const auto is_count = [](const Json& count) {
    return count.is_number() && count >= 1 && count <= kMostLayers && count == count.get<int64_t>();
  };
  if (!layers.is_array() || !std::ranges::all_of(layers, is_count))
    strategy.reject("stage_layers", "must list the number of layers in each stage");
  return layers;
}

Choices read_choices(const JsonFields& strategy, Stack stack) {
  const std::vector<std::string> offloads = strategy.texts("offload");
  Choices choices = with_given(
      {.stack = stack,
       .tuning = strategy.choice<Tuning>("tuning"),
       .optimizer = strategy.choice<Optimizer>("optimizer"),
       .checkpointing_is_selective = strategy.flag_or("selective_checkpointing", false)},
      Choices{.precision = strategy.choice<Precision>("precision"),
              .sharding = strategy.choice<Sharding>("sharding"),
              .offload = offloads.empty() ? Offload{}
                                          : parse_offload(join(offloads, ","), strategy.origin() + ": \"offload\""),
              .checkpointed_layers = strategy.integer("checkpointing", 0, kMostLayers),
              .attention = strategy.choice<Attention>("attention"),
              .loss = strategy.choice<Loss>("loss"),
              .loss_chunk_tokens = strategy.integer("loss_chunk_tokens", 1, kMostMicroBatchTokens),
              .micro_batch = strategy.integer("micro_batch", 1, kLargestBatch),
              .grad_accum = strategy.integer("grad_accum", 1, kLargestBatch),
              .prefetch_depth = strategy.integer("prefetch_depth", 0, 1)});
  if (choices.tuning != Tuning::full) {
    choices.lora = {strategy.integer("lora_rank", 1, kHighestLoraRank), strategy.number("lora_alpha", 0, 1e9),
                    strategy.number("lora_dropout", 0, 0.99), join(strategy.texts("lora_targets"), ",")};
    if (strategy.has("modules_to_save")) choices.lora.saved_modules = join(strategy.texts("modules_to_save"), ",");
  }
  if (strategy.has("objective")) choices.objective = strategy.choice<Objective>("objective");
  choices.tensor_ranks = strategy.integer("tp", 1, kMostGpus);
  choices.pipeline_stages = strategy.integer("pp", 1, kMostStages);
  if (strategy.has("stage_layers")) choices.stage_layers = read_stage_layers(strategy);
  if (traits_of(stack).is_executed) {
    choices.shard_ranks = strategy.integer_or("shard_group", 0, 1, kMostGpus);
    choices.tile_tokens = strategy.integer_or("tile_tokens", 0, 0, kMostMicroBatchTokens);
    choices.drive_layers = strategy.integer_or("drive_layers", 0, 0, kMostLayers);
    choices.host_gradient_dtype = strategy.flag_or("bf16_host_gradients", false) ? DType::bf16 : DType::fp32;
    // A plan with no list was made with LibTorch's dropout, whose masks a resumed run must go on drawing.
    choices.kernels = strategy.has("kernels")
                          ? parse_kernels(join(strategy.texts("kernels"), ","), strategy.origin() + ": \"kernels\"")
                          : KernelSet::all().without({Kernel::dropout});
    if (strategy.has("offloaded_layers")) {
      const JsonFields layers = strategy.object("offloaded_layers");
      choices.partial_offload = {layers.integer("optimizer", 0, kMostLayers), layers.integer("params", 0, kMostLayers),
                                 layers.integer("activations", 0, kMostLayers)};
    }
  }
  for (const std::string& setting : strategy.has("set") ? strategy.texts("set") : std::vector<std::string>())
    choices.settings.read(setting, stack, strategy.origin() + ": \"set\"");
  return choices;
}

}  // namespace

OrderedJson cluster_to_json(const Cluster& cluster) {
  OrderedJson json = {{"device", name_of(cluster.device)},
                      {"gpu", cluster.gpu.name},
                      {"gpus", cluster.gpus},
                      {"nodes", cluster.nodes},
                      {"gpu_memory_bytes", cluster.gpu.capacity_bytes},
                      {"host_ram_bytes", cluster.host_ram_bytes ? OrderedJson(*cluster.host_ram_bytes) : OrderedJson()},
                      {"link", cluster.gpu.link.name},
                      {"network", cluster.network.name}};
  if (cluster.drive) {
    json["drive_bytes"] = cluster.drive->capacity_bytes;
    json["drive_bytes_per_second"] = std::llround(cluster.drive->bytes_per_second);
  }
  return json;
}

OrderedJson strategy_to_json(const Job& job, const Strategy& strategy) {
  const OffloadedLayers layers = offloaded_layers(*job.model, strategy);
  OrderedJson json = {
      {"seq_len", job.workload.seq_len},
      {"global_batch", job.workload.global_batch},
      {"micro_batch", strategy.micro_batch},
      {"grad_accum", strategy.grad_accum},
      {"objective", name_of(strategy.objective)},
      {"tuning", name_of(strategy.tuning)},
      {"optimizer", name_of(strategy.optimizer)},
      {"precision", name_of(strategy.precision)},
      {"sharding", name_of(strategy.sharding)},
      {"shard_group", shard_group(job, strategy)},
      {"tp", strategy.degrees.tensor},
      {"pp", strategy.degrees.pipeline},
      {"offload", names_in(strategy.offload)},
      {"offloaded_layers",
       {{"optimizer", layers.optimizer}, {"params", layers.params}, {"activations", layers.activations}}},
      {"checkpointing", strategy.checkpointed_layers},
      {"attention", name_of(strategy.attention)},
      {"loss", name_of(strategy.loss)},
      {"loss_chunk_tokens", strategy.loss_chunk_tokens},
      {"prefetch_depth", strategy.prefetch_depth},
      {"clips", job.workload.clips},
      {"packing", job.workload.samples_per_sequence > 1}};
  if (strategy.degrees.pipeline > 1) json["stage_layers"] = strategy.stage_layers;
  if (!strategy.kernels.empty()) json["kernels"] = strategy.kernels.names();
  if (strategy.tile_tokens > 0) json["tile_tokens"] = strategy.tile_tokens;
  if (strategy.drive_layers > 0) json["drive_layers"] = strategy.drive_layers;
  if (strategy.host_gradient_dtype == DType::bf16) json["bf16_host_gradients"] = true;
  if (job.workload.is_deterministic) json["deterministic"] = true;
  if (strategy.checkpointing_is_selective) json["selective_checkpointing"] = true;
  if (strategy.tuning != Tuning::full) {
    json["lora_rank"] = strategy.lora.rank;
    json["lora_alpha"] = strategy.lora.alpha;
    json["lora_dropout"] = strategy.lora.dropout;
    json["lora_targets"] = split(strategy.lora.targets, ',');
    if (!strategy.lora.saved_modules.empty()) json["modules_to_save"] = split(strategy.lora.saved_modules, ',');
  }
  for (const Setting setting : strategy.settings.given())
    json["set"].push_back(format_setting(setting, strategy.settings[setting].value_or(0)));
  return json;
}

OrderedJson plan_to_json(const Job& job, const Strategy& strategy) {
  return {{"format", kPlanFormat},
          {"version", kPlanVersion},
          {"stack", name_of(strategy.stack)},
          {"model",
           {{"name", job.model->name}, {"family", job.model->family}, {"parameters", job.model->parameter_count()}}},
          {"cluster", cluster_to_json(job.cluster)},
          {"strategy", strategy_to_json(job, strategy)}};
}

std::string format_plan(const Job& job, const Strategy& strategy) { return format_json(plan_to_json(job, strategy)); }

StoredPlan read_plan(const JsonFields& plan) {
  if (plan.text_or("format", "") != kPlanFormat)
    plan.reject("format", "must be \"headroom-plan\"; `headroom plan --out FILE` writes one");
  if (plan.integer("version", 1, INT32_MAX) > kPlanVersion) plan.reject("version", "needs a newer headroom");
  const JsonFields model = plan.object("model");
  const JsonFields cluster = plan.object("cluster");
  const JsonFields strategy = plan.object("strategy");
  StoredPlan stored{.model_name = model.text("name"),
                    .model_family = model.text("family"),
                    .model_parameters = model.integer("parameters", 1, INT64_MAX),
                    .device = cluster.choice<DeviceKind>("device"),
                    .gpu = cluster.text("gpu"),
                    .gpus = cluster.integer("gpus", 1, kMostGpus),
                    .nodes = cluster.integer("nodes", 1, kMostGpus),
                    .gpu_memory_bytes = cluster.integer("gpu_memory_bytes", 1, INT64_MAX),
                    .host_ram_bytes = cluster.integer_or("host_ram_bytes", 0, 1, INT64_MAX),
                    .link = cluster.text("link"),
                    .network = cluster.text("network"),
                    .workload = {.seq_len = strategy.integer("seq_len", 2, kLongestSequence),
                                 .global_batch = strategy.integer("global_batch", 1, kLargestBatch),
                                 .clips = strategy.flag_or("clips", true),
                                 .is_deterministic = strategy.flag_or("deterministic", false)},
                    .packs = strategy.flag_or("packing", false),
                    .choices = read_choices(strategy, plan.choice<Stack>("stack"))};
  if (cluster.has("drive_bytes"))
    stored.drive = {cluster.integer("drive_bytes", 0, INT64_MAX), cluster.number("drive_bytes_per_second", 1, 1e15)};
  // A group of all the ranks stays so if their number is changed.
  std::optional<int64_t>& ranks = stored.choices.shard_ranks;
  if (ranks == stored.gpus / stored.choices.degrees().ranks() ||
      !is_zero(stored.choices.sharding.value_or(Sharding::none)))
    ranks = 0;
  return stored;
}

}  // namespace headroom
