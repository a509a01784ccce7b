#include "run/launch/run_spec.h"

#include <fmt/format.h>

#include <chrono>
#include <nlohmann/json.hpp>

#include "models/source.h"
#include "planner/job/plan_file.h"
#include "planner/stacks/stacks.h"

namespace headroom {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hyperparameters, steps, warmup_steps, eval_every_steps, lr_schedule, lr,
                                   weight_decay, adam_beta1, adam_beta2, adam_eps, max_grad_norm, seed, shuffles,
                                   initial_loss_scale, save_every_steps, kept_checkpoints)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunPaths, weights, train_tokens, eval_tokens, metrics, saved_weights, checkpoints,
                                   companions)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BytesByPhase, values)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankReport, gpu_peak_bytes, gpu_reserved_bytes, gpu_overhead_bytes, host_peak_bytes,
                                   host_growth_bytes, finished_steps, step_seconds, first_loss, last_loss, load_seconds)

namespace {

// CBOR rather than JSON text, since a path need not be UTF-8.
void write_message(const fs::path& file, const Json& message) {
  const std::vector<uint8_t> bytes = Json::to_cbor(message);
  File(file, File::Mode::create).write_at(0, std::as_bytes(std::span(bytes)));
}

Json read_message(const fs::path& file) { return Json::from_cbor(read_text_file(file)); }

fs::path report_file(const fs::path& run_folder, int64_t rank) { return run_folder / fmt::format("report-{}", rank); }

}  // namespace

void write_run_spec(const fs::path& run_folder, const RunSpec& spec) {
  write_message(run_folder / "spec", {{"version", HEADROOM_VERSION},
                                      {"plan", format_plan(spec.job, spec.strategy)},
                                      {"saves", spec.job.workload.saves},
                                      {"model_config", spec.model_config},
                                      {"threads", spec.job.cluster.threads_per_rank},
                                      {"allocator_limit_bytes", spec.allocator_limit_bytes},
                                      {"hyperparameters", spec.hyperparameters},
                                      {"paths", spec.paths},
                                      {"identity", spec.identity},
                                      {"deadline", spec.deadline_unix_seconds},
                                      {"hang_seconds", spec.hang_seconds},
                                      {"samples_per_sequence", spec.job.workload.samples_per_sequence},
                                      {"only_opens_device", spec.only_opens_device}});
}

RunSpec read_run_spec(const fs::path& run_folder) {
  const Json message = read_message(run_folder / "spec");
  if (message.at("version") != HEADROOM_VERSION)
    throw std::runtime_error("headroom and headroom-runtime are of different versions");
  const Json plan_json = parse_json(message.at("plan").get<std::string>(), "plan");
  const StoredPlan plan = read_plan(JsonFields(plan_json, "plan"));

  RunSpec spec{.model_config = message.at("model_config"),
               .allocator_limit_bytes = message.at("allocator_limit_bytes"),
               .hyperparameters = message.at("hyperparameters"),
               .paths = message.at("paths"),
               .identity = message.at("identity"),
               .deadline_unix_seconds = message.at("deadline"),
               .hang_seconds = message.at("hang_seconds"),
               .only_opens_device = message.at("only_opens_device")};
  const ModelSource source{.name = plan.model_name, .config_text = spec.model_config, .config_origin = "config.json"};
  spec.job = {
      std::make_shared<Model>(describe_model(source)),
      plan.workload,
      {.device = plan.device, .gpus = plan.gpus, .nodes = plan.nodes, .threads_per_rank = message.at("threads")}};
  spec.job.workload.saves = message.at("saves");
  spec.job.workload.samples_per_sequence = message.at("samples_per_sequence");
  spec.strategy = with_defaults(spec.job, plan.choices);
  return spec;
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string encode_report(const RankReport& report) {
  std::string bytes;
  Json::to_cbor(report, bytes);
  return bytes;
}

RankReport decode_report(const std::string& bytes) { return Json::from_cbor(bytes); }

void write_rank_report(const fs::path& run_folder, int64_t rank, const RankReport& report) {
  write_message(report_file(run_folder, rank), report);
}

RankReport read_rank_report(const fs::path& run_folder, int64_t rank) {
  return read_message(report_file(run_folder, rank));
}

fs::path rank_failure_file(const fs::path& run_folder, int64_t rank) {
  return run_folder / fmt::format("failure-{}", rank);
}

}  // namespace headroom
