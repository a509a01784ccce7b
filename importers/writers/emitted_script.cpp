// The training script of a job that is emitted for Trainer or TRL.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "importers/writers/config_text.h"
#include "importers/writers/emitted_options.h"
#include "planner/stacks/hf/behaviour.h"
#include "support/units.h"

namespace headroom::setup {
namespace {

constexpr std::string_view kScript =
    R"py("""Fine-tunes with the plan that headroom made. To use your own script instead, copy the lines marked "plan"."""

from dataclasses import dataclass

import torch
from datasets import load_from_disk
{peft_import}from transformers import {model_class}, {bnb_import}HfArgumentParser{trainer_import}
from transformers.trainer_utils import get_last_checkpoint
{trl_import}

@dataclass
class Options:
    model_name_or_path: str
    data_path: str
{length_field}

def collate(samples):
    def column(name, filler):
        rows = [torch.tensor(sample[name][: {length}]) for sample in samples]
        return {joined}

    return {{"input_ids": column("input_ids", 0), "labels": column("labels", -100), "{third}": column("{third}", 0)}}


# plan: the arguments come before the model, or else ZeRO-3 and FSDP load all of it on every rank.
options, arguments = HfArgumentParser((Options, {arguments})).parse_args_into_dataclasses()
# plan: these arguments, and no device_map.
model = {model_class}.from_pretrained(
    options.model_name_or_path,
{load_arguments})
{adapters}
splits = load_from_disk(options.data_path)
trainer = {trainer}(
    model=model,
    args=arguments,
    train_dataset=splits["train"],
{evaluated}    data_collator=collate,
)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint or get_last_checkpoint(arguments.output_dir))
{ending})py";

constexpr std::string_view kSaving =
    R"py(# plan: on every rank, and never model.save_pretrained, which would write shards as if they were whole.
trainer.save_model()
)py";

// Returns the class of the quantization_config that the model is loaded with, or nothing.
std::string quantizer_of(const EmittedJob& emitted, const hf::Behaviour& behaviour) {
  const std::optional<Quantization>& stored = emitted.job.model->quantization;
  if (!stored) return emitted.strategy().tuning == Tuning::qlora ? "BitsAndBytesConfig" : "";
  if (behaviour.stored_quantization != nullptr) return "";
  return stored->method == QuantizationMethod::mxfp4 ? "Mxfp4Config" : "FineGrainedFP8Config";
}

std::string load_arguments(const EmittedJob& emitted, const hf::Behaviour& behaviour) {
  const Strategy& strategy = emitted.strategy();
  std::string text = fmt::format("    {}=torch.{},\n", behaviour.reaches(version(4, 56)) ? "dtype" : "torch_dtype",
                                 name_of(behaviour.load_dtype));
  // Gemma 4's audio tower refuses SDPA by name, and each part of a model takes it by itself where it can.
  if (behaviour.reaches(version(4, 36)) && (!emitted.job.model->has_towers() || strategy.attention != Attention::sdpa))
    text += fmt::format("    attn_implementation=\"{}\",\n", attention_name(strategy.attention));
  const std::string quantizer = quantizer_of(emitted, behaviour);
  if (quantizer.empty()) return text;
  if (emitted.job.model->quantization)
    return text + fmt::format("    quantization_config={}(dequantize=True),\n", quantizer);
  return text + fmt::format(R"py(    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.{0},
        bnb_4bit_quant_storage=torch.{0},
        bnb_4bit_use_double_quant={1},
    ),
)py",
                            name_of(strategy.compute_dtype()),
                            behaviour.is_on(Setting::double_quant) ? "True" : "False");
}

std::string adapter_lines(const Strategy& strategy, bool upcasts) {
  if (strategy.tuning == Tuning::full) return "";
  const Lora& lora = strategy.lora;
  const Json targets = lora.targets == kAllLinear ? Json(lora.targets) : Json(split(lora.targets, ','));
  std::string text;
  if (upcasts) text += "model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)  # plan\n";
  if (strategy.checkpointed_layers > 0) text += "model.enable_input_require_grads()\n";
  return text + fmt::format(R"py(torch.manual_seed(arguments.seed)
# plan
adapters = LoraConfig(
    task_type="CAUSAL_LM", r={}, lora_alpha={}, lora_dropout={}, target_modules={}
)
model = get_peft_model(model, adapters)
)py",
                            lora.rank, lora.alpha, lora.dropout,
                            targets.dump(-1, ' ', true, Json::error_handler_t::replace));
}

}  // namespace

std::string training_script(const EmittedJob& emitted) {
  const Strategy& strategy = emitted.strategy();
  const Recipe& recipe = emitted.recipe;
  const hf::Behaviour behaviour(emitted.job, strategy);
  const bool is_trl = emitted.framework == EmittedFor::trl;
  const bool upcasts = strategy.tuning == Tuning::qlora && behaviour.is_on(Setting::kbit_upcast);
  const std::string peft_import = fmt::format("from peft import LoraConfig, get_peft_model{}\n",
                                              upcasts ? ", prepare_model_for_kbit_training" : "");
  const std::string quantizer = quantizer_of(emitted, behaviour);
  std::string changes = adapter_lines(strategy, upcasts);
  if (recipe.packs) {
    changes += "# With no cache and no mask, transformers keeps packed samples apart by their positions.\n";
    changes += "model.config.use_cache = False\n";
  }
  std::string ending = recipe.evaluates ? "trainer.save_metrics(\"eval\", trainer.evaluate())\n" : "";
  if (emitted.job.workload.saves) ending.insert(0, kSaving);
  const bool joins_rows = behaviour.choice<PackedRows>(Setting::packed) == PackedRows::flat;
  return fmt::format(
      kScript, fmt::arg("peft_import", strategy.tuning == Tuning::full ? "" : peft_import),
      fmt::arg("model_class",
               !emitted.job.model->has_towers() ? "AutoModelForCausalLM" : "AutoModelForImageTextToText"),
      fmt::arg("bnb_import", quantizer.empty() ? "" : quantizer + ", "),
      fmt::arg("trainer_import", is_trl ? "" : ", Trainer, TrainingArguments"),
      fmt::arg("trl_import", is_trl ? "from trl import SFTConfig, SFTTrainer\n" : ""),
      fmt::arg("length_field", is_trl ? "" : "    max_length: int\n"),
      fmt::arg("length", is_trl ? "arguments.max_length" : "options.max_length"),
      fmt::arg("joined", joins_rows ? "torch.cat(rows)[None]"
                                    : "torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)"),
      fmt::arg("third", recipe.packs ? "position_ids" : "attention_mask"),
      fmt::arg("arguments", is_trl ? "SFTConfig" : "TrainingArguments"),
      fmt::arg("load_arguments", load_arguments(emitted, behaviour)), fmt::arg("adapters", changes),
      fmt::arg("trainer", is_trl ? "SFTTrainer" : "Trainer"),
      fmt::arg("evaluated", recipe.evaluates ? "    eval_dataset=splits[\"validation\"],\n" : ""),
      fmt::arg("ending", ending));
}

}  // namespace headroom::setup
