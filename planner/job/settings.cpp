#include "planner/job/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "models/families/families.h"
#include "planner/job/job.h"
#include "planner/job/stack_traits.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

using Scope = SettingRule::Scope;
using Type = SettingRule::Type;

// Far above any model, and exact as a double.
constexpr int64_t kMostElements = 1'000'000'000'000'000;

constexpr SettingRule choice(std::string_view key, Scope scope, std::string_view choices) {
  return {key, scope, Type::choice, choices};
}
constexpr SettingRule flag(std::string_view key, Scope scope) { return choice(key, scope, "false true"); }
constexpr SettingRule count(std::string_view key, Scope scope, int64_t least, int64_t most) {
  return {key, scope, Type::count, "", least, most};
}
constexpr SettingRule deepspeed_size(std::string_view key, int64_t least = 0) {
  return {key, Scope::hf, Type::count_or_auto, "", least, kMostElements};
}

constexpr std::array<SettingRule, kSettingCount> kRules = {
    count("prefetch_depth", Scope::native, 0, 1),
    count("shard_group", Scope::native, 0, kMostGpus),
    count("optimizer_offload_layers", Scope::native, 1, kMostLayers),
    count("params_offload_layers", Scope::native, 1, kMostLayers),
    count("activations_offload_layers", Scope::native, 1, kMostLayers),
    count("drive_layers", Scope::native, 0, kMostLayers),
    count("tile_tokens", Scope::native, 0, kMostMicroBatchTokens),
    count("loss_chunk_tokens", Scope::every_stack, 1, kMostMicroBatchTokens),
    {"torch", Scope::emulated, Type::version},
    {"transformers", Scope::pytorch, Type::version},
    {"deepspeed", Scope::pytorch, Type::version},
    {"trl", Scope::hf, Type::version},
    {"unsloth", Scope::hf, Type::version},
    {"axolotl", Scope::hf, Type::version},
    {"llamafactory", Scope::hf, Type::version},
    {"ms-swift", Scope::hf, Type::version},
    {"torchtune", Scope::pytorch, Type::version},
    {"collie", Scope::emulated, Type::version},
    flag("expandable_segments", Scope::emulated),
    count("max_split_size_mb", Scope::emulated, 21, 1'000'000),
    flag("autocast", Scope::pytorch),
    choice("load_dtype", Scope::pytorch, "fp32 bf16 fp16"),
    count("device_map", Scope::hf, 1, kMostGpusPerNode),
    flag("loads_on_gpu", Scope::pytorch),
    flag("upcast_logits", Scope::pytorch),
    flag("padded", Scope::pytorch),
    choice("packed", Scope::pytorch, "none rows flat"),
    flag("use_cache", Scope::hf),
    flag("use_reentrant", Scope::pytorch),
    choice("kernels", Scope::pytorch, "none liger"),
    flag("fused_norm", Scope::pytorch),
    flag("fused_rope", Scope::pytorch),
    flag("fused_gate", Scope::pytorch),
    flag("fused_lora", Scope::hf),
    choice("loss_kernel", Scope::pytorch, "liger cut-cross-entropy trl unsloth"),
    choice("delta_kernels", Scope::pytorch, "torch fla"),
    choice("experts", Scope::pytorch, "grouped_mm batched_mm eager"),
    flag("compiled", Scope::pytorch),
    flag("traced", Scope::hf),
    flag("sequence_parallel", Scope::emulated),
    choice("optimizer_impl", Scope::pytorch, "fused foreach single"),
    flag("optimizer_in_backward", Scope::pytorch),
    choice("grad_dtype", Scope::every_stack, "fp32 bf16 fp16"),
    choice("kbit_upcast", Scope::pytorch, "false true norms loading"),
    flag("double_quant", Scope::adapters),
    choice("quantization_bits", Scope::hf, "4 8"),
    flag("dequantize", Scope::hf),
    flag("shards_quantized", Scope::hf),
    choice("adapter_dtype", Scope::hf, "fp32 bf16 fp16"),
    flag("dora", Scope::pytorch),
    choice("modules_to_save", Scope::adapters, "none embedding head both"),
    flag("low_bit_embeddings", Scope::pytorch),
    flag("gradient_as_bucket_view", Scope::pytorch),
    flag("zero_init", Scope::hf),
    flag("overlap_comm", Scope::hf),
    flag("contiguous_gradients", Scope::hf),
    deepspeed_size("reduce_bucket_size"),
    deepspeed_size("allgather_bucket_size"),
    deepspeed_size("sub_group_size"),
    deepspeed_size("stage3_prefetch_bucket_size"),
    deepspeed_size("stage3_param_persistence_threshold"),
    deepspeed_size("stage3_model_persistence_threshold"),
    deepspeed_size("stage3_max_live_parameters"),
    deepspeed_size("stage3_max_reuse_distance"),
    flag("stage3_gather_16bit_weights_on_model_save", Scope::hf),
    flag("pin_memory", Scope::hf),
    choice("offload_device", Scope::hf, "cpu nvme"),
    count("buffer_count", Scope::hf, 1, 1000),
    deepspeed_size("buffer_size", 1),
    deepspeed_size("max_in_cpu"),
    count("fsdp_version", Scope::pytorch, 1, 2),
    choice("fsdp_wrap", Scope::pytorch, "none layer"),
    choice("fsdp_prefetch", Scope::pytorch, "none backward both"),
    flag("fsdp_no_sync", Scope::pytorch),
    choice("fsdp_state_dict", Scope::pytorch, "sharded full"),
    flag("cpu_ram_efficient_loading", Scope::pytorch),
    count("eval_batch", Scope::pytorch, 0, kLargestBatch),
    count("eval_samples", Scope::pytorch, 0, 1'000'000'000),
    count("eval_accumulation_steps", Scope::pytorch, 0, kLargestBatch),
    flag("save_only_model", Scope::pytorch),
    flag("reference", Scope::pytorch),
    count("completion_tokens", Scope::hf, 1, kLongestSequence),
    count("generation_batch", Scope::hf, 1, kLargestBatch),
    choice("generation", Scope::hf, "transformers colocate server"),
    flag("gather_for_generation", Scope::hf),
    {"vllm_gpu_memory_utilization", Scope::hf, Type::share},
    count("vllm_tensor_parallel_size", Scope::hf, 1, kMostGpus),
    choice("vllm_sleep", Scope::hf, "false true in-turns"),
    choice("trainer", Scope::megatron, "megatron-lm nanotron collie"),
};

bool is_in_scope(Scope scope, Stack stack) {
  return scope == Scope::every_stack || std::ranges::count(traits_of(stack).setting_scopes, scope) > 0;
}

// Takes "4.28", "v2.1.0" and "2.4.1+cu121".
int64_t read_version(std::string_view text, const std::string& place) {
  const char* next = text.data() + (text.starts_with('v') ? 1 : 0);
  const char* const end = std::to_address(text.end());
  std::array<uint16_t, 3> parts{};
  size_t found = 0;
  while (found < parts.size()) {
    const auto [rest, error] = std::from_chars(next, end, parts.at(found));
    if (error != std::errc()) break;
    ++found;
    if (rest == end || *rest != '.') break;
    next = rest + 1;
  }
  // Unsloth's versions begin with the year.
  if (found < 2 || std::max(parts[1], parts[2]) > 999)
    throw InputError(fmt::format("{}: '{}' must be a version, as in 2.4.1", place, text));
  return version(parts[0], parts[1], parts[2]);
}

// Takes "5e8", as DeepSpeed's configs write it.
int64_t read_count(const SettingRule& rule, std::string_view text, const std::string& place) {
  const bool takes_auto = rule.type == Type::count_or_auto;
  if (takes_auto && lowercase(text) == "auto") return kAuto;
  const std::optional<double> value = parse_number(text, real(rule.least), real(rule.most));
  if (!value || *value != std::floor(*value)) {
    throw InputError(fmt::format("{}: '{}' must be {}a whole number from {} to {}", place, text,
                                 takes_auto ? "auto or " : "", rule.least, rule.most));
  }
  return static_cast<int64_t>(*value);
}

int64_t read_share(std::string_view text, const std::string& place) {
  const std::optional<double> share = parse_number(text, 0.0, 1.0);
  if (!share) throw InputError(fmt::format("{}: '{}' must be a number from 0 to 1", place, text));
  return std::llround(*share * kWholeShare);
}

// A package's name is written with hyphens, with underscores or with neither.
bool names_package(const SettingRule& rule, const std::string& key) {
  const auto letters_of = [](std::string_view name) {
    return replace_all(replace_all(lowercase(name), "-", ""), "_", "");
  };
  return rule.type == Type::version && letters_of(rule.key) == letters_of(key);
}

}  // namespace

