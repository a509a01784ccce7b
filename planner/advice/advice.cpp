#include "planner/advice/advice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "planner/advice/changes.h"
#include "planner/search/remedy.h"
#include "planner/stacks/stacks.h"
#include "support/units.h"

namespace headroom {
namespace {

// A cause is named when it accounts for this share of the need, or of the time.
constexpr double kNotableShare = 0.1;

struct Trial {
  const Remedy* remedy = nullptr;
  Prediction prediction;
};

// Under pressure the allocator gives its cache back, so the reserved figure says little about how far off a job is.
double shortage(const Job& job, const Prediction& prediction) {
  if (prediction.verdict == Verdict::invalid) return INFINITY;
  const auto share = [](int64_t bytes, int64_t capacity_bytes) {
    return static_cast<double>(bytes) / static_cast<double>(capacity_bytes);
  };
  const GpuMemory& gpu = prediction.gpu;
  const double gpu_share = share(gpu.peak_allocated_bytes + gpu.overhead_bytes, job.cluster.gpu.capacity_bytes);
  const double host_share = share(prediction.host.peak_bytes, job.cluster.host_ram_bytes.value_or(INT64_MAX));
  return std::max(gpu_share, host_share) + std::max(0.0, std::min(gpu_share, host_share) - 1);
}

// The most that it lowers any phase that overflows, since another phase may be just as high.
int64_t saved_bytes(const BytesByPhase& before, const BytesByPhase& after, Phase failing, Phase peak) {
  return std::max(before[failing] - after[failing], before[peak] - after[peak]);
}

std::optional<Finding> finding_from(const Job& job, const Prediction& current, const Trial& trial) {
  const Prediction& other = trial.prediction;
  const Remedy& remedy = *trial.remedy;
  if (remedy.code.empty() || other.verdict == Verdict::invalid) return std::nullopt;
  const bool is_host_short = current.verdict == Verdict::host_oom;
  Finding finding{remedy.code,
                  Severity::warning,
                  remedy.cause,
                  changed_flags(current.strategy, other.strategy, *job.model),
                  saved_bytes(current.gpu.by_phase, other.gpu.by_phase, current.phase, current.gpu.peak_phase),
                  saved_bytes(current.host.by_phase, other.host.by_phase, current.phase, current.host.peak_phase),
                  current.step_seconds - other.step_seconds};
  if (remedy.code == "fragmentation")
    finding.gpu_bytes = current.gpu.peak_reserved_bytes - other.gpu.peak_reserved_bytes;
  finding.gpu_bytes = std::max<int64_t>(0, finding.gpu_bytes);
  finding.host_bytes = std::max<int64_t>(0, finding.host_bytes);
  finding.step_seconds = std::max(0.0, finding.step_seconds);

  const auto is_notable = [](auto part, auto whole) {
    return static_cast<double>(part) >= kNotableShare * static_cast<double>(whole);
  };
  const bool costs_gpu = is_notable(finding.gpu_bytes, current.gpu.peak_allocated_bytes);
  const bool costs_host = is_notable(finding.host_bytes, current.host.peak_bytes);
  const bool costs_time = is_notable(finding.step_seconds, current.step_seconds);
  const bool fixes = !current.can_run() && other.can_run();
  const bool is_cause = fixes || (!current.can_run() && (is_host_short ? costs_host : costs_gpu));
  if (!is_cause && !remedy.is_always_a_mistake) return std::nullopt;
  if (remedy.code == "needless-offload" && (other.verdict != Verdict::fits || !costs_time)) return std::nullopt;

  if (remedy.code == "fp32-arithmetic" && !is_cause && !costs_time) return std::nullopt;

  std::vector<std::string> costs;
  if ((costs_gpu && remedy.is_always_a_mistake) || (is_cause && !is_host_short && finding.gpu_bytes > 0))
    costs.push_back(format_bytes(finding.gpu_bytes) + " of a GPU");
  if ((costs_host && remedy.is_always_a_mistake) || (is_cause && is_host_short && finding.host_bytes > 0))
    costs.push_back(format_bytes(finding.host_bytes) + " of host RAM");
  if (costs_time && remedy.is_always_a_mistake) costs.push_back(format_duration(finding.step_seconds) + " an update");
  finding.message += costs.empty() ? "." : fmt::format(". That costs {}.", join(costs, " and "));
  return finding;
}

Prediction with_remedies(const Job& job, Strategy strategy, const std::vector<const Remedy*>& remedies) {
  for (const Remedy* remedy : remedies) remedy->apply(strategy);
  return predict(job, strategy);
}

// Adds changes, the most helpful first and offload last, until the job fits; then drops each that it can do without.
Prediction combine(const Job& job, const Prediction& current, std::vector<Trial> trials, bool may_change_the_result) {
  std::erase_if(trials, [&](const Trial& trial) { return trial.remedy->changes_the_result && !may_change_the_result; });
  std::ranges::stable_sort(trials, {}, [&](const Trial& trial) {
    const bool offloads = trial.prediction.strategy.offload != current.strategy.offload;
    return std::tuple(trial.remedy->changes_the_result, offloads, shortage(job, trial.prediction));
  });
  std::vector<const Remedy*> chosen;
  Prediction best = current;
  for (const Trial& trial : trials) {
    if (best.verdict == Verdict::fits) break;
    chosen.push_back(trial.remedy);
    const Prediction next = chosen.size() == 1 ? trial.prediction : with_remedies(job, current.strategy, chosen);
    // One that changes nothing yet may help once another has lowered a higher peak.
    if (next.verdict == Verdict::fits || shortage(job, next) <= shortage(job, best)) {
      best = next;
    } else {
      chosen.pop_back();
    }
  }
  std::vector<const Remedy*> by_slowness = chosen;
  std::ranges::stable_sort(by_slowness, std::greater(), [&trials](const Remedy* remedy) {
    return std::ranges::find(trials, remedy, &Trial::remedy)->prediction.step_seconds;
  });
  for (const Remedy* remedy : by_slowness) {
    if (best.verdict != Verdict::fits) break;
    std::vector<const Remedy*> fewer = chosen;
    std::erase(fewer, remedy);
    const Prediction next = with_remedies(job, current.strategy, fewer);
    if (next.verdict != Verdict::fits) continue;
    best = next;
    chosen = fewer;
  }
  return best;
}

std::vector<Trial> try_each(const Job& job, const Prediction& current, const std::vector<Remedy>& remedies) {
  std::vector<Trial> trials;
  for (const Remedy& remedy : remedies) {
    if (remedy.is_always_a_mistake || current.verdict != Verdict::fits)
      trials.push_back({&remedy, with_remedies(job, current.strategy, {&remedy})});
  }
  return trials;
}

}  // namespace

Advice advise(const Job& job, const Prediction& current) {
  Advice advice;
  if (current.verdict == Verdict::invalid) return advice;
  const std::vector<Remedy> remedies = rules_of(current.strategy.stack).remedies(job, current);
  const std::vector<Trial> trials = try_each(job, current, remedies);
  for (const Trial& trial : trials) {
    std::optional<Finding> finding = finding_from(job, current, trial);
    if (finding && std::ranges::count(advice.findings, finding->code, &Finding::code) == 0)
      advice.findings.push_back(std::move(*finding));
  }
  std::ranges::stable_sort(advice.findings, std::greater(),
                           current.verdict == Verdict::host_oom ? &Finding::host_bytes : &Finding::gpu_bytes);
  if (current.verdict == Verdict::fits) return advice;

  const auto offer = [&](const Prediction& prediction) {
    const std::string flags = changed_flags(current.strategy, prediction.strategy, *job.model);
    if (std::ranges::count(advice.changes, flags, &Change::flags) == 0) advice.changes.push_back({flags, prediction});
  };
  bool has_lossless_fit = false;
  for (const Trial& trial : trials) {
    if (trial.prediction.verdict != Verdict::fits) continue;
    offer(trial.prediction);
    has_lossless_fit = has_lossless_fit || !trial.remedy->changes_the_result;
  }
  for (const bool may_change_the_result : {false, true}) {
    if (may_change_the_result ? !advice.changes.empty() : has_lossless_fit) continue;
    const Prediction combined = combine(job, current, trials, may_change_the_result);
    if (combined.verdict == Verdict::fits) offer(combined);
  }
  std::ranges::stable_sort(advice.changes, {}, [&current](const Change& change) {
    const Strategy& before = current.strategy;
    const Strategy& after = change.prediction.strategy;
    return std::tuple(after.tuning != before.tuning,
                      after.optimizer != before.optimizer || after.compute_dtype() != before.compute_dtype(),
                      change.prediction.step_seconds);
  });
  return advice;
}

}  // namespace headroom
