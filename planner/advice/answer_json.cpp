#include "planner/advice/answer_json.h"

#include <nlohmann/json.hpp>

#include "planner/job/plan_file.h"

namespace headroom {
namespace {

template <typename Enum>
OrderedJson nonzero_entries(const EnumMap<Enum, int64_t>& bytes) {
  OrderedJson json = OrderedJson::object();
  for (const Enum key : all_of<Enum>()) {
    if (bytes[key] > 0) json[name_of(key)] = bytes[key];
  }
  return json;
}

OrderedJson memory_to_json(const GpuMemory& gpu) {
  return {
      {"peak_allocated_bytes", gpu.peak_allocated_bytes}, {"peak_reserved_bytes", gpu.peak_reserved_bytes},
      {"peak_used_bytes", gpu.peak_used_bytes()},         {"workspace_bytes", gpu.workspace_bytes()},
      {"allocator_retries", gpu.allocator_retries},       {"saved_for_backward_bytes", gpu.saved_for_backward_bytes},
      {"by_kind", nonzero_entries(gpu.by_kind)},          {"by_phase", nonzero_entries(gpu.by_phase)}};
}

OrderedJson changes_to_json(const std::vector<Change>& changes) {
  OrderedJson json = OrderedJson::array();
  for (const Change& change : changes) {
    json.push_back({{"flags", change.flags},
                    {"verdict", name_of(change.prediction.verdict)},
                    {"gpu_peak_used_bytes", change.prediction.gpu.peak_used_bytes()},
                    {"host_peak_bytes", change.prediction.host.peak_bytes},
                    {"step_seconds", change.prediction.step_seconds},
                    {"changes_the_result", change.changes_the_result},
                    {"packages", change.packages}});
  }
  return json;
}

}  // namespace

OrderedJson bytes_to_json(const BytesByKind& bytes) { return nonzero_entries(bytes); }
OrderedJson bytes_to_json(const BytesByPhase& bytes) { return nonzero_entries(bytes); }

OrderedJson findings_to_json(const std::vector<Finding>& findings) {
  OrderedJson json = OrderedJson::array();
  for (const Finding& finding : findings) {
    json.push_back({{"code", finding.code},
                    {"severity", name_of(finding.severity)},
                    {"message", finding.message},
                    {"fix", finding.fix},
                    {"gpu_bytes", finding.gpu_bytes},
                    {"host_bytes", finding.host_bytes},
                    {"step_seconds", finding.step_seconds}});
    if (!finding.origin.file.empty())
      json.back().update({{"file", finding.origin.file}, {"line", finding.origin.line}});
  }
  return json;
}

OrderedJson unmodelled_to_json(const std::vector<Unmodelled>& items) {
  OrderedJson json = OrderedJson::array();
  for (const Unmodelled& item : items) {
    json.push_back({{"name", item.name}, {"message", item.message}, {"may_save_memory", item.may_save_memory}});
    if (!item.origin.file.empty()) json.back().update({{"file", item.origin.file}, {"line", item.origin.line}});
  }
  return json;
}

OrderedJson answer_to_json(const Answer& answer) {
  const Job& job = answer.job;
  const Prediction& prediction = answer.prediction;
  OrderedJson json = {{"schema", kJsonSchema},
                      {"stack", name_of(prediction.strategy.stack)},
                      {"verdict", name_of(answer.verdict())},
                      {"verdict_as_modelled", name_of(prediction.verdict)},
                      {"phase", name_of(prediction.phase == Phase::loss ? Phase::forward : prediction.phase)}};
  json["model"] = {{"name", job.model->name},
                   {"family", job.model->family},
                   {"layers", job.model->layers},
                   {"parameters", job.model->parameter_count()},
                   {"trainable_parameters", answer.trainable_parameters},
                   {"approximate", job.model->is_approximate},
                   {"traced", job.model->trace != nullptr}};
  json["cluster"] = cluster_to_json(job.cluster);
  json["strategy"] = strategy_to_json(job, prediction.strategy);
  json["gpu"] = {{"capacity_bytes", job.cluster.gpu.capacity_bytes}};
  json["gpu"].update(memory_to_json(prediction.gpu));
  for (size_t stage = 0; stage < prediction.stages.size(); ++stage) {
    json["gpu"]["stages"].push_back({{"layers", prediction.strategy.stage_layers[stage]}});
    json["gpu"]["stages"].back().update(memory_to_json(prediction.stages[stage]));
  }
  json["host"] = {{"capacity_bytes", json["cluster"]["host_ram_bytes"]},
                  {"peak_bytes", prediction.host.peak_bytes},
                  {"by_kind", bytes_to_json(prediction.host.by_kind)},
                  {"by_phase", bytes_to_json(prediction.host.by_phase)}};
  if (answer.drive_bytes > 0) json["host"]["drive_bytes"] = answer.drive_bytes;
  json["speed"] = {{"step_seconds", prediction.step_seconds},
                   {"tokens_per_second_per_gpu", tokens_per_second_per_gpu(job, prediction)},
                   {"mfu", model_flops_utilization(job, prediction.strategy, prediction.step_seconds)}};
  for (const Lane lane : all_of<Lane>())
    json["speed"]["waits_on"][replace_all(name_of(lane), "-", "_")] = answer.waits.lane_seconds[lane];
  json["speed"]["waits_on"]["python"] = answer.waits.interpreter_seconds;
  json["speed"]["waits_on"]["bubble"] = answer.waits.bubble_seconds;

  json["not_modelled"] = unmodelled_to_json(answer.not_modelled);
  json["findings"] = findings_to_json(answer.findings);
  json["changes"] = changes_to_json(answer.changes);
  json["alternatives"] = changes_to_json(answer.roomier);
  if (answer.too_large) json["faster_but_too_large"] = changes_to_json({*answer.too_large}).front();
  if (answer.whole_job)
    json["speed"].update({{"updates", answer.whole_job->updates}, {"job_seconds", answer.whole_job->seconds}});
  json["packages"] = answer.packages;
  json["assumptions"] = answer.assumptions;
  if (const std::optional<Largest>& largest = answer.largest)
    json["max"] = {{"of", name_of(largest->dimension)}, {"value", largest->value}, {"at_limit", largest->is_at_limit}};
  return json;
}

}  // namespace headroom