bool stack_has(Stack stack, Setting setting) { return is_in_scope(rule_of(setting).scope, stack); }

std::optional<Setting> setting_named(std::string_view key) {
  const auto* const found = std::ranges::find(kRules, key, &SettingRule::key);
  return found == kRules.end() ? std::nullopt : std::optional(static_cast<Setting>(found - kRules.begin()));
}

const SettingRule& rule_of(Setting setting) { return kRules.at(static_cast<size_t>(setting)); }

void Settings::read(const std::string& assignment, Stack stack, const std::string& origin) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) throw InputError(fmt::format("{}: '{}' must be KEY=VALUE", origin, assignment));
  const std::string key(trim(std::string_view(assignment).substr(0, equals)));
  const std::string_view text = trim(std::string_view(assignment).substr(equals + 1));

  std::vector<std::string> keys;
  for (size_t index = 0; index < kRules.size(); ++index) {
    const SettingRule& rule = kRules.at(index);
    if (!is_in_scope(rule.scope, stack)) continue;
    keys.emplace_back(rule.key);
    if (rule.key != key && !names_package(rule, key)) continue;
    const std::string place = fmt::format("{} {}", origin, key);
    if (text == "default") {
      values_.at(index).reset();
    } else if (rule.type == Type::choice) {
      values_.at(index) = static_cast<int64_t>(index_of_name(text, split(rule.choices, ' '), place));
    } else if (rule.type == Type::share) {
      values_.at(index) = read_share(text, place);
    } else {
      values_.at(index) = rule.type == Type::version ? read_version(text, place) : read_count(rule, text, place);
    }
    return;
  }
  const std::string nearest = suggestion(key, keys);
  throw InputError(fmt::format("{}: the {} stack has no '{}'{}", origin, name_of(stack), key,
                               nearest.empty() ? "; it has " + join(keys, ", ") : nearest));
}

std::vector<Setting> Settings::given() const {
  std::vector<Setting> settings;
  for (size_t index = 0; index < values_.size(); ++index) {
    if (values_.at(index)) settings.push_back(static_cast<Setting>(index));
  }
  return settings;
}

std::string format_setting_value(Setting setting, int64_t value) {
  const SettingRule& rule = rule_of(setting);
  if (rule.type == Type::choice) return std::string(split(rule.choices, ' ').at(static_cast<size_t>(value)));
  if (rule.type == Type::version)
    return fmt::format("{}.{}.{}", value / version(1, 0), value / version(0, 1) % 1000, value % 1000);
  if (rule.type == Type::share) return fmt::format("{}", real(value) / kWholeShare);
  return value == kAuto ? "auto" : std::to_string(value);
}

std::string format_setting(Setting setting, int64_t value) {
  return fmt::format("{}={}", rule_of(setting).key, format_setting_value(setting, value));
}

}  // namespace headroom
