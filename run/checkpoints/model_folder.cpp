#include "run/checkpoints/model_folder.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "models/source.h"
#include "models/weights/checkpoint.h"
#include "models/weights/merge.h"
#include "support/json.h"

namespace headroom {
namespace {

constexpr int64_t kLargestShardBytes = 5'000'000'000;  // as transformers 4 saves them

void move_files(const fs::path& from, const fs::path& to) {
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(from), {})) {
    File(file, File::Mode::write).sync();
    fs::rename(file, to / file.filename());
  }
}

std::string adapter_config(const Model& base, const Lora& lora, const std::string& base_name) {
  const Model model = with_adapters(base, lora);
  std::set<std::string_view> modules;
  bool is_in_by_out = false;
  for (const Block& block : model.blocks) {
    for (const Operator& op : block.operators) {
      if (op.adapter == kNone) continue;
      modules.insert(module_name(model.groups[block.group].parameters[op.weight].name));
      is_in_by_out = op.weight_is_in_by_out;
    }
  }
  return format_json({{"peft_type", "LORA"},
                      {"task_type", "CAUSAL_LM"},
                      {"base_model_name_or_path", base_name},
                      {"r", lora.rank},
                      {"lora_alpha", lora.alpha},
                      {"lora_dropout", lora.dropout},
                      {"target_modules", modules},
                      {"fan_in_fan_out", is_in_by_out},
                      {"bias", "none"},
                      {"inference_mode", true}});
}

fs::path merged_folder(const ModelFolder& folder) { return folder.path / kStagingFolder / "merged"; }

}  // namespace

Model ModelFolder::trained_part() const { return lora ? trainable_part(with_adapters(base, *lora)) : base; }

int64_t ModelFolder::weight_bytes() const {
  return (holds_whole_model() ? base.parameter_count() * bytes_of(dtype) : 0) +
         (lora ? trained_part().parameter_count() * bytes_of(DType::fp32) : 0);
}

void ModelFolder::stage(const std::string& config_text, const std::string& base_name,
                        const fs::path& source_folder) const {
  fs::remove_all(path / kStagingFolder);
  for (const fs::path& folder : {trained_folder(), companions_folder(), merged_folder(*this)})
    fs::create_directories(folder);
  if (lora) create_checkpoint(trained_part(), DType::fp32, trained_folder(), INT64_MAX);
  if (holds_whole_model())
    create_checkpoint(base, dtype, lora ? merged_folder(*this) : trained_folder(), kLargestShardBytes);

  write_file_atomically(companions_folder() / kConfigFile, config_text);
  if (lora) write_file_atomically(companions_folder() / kAdapterConfigFile, adapter_config(base, *lora, base_name));
  for (const std::string_view name : kCompanionFiles) {
    if (!source_folder.empty() && fs::exists(source_folder / name))
      copy_file_durably(source_folder / name, companions_folder() / name);
  }
}

std::string ModelFolder::publish(const fs::path& base_weights) const {
  const fs::path adapter_folder = merges ? path / "adapter" : path;
  if (lora && merges) {
    merge_adapters(with_adapters(base, *lora), locate_parameters(base, base_weights),
                   locate_parameters(trained_part(), trained_folder()), locate_parameters(base, merged_folder(*this)));
    move_files(merged_folder(*this), path);
    fs::create_directory(adapter_folder);
  }
  if (lora) fs::rename(trained_folder() / kSingleWeightsFile, trained_folder() / kAdapterWeightsFile);
  move_files(trained_folder(), adapter_folder);

  Json config = read_json_file(companions_folder() / kConfigFile);
  config.erase("_name_or_path");
  config["dtype"] = config["torch_dtype"] = name_of(dtype);
  fs::remove(companions_folder() / kConfigFile);
  const fs::path held_back = path / kStagingFolder / kAdapterConfigFile;
  if (lora) fs::rename(companions_folder() / kAdapterConfigFile, held_back);
  move_files(companions_folder(), path);
  File(path, File::Mode::read).sync();
  if (lora) fs::rename(held_back, adapter_folder / kAdapterConfigFile);
  if (holds_whole_model()) write_file_atomically(path / kConfigFile, config.dump(2) + "\n");
  File(path, File::Mode::read).sync();
  if (holds_whole_model()) return fmt::format("The model is in {}, ready for from_pretrained.", path.string());
  return fmt::format("The adapter is in {}, ready for peft.", path.string());
}

StoredAdapter read_adapter_config(const fs::path& file) {
  const Json json = read_json_file(file);
  const JsonFields fields(json, file.string());
  return {{fields.integer("r", 1, kHighestLoraRank), fields.number("lora_alpha", 0, 1e9),
           fields.number_or("lora_dropout", 0, 0, 1), join(fields.texts("target_modules"), ",")},
          fields.text("base_model_name_or_path")};
}

void copy_file_durably(const fs::path& from, const fs::path& to) {
  const File file(from, File::Mode::read);
  std::string bytes(static_cast<size_t>(file.size_bytes()), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  write_file_atomically(to, bytes);
}

}  // namespace headroom
