// The options that have no flag of `train`. Only those known to leave the result as it is are left behind.
#include <fmt/format.h>

#include <algorithm>

#include "importers/carry/ledger.h"

namespace headroom::setup {
namespace {

// A name that ends with * stands for all that begin so.
constexpr std::string_view kPlanned =
    "deepspeed* fsdp* ddp_* gradient_checkpointing* disable_gradient_checkpointing use_reentrant* "
    "activation_offloading attn_implementation flash_attn* use_flash_attn sdp_attention xformers_attention "
    "use_liger_kernel liger_* cut_cross_entropy torch_compile* torch_empty_cache_steps tf32 device_map "
    "low_cpu_mem_usage use_cache use_cpu no_cuda local_rank per_device_eval_batch_size eval_accumulation_steps "
    "accelerator_config sync_each_batch pad_to_sequence_len pad_to_multiple_of use_unsloth* every_n_layers "
    "gradient_accumulation_kwargs";
constexpr std::string_view kIdle =
    "logging_* log_* report_to run_name project wandb_* use_wandb use_tensorboard mlflow_* swanlab_* trackio_* "
    "disable_tqdm plot_loss debug skip_memory_metrics include_* push_to_hub hub_* hf_hub_token token use_auth_token "
    "do_train do_eval do_predict eval_* evals_per_epoch bf16_full_eval fp16_full_eval prediction_loss_only "
    "predict_with_generate max_eval_samples metric_for_best_model greater_is_better save_* saves_per_epoch "
    "overwrite_* cache_dir dataset_prepared_path dataset_num_proc dataset_processes dataloader_* preprocessing_* "
    "lazy_preprocess remove_unused_columns label_names trust_remote_code use_fast* tokenizer_use_fast tokenizer_type "
    "model_type task_type lora_task_type inference_mode bnb_4bit_* quantization_method full_determinism strict config";
constexpr std::string_view kOfOrder =
    "group_by_length length_column_name data_seed train_sampling_strategy shuffle_dataset";
// These change the result unless they are off.
constexpr std::string_view kChanging =
    "neftune_noise_alpha label_smoothing_factor use_dora peft_use_dora use_rslora peft_use_rslora pissa_init "
    "loraplus_* modules_to_save lora_modules_to_save additional_target bias lora_bias lora_fan_in_fan_out "
    "fan_in_fan_out train_on_inputs train_on_prompt mask_history max_samples max_train_samples resize_vocab "
    "special_tokens tokens dataloader_drop_last load_best_model_at_end early_stopping_* auto_find_batch_size "
    "resume_from_checkpoint auto_resume_from_checkpoints adapter_name_or_path lora_model_dir lr_scheduler_kwargs "
    "optim_args use_galore use_badam use_apollo freeze_* unfrozen_parameters rope_scaling streaming";

bool is_listed(std::string_view name, std::string_view list) {
  return std::ranges::any_of(split(list, ' '), [name](std::string_view each) {
    return each.ends_with('*') ? name.starts_with(each.substr(0, each.size() - 1)) : name == each;
  });
}

void account_for_option(Ledger& ledger, const std::string& name, const Fact& fact) {
  const std::string lift = "--without " + name;
  const bool is_scripts_own = ledger.facts().find("declared." + name) != nullptr;
  if (is_listed(name, kChanging)) {
    // A YAML section has no value of its own.
    if (!is_off(fact) || (fact.value.empty() && fact.span.end - fact.span.begin > 3))
      ledger.stop(lift, &fact, fmt::format("{} changes the result, and `train` has nothing like it", as_written(fact)),
                  true);
  } else if (is_listed(name, kPlanned)) {
    ledger.leave(fact, "The planner chooses these");
  } else if (is_listed(name, kIdle)) {
    ledger.leave(fact, "They do not change the weights");
  } else if (is_listed(name, kOfOrder)) {
    ledger.leave(fact, "`train` draws its own order of samples");
  } else if (is_scripts_own) {
    ledger.leave(fact, "The script's own, which count only through what it hands to Trainer");
  } else {
    ledger.stop(lift, &fact, fmt::format("{} is not known here, and may change the result", fact.spelling));
  }
}

// DPO, reward models, distillation and the like.
void stop_for_other_losses(Ledger& ledger) {
  for (const auto& [key, usual] : {std::pair("arg.stage", "sft pt"),
                                   {"arg.rl", ""},
                                   {"launch.subcommand", "train sft pt"},
                                   {"arg.loss_type", "nll chunked_nll"}}) {
    const Fact* const fact = ledger.take(key);
    if (fact != nullptr && !is_off(*fact) && !is_among(fact->value, usual))
      ledger.stop("", fact, fmt::format("`train` does supervised fine-tuning, and this is {}", fact->value), true);
  }
  const Fact* const trainer = ledger.facts().find("script.trainer");
  const std::string name = trainer == nullptr ? "Trainer" : trainer->spelling.substr(trainer->spelling.rfind('.') + 1);
  if (!is_among(name, "Trainer SFTTrainer Seq2SeqTrainer"))
    ledger.stop("--without " + name, trainer, fmt::format("{} may train in a way of its own", name), true);
  if (const Fact* second = ledger.facts().find("script.second_model"))
    ledger.stop("--without second_model", second, "The script loads a second model", true);
  const Fact* const load = ledger.facts().find("script.load");
  if (load != nullptr && !contains(load->spelling, "CausalLM") && !contains(load->spelling, "LMHead") &&
      contains(load->spelling, "For"))
    ledger.stop("", load, fmt::format("`train` predicts the next token, and this is {}", load->spelling), true);
}

}  // namespace

void account_for_the_rest(Ledger& ledger) {
  const Facts& facts = ledger.facts();
  stop_for_other_losses(ledger);
  if (const Fact* cut = facts.find("launch.cut"))
    ledger.stop("", cut,
                fmt::format("bash ends the command here, since {}; `headroom check --fix` fixes that", cut->value));
  for (const auto& [name, fact] : facts.under("script.changes.")) {
    const char* const cause = is_among(name, "kwargs setattr") ? "sets options that cannot be read"
                                                               : "has code of its own that may change the result";
    ledger.stop(fmt::format("--without {}", name), fact, fmt::format("With {}, the script {}", name, cause), true);
  }
  const std::vector<std::pair<std::string, const Fact*>> options = facts.under("arg.");
  for (const auto& [name, fact] : options) {
    // A YAML section's entries go with it.
    const auto holds_it = [entry = fact](const auto& other) {
      const Fact& section = *other.second;
      return section.syntax != Syntax::python && section.value.empty() && section.file == entry->file &&
             section.span.begin <= entry->entry.begin && entry->entry.begin < section.span.end;
    };
    if (!ledger.is_taken(fmt::format("arg.{}", name)) && std::ranges::none_of(options, holds_it))
      account_for_option(ledger, name, *fact);
  }
  for (const char* key : {"launch.launcher", "accelerate.distributed_type", "ds.zero_optimization"}) {
    if (const Fact* fact = facts.find({key})) ledger.leave(*fact, "The planner chooses these");
  }
}

}  // namespace headroom::setup
