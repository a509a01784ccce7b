// The keys of --set: a stack's details, in one table that reads, prints and stores them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/names.h"

namespace headroom {

enum class Stack : uint8_t { native, hf, torch, megatron };
constexpr auto names_of(Stack /*tag*/) { return spellings("native", "hf", "torch", "megatron"); }

enum class Setting : uint8_t {
  prefetch_depth,
  shard_group,
  optimizer_offload_layers,
  params_offload_layers,
  activations_offload_layers,
  drive_layers,
  tile_tokens,
  loss_chunk_tokens,
  torch,
  transformers,
  deepspeed,
  trl,
  unsloth,
  axolotl,
  llamafactory,
  ms_swift,
  torchtune,
  collie,
  expandable_segments,
  max_split_size_mb,
  autocast,
  load_dtype,
  device_map,
  loads_on_gpu,
  upcast_logits,
  padded,
  packed,
  use_cache,
  use_reentrant,
  kernels,
  fused_norm,
  fused_rope,
  fused_gate,
  fused_lora,
  loss_kernel,
  delta_kernels,
  experts,
  compiled,
  traced,
  sequence_parallel,
  optimizer_impl,
  optimizer_in_backward,
  grad_dtype,
  kbit_upcast,
  double_quant,
  quantization_bits,
  dequantize,
  shards_quantized,
  adapter_dtype,
  dora,
  modules_to_save,
  low_bit_embeddings,
  gradient_as_bucket_view,
  zero_init,
  overlap_comm,
  contiguous_gradients,
  reduce_bucket_size,
  allgather_bucket_size,
  sub_group_size,
  stage3_prefetch_bucket_size,
  stage3_param_persistence_threshold,
  stage3_model_persistence_threshold,
  stage3_max_live_parameters,
  stage3_max_reuse_distance,
  stage3_gather_16bit_weights_on_model_save,
  pin_memory,
  offload_device,
  buffer_count,
  buffer_size,
  max_in_cpu,
  fsdp_version,
  fsdp_wrap,
  fsdp_prefetch,
  fsdp_no_sync,
  fsdp_state_dict,
  cpu_ram_efficient_loading,
  eval_batch,
  eval_samples,
  eval_accumulation_steps,
  save_only_model,
  reference,
  completion_tokens,
  generation_batch,
  generation,
  gather_for_generation,
  vllm_gpu_memory_utilization,
  vllm_tensor_parallel_size,
  vllm_sleep,
  trainer,
};
inline constexpr size_t kSettingCount = static_cast<size_t>(Setting::trainer) + 1;

struct SettingRule {
  enum class Type : uint8_t { choice, count, count_or_auto, version, share };
  // `pytorch` is the hf and torch stacks, `emulated` those and megatron, and `adapters` those and native.
  enum class Scope : uint8_t { native, every_stack, emulated, pytorch, adapters, hf, megatron };

  std::string_view key;
  Scope scope{};
  Type type{};
  std::string_view choices;  // separated by spaces; a choice is stored as its index
  int64_t least = 0;
  int64_t most = 0;
};
const SettingRule& rule_of(Setting setting);
std::optional<Setting> setting_named(std::string_view key);
bool stack_has(Stack stack, Setting setting);

// The values of the choices, in the table's order. A flag is 0 or 1.
enum class OptimizerImpl : uint8_t { fused, foreach, single };
enum class FsdpPrefetch : uint8_t { none, backward, both };
enum class MegatronTrainer : uint8_t { megatron_lm, nanotron, collie };
enum class PackedRows : uint8_t { none, rows, flat };
enum class LossKernel : uint8_t { liger, cut_cross_entropy, trl, unsloth };
enum class ExpertKernel : uint8_t { grouped_mm, batched_mm, eager };
enum class KbitUpcast : uint8_t { none, all, norms, while_loading };
enum class SavedModules : uint8_t { none, embedding, head, both };
enum class Generation : uint8_t { transformers, colocate, server };
enum class VllmSleep : uint8_t { never, while_training, in_turns };
// A share is stored in thousandths.
inline constexpr int64_t kWholeShare = 1000;
inline constexpr int64_t kAuto = -1;

constexpr int64_t version(int64_t major, int64_t minor, int64_t patch = 0) {
  return (major * 1'000'000) + (minor * 1'000) + patch;
}
std::string format_setting_value(Setting setting, int64_t value);

class Settings {
 public:
  // Reads KEY=VALUE. Throws InputError, naming `origin`, for a key that the stack lacks or a bad value.
  void read(const std::string& assignment, Stack stack, const std::string& origin);

  const std::optional<int64_t>& operator[](Setting setting) const { return values_.at(static_cast<size_t>(setting)); }
  std::optional<int64_t>& operator[](Setting setting) { return values_.at(static_cast<size_t>(setting)); }
  std::vector<Setting> given() const;
  bool operator==(const Settings&) const = default;

 private:
  std::array<std::optional<int64_t>, kSettingCount> values_;
};

// "KEY=VALUE"
std::string format_setting(Setting setting, int64_t value);

}  // namespace headroom
