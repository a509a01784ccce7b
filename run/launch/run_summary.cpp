#include "run/launch/run_summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "planner/advice/answer_json.h"
#include "planner/job/plan_file.h"
#include "support/units.h"

namespace headroom {
namespace {

// The dry device starts no real processes, so it counts only the host's tensors.
int64_t comparable_host_bytes(const Answer& answer) {
  const HostMemory& host = answer.prediction.host;
  return host.peak_bytes - (answer.job.cluster.device == DeviceKind::dry ? host.by_kind[MemoryKind::processes] : 0);
}

void raise(BytesByPhase& peaks, const BytesByPhase& others) {
  for (const Phase phase : all_of<Phase>()) peaks[phase] = std::max(peaks[phase], others[phase]);
}

// Each figure is the highest on any stage, as the measured ones are.
GpuMemory highest(const Prediction& prediction) {
  GpuMemory gpu = prediction.gpu;
  for (const GpuMemory& stage : prediction.stages) {
    gpu.peak_allocated_bytes = std::max(gpu.peak_allocated_bytes, stage.peak_allocated_bytes);
    raise(gpu.by_phase, stage.by_phase);
    raise(gpu.by_phase_without_workspace, stage.by_phase_without_workspace);
  }
  return gpu;
}

OrderedJson predicted_peaks(const GpuMemory& gpu) {
  return {{"gpu_peak_bytes", gpu.peak_allocated_bytes},
          {"gpu_workspace_bytes", gpu.workspace_bytes()},
          {"gpu_reserved_bytes", gpu.peak_reserved_bytes},
          {"gpu_overhead_bytes", gpu.overhead_bytes},
          {"gpu_by_phase", bytes_to_json(gpu.by_phase)},
          {"gpu_by_phase_without_workspace", bytes_to_json(gpu.by_phase_without_workspace)}};
}

// It is empty where the finished model is the best, or the run saves nothing.
fs::path best_checkpoint(const RunSummary& summary) {
  const int64_t step = summary.measured.progress.evaluations.best_step;
  const bool is_the_model = summary.is_finished && step == summary.steps;
  return step == 0 || is_the_model || summary.checkpoints.empty() ? fs::path()
                                                                  : checkpoint_of_step(summary.checkpoints, step);
}

std::string describe_training(const Answer& answer, const RunSummary& summary) {
  const Progress& progress = summary.measured.progress;
  const Cluster& cluster = answer.job.cluster;
  std::string text =
      fmt::format("Trained for {} on {} x {}.", format_plural(summary.steps, "update"), cluster.gpus, cluster.gpu.name);
  if (progress.first_loss && progress.last_loss)
    text += fmt::format(" The loss went from {:.4f} to {:.4f}.", *progress.first_loss, *progress.last_loss);
  if (const int64_t skipped = progress.step - progress.applied_updates; skipped > 0 || progress.initial_loss_scale)
    text += fmt::format("\nOverflows of fp16 skipped {} of those updates.", skipped);
  const Evaluations& held_out = progress.evaluations;
  if (held_out.first_loss && held_out.last_loss)
    text += fmt::format("\nThe held-out loss went from {:.4f} to {:.4f}.", *held_out.first_loss, *held_out.last_loss);
  if (const fs::path best = best_checkpoint(summary); !best.empty() && held_out.best_loss) {
    text += fmt::format(
        " It was lowest after update {}, at {:.4f}: `headroom export {} --output FOLDER` makes that a model.",
        held_out.best_step, *held_out.best_loss, shell_quote(best.string()));
  }
  return text + "\n";
}

OrderedJson evaluations_to_json(const RunSummary& summary) {
  if (summary.measured.progress.evaluations.fingerprint.empty()) return {};
  OrderedJson json = progress_to_json(summary.measured.progress)["evaluations"];
  json.erase("data");
  const fs::path best = best_checkpoint(summary);
  json["best_checkpoint"] = best.empty() ? OrderedJson() : OrderedJson(best.string());
  return json;
}

OrderedJson ranks_to_json(const Answer& answer, const std::vector<RankReport>& reports) {
  const Prediction& prediction = answer.prediction;
  const int64_t gpus = answer.job.cluster.gpus;
  OrderedJson json = OrderedJson::array();
  for (const RankReport& report : reports) {
    const int64_t rank = std::ssize(json) * gpus / std::ssize(reports);
    const auto stage = static_cast<size_t>(rank * prediction.strategy.degrees.pipeline / gpus);
    json.push_back(
        {{"rank", rank},
         {"stage", stage},
         {"predicted", predicted_peaks(prediction.stages.empty() ? prediction.gpu : prediction.stages[stage])},
         {"measured",
          {{"gpu_peak_bytes", std::ranges::max(report.gpu_peak_bytes.values)},
           {"gpu_by_phase", bytes_to_json(report.gpu_peak_bytes)}}}});
  }
  return json;
}

}  // namespace

RankReport combine_reports(const std::vector<RankReport>& reports, const Cluster& cluster) {
  RankReport combined = reports.front();
  std::vector<int64_t> host_bytes;
  for (const RankReport& report : reports) {
    raise(combined.gpu_peak_bytes, report.gpu_peak_bytes);
    combined.gpu_reserved_bytes = std::max(combined.gpu_reserved_bytes, report.gpu_reserved_bytes);
    combined.gpu_overhead_bytes = std::max(combined.gpu_overhead_bytes, report.gpu_overhead_bytes);
    host_bytes.push_back(report.host_peak_bytes);
  }
  // On the dry device, one rank stands for all of its stage.
  const std::vector<int64_t> ranks = ranks_on_fullest_node(host_bytes, cluster);
  combined.host_peak_bytes = combined.host_growth_bytes = 0;
  for (size_t index = 0; index < reports.size(); ++index) {
    combined.host_peak_bytes += ranks[index] * reports[index].host_peak_bytes;
    combined.host_growth_bytes += ranks[index] * reports[index].host_growth_bytes;
  }
  return combined;
}

std::string format_summary(const Answer& answer, const RunSummary& summary) {
  const Cluster& cluster = answer.job.cluster;
  const Prediction& predicted = answer.prediction;
  const RankReport& measured = summary.measured;
  const bool is_dry = cluster.device == DeviceKind::dry;
  std::string text =
      is_dry
          ? fmt::format("Rehearsed one rank{} on the dry device: every tensor was counted, and nothing was computed.\n",
                        predicted.stages.empty() ? "" : " of each stage")
          : describe_training(answer, summary);
  const auto add_row = [&text](const char* label, const std::string& left, const std::string& right,
                               const std::string& note = "") {
    text += fmt::format("  {:<15}{:>12}{:>12}{}\n", label, left, right, note.empty() ? "" : "   " + note);
  };
  text += "\n";
  add_row("", "predicted", "measured");
  const GpuMemory gpu = highest(predicted);
  add_row("device peak", format_bytes(gpu.peak_allocated_bytes),
          format_bytes(std::ranges::max(measured.gpu_peak_bytes.values)),
          fmt::format("predicted with {} for kernels' scratch", format_bytes(gpu.workspace_bytes())));
  if (cluster.device == DeviceKind::cuda) {
    add_row("reserved", format_bytes(predicted.gpu.peak_reserved_bytes), format_bytes(measured.gpu_reserved_bytes));
    add_row("CUDA and NCCL", format_bytes(predicted.gpu.overhead_bytes), format_bytes(measured.gpu_overhead_bytes),
            "measured with other programs");
  }
  add_row(is_dry ? "host tensors" : "host peak", format_bytes(comparable_host_bytes(answer)),
          format_bytes(measured.host_peak_bytes));
  if (!is_dry)
    add_row("update time", format_duration(predicted.step_seconds), format_duration(measured.step_seconds),
            "predicted for samples of full length");
  return summary.outcome.empty() ? text : fmt::format("{}\n{}\n", text, summary.outcome);
}

OrderedJson summary_to_json(const Answer& answer, const RunSummary& summary) {
  const Prediction& predicted = answer.prediction;
  const RankReport& measured = summary.measured;
  const auto if_known = [](auto figure) { return figure > 0 ? OrderedJson(figure) : OrderedJson(); };
  OrderedJson json = {{"schema", kJsonSchema}, {"stack", name_of(predicted.strategy.stack)}, {"steps", summary.steps}};
  json["finished"] = summary.is_finished;
  json["skipped_updates"] = measured.progress.step - measured.progress.applied_updates;
  json["evaluation"] = evaluations_to_json(summary);
  json["data"] = summary.data_counts.empty() ? OrderedJson() : OrderedJson::parse(summary.data_counts);
  json["changed_on_resume"] = summary.changes;
  json["cluster"] = cluster_to_json(answer.job.cluster);
  json["strategy"] = strategy_to_json(answer.job, predicted.strategy);
  json["predicted"] = predicted_peaks(highest(predicted));
  json["predicted"].update(
      {{"host_peak_bytes", comparable_host_bytes(answer)},
       {"host_growth_bytes", predicted.host.peak_bytes - predicted.host.by_kind[MemoryKind::processes]},
       {"step_seconds", predicted.step_seconds}});
  json["measured"] = {{"gpu_peak_bytes", std::ranges::max(measured.gpu_peak_bytes.values)},
                      {"gpu_reserved_bytes", if_known(measured.gpu_reserved_bytes)},
                      {"gpu_overhead_bytes", if_known(measured.gpu_overhead_bytes)},
                      {"gpu_by_phase", bytes_to_json(measured.gpu_peak_bytes)},
                      {"host_peak_bytes", measured.host_peak_bytes},
                      {"host_growth_bytes", measured.host_growth_bytes},
                      {"load_seconds", measured.load_seconds},
                      {"step_seconds", if_known(measured.step_seconds)}};
  if (predicted.strategy.degrees.ranks() > 1) json["ranks"] = ranks_to_json(answer, summary.ranks);
  return json;
}

}  // namespace headroom
