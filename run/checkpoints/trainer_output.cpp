#include "run/checkpoints/trainer_output.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "models/source.h"
#include "models/weights/checkpoint.h"
#include "run/checkpoints/model_folder.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

using Kind = TrainerOutput::Kind;

// Sorts them by the number after the prefix, highest first.
std::vector<fs::path> numbered_folders(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> found;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (entry.filename().string().starts_with(prefix) && fs::is_directory(entry)) found.push_back(entry);
  }
  std::ranges::sort(found, std::greater(), [&](const fs::path& entry) {
    return std::strtoll(entry.filename().string().substr(prefix.size()).c_str(), nullptr, 10);
  });
  return found;
}

int64_t pickled_bytes(const fs::path& folder) {
  int64_t bytes = 0;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    const std::string name = file.filename();
    if (file.extension() == ".bin" && (name == "pytorch_model.bin" || name.starts_with("pytorch_model-")))
      bytes += static_cast<int64_t>(fs::file_size(file));
  }
  return bytes;
}

// 0 for a model that headroom cannot describe.
int64_t expected_parameters(const fs::path& folder) {
  try {
    const Model model = describe_model(find_model(folder / kConfigFile));
    return model.is_approximate ? 0 : model.parameter_count();
  } catch (const InputError&) {
    return 0;
  }
}

// Under ZeRO-3 or FSDP, save_pretrained writes empty or flat tensors, or one rank's share of each.
void check_is_whole(const fs::path& folder, bool is_pickled) {
  constexpr const char* kCause = "it was saved while still sharded";
  const int64_t expected = expected_parameters(folder);
  if (is_pickled) {
    if (pickled_bytes(folder) >= 2 * expected) return;
    throw InputError(fmt::format("{}: {} of weights is too little for {} parameters; {}", folder.string(),
                                 format_bytes(pickled_bytes(folder)), format_count(expected), kCause));
  }
  int64_t stored = 0;
  for (const auto& [name, tensor] : read_weight_headers(folder)) {
    const bool is_empty = std::ranges::count(tensor.shape, 0) > 0;
    if (is_empty || contains(name, "_flat_param"))
      throw InputError(fmt::format("{}: {} is {}; {}", folder.string(), name, is_empty ? "empty" : "flat", kCause));
    if (!tensor.dtype()) return;  // packed values cannot be counted
    stored += tensor.elements();
  }
  if (stored >= expected) return;
  throw InputError(fmt::format("{}: holds {} of {} parameters; {}", folder.string(), stored, expected, kCause));
}

std::optional<TrainerOutput> find_loadable(const fs::path& folder) {
  const auto has = [&folder](const char* name) { return fs::exists(folder / name); };
  if (has(kAdapterConfigFile) && (has(kAdapterWeightsFile) || has("adapter_model.bin"))) {
    for (const auto& [name, tensor] :
         has(kAdapterWeightsFile) ? read_safetensors_header(folder / kAdapterWeightsFile) : StoredTensors()) {
      if (tensor.elements() == 0) throw InputError(fmt::format("{}: {} is empty", folder.string(), name));
    }
    return TrainerOutput{Kind::adapter, folder, "",
                         fmt::format("{} is a LoRA adapter, not a whole model. peft's AutoPeftModelForCausalLM loads "
                                     "it, and merge_and_unload() then gives one model to save.",
                                     folder.string())};
  }
  const bool is_pickled = !has(kSingleWeightsFile) && !has(kWeightsIndexFile);
  if (!has(kConfigFile) || (is_pickled && pickled_bytes(folder) == 0)) return std::nullopt;
  check_is_whole(folder, is_pickled);
  return TrainerOutput{Kind::model, folder, "",
                       fmt::format("The model is {}: give that folder to from_pretrained.{}", folder.string(),
                                   is_pickled ? " Its weights are pickled, so only their size was checked." : "")};
}

std::optional<TrainerOutput> find_conversion(const fs::path& folder, const fs::path& output) {
  const auto needs = [&](const char* what, const std::string& command) {
    return TrainerOutput{Kind::needs_conversion, folder, command,
                         fmt::format("{} holds {}, which from_pretrained cannot load. This converts them:\n\n  {}\n\n"
                                     "Then copy the model's config.json and its tokenizer's files into {}.",
                                     folder.string(), what, command, output.string())};
  };
  const auto word = [](const fs::path& path) {
    return shell_quote(path.string().starts_with('-') ? "./" + path.string() : path.string());
  };
  if (const std::vector<fs::path> steps = numbered_folders(folder, "global_step"); !steps.empty()) {
    return needs("DeepSpeed's shards",
                 fmt::format("python -m deepspeed.utils.zero_to_fp32 {} {} --tag {} --safe_serialization", word(folder),
                             word(output), word(steps.front().filename())));
  }
  if (fs::is_directory(folder / "pytorch_model_fsdp_0")) {
    return needs("FSDP's shards",
                 fmt::format("accelerate merge-weights {} {}", word(folder / "pytorch_model_fsdp_0"), word(output)));
  }
  if (!fs::exists(folder / "pytorch_model_fsdp.bin")) return std::nullopt;
  return needs("FSDP's whole weights under its own name",
               fmt::format("mkdir -p {} && cp {} {}", word(output), word(folder / "pytorch_model_fsdp.bin"),
                           word(output / "pytorch_model.bin")));
}

}  // namespace

TrainerOutput inspect_trainer_output(const fs::path& folder, const fs::path& output) {
  const fs::path name = (fs::absolute(folder).lexically_normal() / "").parent_path().filename();
  const bool is_inner = name.string().starts_with("global_step") || name == "pytorch_model_fsdp_0";
  std::vector<fs::path> candidates = numbered_folders(folder, "checkpoint-");
  candidates.insert(candidates.begin(), is_inner ? (folder / "..").lexically_normal() : folder);

  std::vector<std::string> passed_over;
  for (const fs::path& candidate : candidates) {
    std::optional<TrainerOutput> found;
    try {
      found = find_loadable(candidate);
    } catch (const InputError& error) {
      passed_over.emplace_back(error.what());
    }
    if (!found) found = find_conversion(candidate, output);
    if (!found) continue;
    found->passed_over = passed_over;
    return *found;
  }
  if (!passed_over.empty()) throw InputError(passed_over.front() + ", and there is no checkpoint to recover it from");
  throw InputError(
      fmt::format("{}: holds no model, and no checkpoint of headroom, Trainer, DeepSpeed or FSDP", folder.string()));
}

}  // namespace headroom
