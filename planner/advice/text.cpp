#include "planner/advice/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "planner/advice/changes.h"
#include "support/units.h"

namespace headroom {
namespace {

constexpr size_t kLineWidth = 100;

// Breaks before a word, but never between a flag and its value.
std::string wrapped(const std::string& lead, std::string_view text) {
  std::string result = lead;
  size_t column = lead.size();
  for (size_t start = 0; start < text.size();) {
    size_t end = std::min(text.find(' ', start), text.size());
    if (text.substr(start).starts_with("--") && end < text.size()) end = std::min(text.find(' ', end + 1), text.size());
    if (start > 0) {
      const bool is_full = column + 1 + end - start > kLineWidth;
      result += is_full ? "\n" + std::string(lead.size(), ' ') : " ";
      column = is_full ? lead.size() : column + 1;
    }
    result += text.substr(start, end - start);
    column += end - start;
    start = end + 1;
  }
  return result + "\n";
}

const char* device_word(const Cluster& cluster) { return cluster.is_cpu() ? "device" : "GPU"; }

std::string during(Phase phase) {
  constexpr auto kWhen = spellings("while loading", "in the forward pass", "in the loss", "in the backward pass",
                                   "in the update", "in evaluation", "while saving");
  return std::string(kWhen.at(static_cast<size_t>(phase)));
}

// As in "each GPU".
std::string which_device(const Answer& answer) {
  return fmt::format("{} {}", answer.prediction.stages.empty() ? "each" : "the fullest",
                     device_word(answer.job.cluster));
}

// Its used memory is then near the card's size, whatever it needs.
bool cache_fills_card(const Prediction& prediction) {
  return prediction.verdict == Verdict::fits && prediction.gpu.allocator_retries > 0;
}

// The verdict, and the rest of its line.
std::pair<std::string, std::string> headline(const Answer& answer) {
  const Prediction& prediction = answer.prediction;
  const Cluster& cluster = answer.job.cluster;
  const int64_t need_bytes = prediction.gpu.peak_used_bytes();
  const std::string need = fmt::format("{} needs {} of its {}", which_device(answer), format_bytes(need_bytes),
                                       format_bytes(cluster.gpu.capacity_bytes));
  const std::string host_need = fmt::format("the host needs {} of its {}", format_bytes(prediction.host.peak_bytes),
                                            format_bytes(cluster.host_ram_bytes.value_or(0)));
  const char* const refusal = answer.was_searched ? "No plan fits" : "Does not fit";
  const char* const lead = answer.was_searched ? "at best, " : "";
  switch (prediction.verdict) {
    case Verdict::fits:
      if (cache_fills_card(prediction)) {
        return {"Fits", fmt::format("{} allocates {} of its {}, and PyTorch's cache takes up to {}.",
                                    which_device(answer), format_bytes(prediction.gpu.peak_allocated_bytes),
                                    format_bytes(cluster.gpu.capacity_bytes), format_bytes(need_bytes))};
      }
      return {"Fits",
              fmt::format("{}, with {} to spare.", need, format_bytes(cluster.gpu.capacity_bytes - need_bytes))};
    case Verdict::tight:
      return {"Tight", fmt::format("{}{}. That is too close to call{}.", need,
                                   cluster.host_ram_bytes ? ", and " + host_need : "",
                                   cluster.margin_bytes ? ", or within --margin" : "")};
    case Verdict::gpu_oom:
      return {refusal, fmt::format("{}{}, and runs out {}.", lead, need, during(prediction.phase))};
    case Verdict::host_oom:
      return {refusal, fmt::format("{}{}, and runs out {}.", lead, host_need, during(prediction.phase))};
    case Verdict::invalid:
    case Verdict::unknown:
      break;
  }
  return {"Cannot run", answer.findings.front().message};
}

using BarRows = std::vector<std::pair<std::string, int64_t>>;

BarRows rows_of(const BytesByKind& by_kind, bool shares_memory = false) {
  BarRows rows;
  for (const MemoryKind kind : all_of<MemoryKind>()) {
    std::string label = shares_memory && kind == MemoryKind::cpu_devices ? "the GPU's need" : name_of(kind);
    std::ranges::replace(label, '_', ' ');
    rows.emplace_back(label, by_kind[kind]);
  }
  return rows;
}

BarRows gpu_rows(const Answer& answer) {
  const GpuMemory& gpu = answer.prediction.gpu;
  BarRows rows = rows_of(gpu.by_kind);
  rows.emplace_back(
      traits_of(answer.prediction.strategy.stack).caches_freed_memory ? "cached, unused" : "fragmentation",
      gpu.peak_reserved_bytes - gpu.peak_allocated_bytes);
  rows.emplace_back(answer.job.cluster.gpus > 1 ? "CUDA and NCCL" : "CUDA", gpu.overhead_bytes);
  return rows;
}

// Bars share one scale, on which the capacity, or the need where that is larger, fills the width.
std::string bars(const BarRows& rows, int64_t total_bytes, std::optional<int64_t> capacity_bytes) {
  constexpr double kBarWidth = 40;
  const auto scale_bytes = static_cast<double>(std::max(total_bytes, capacity_bytes.value_or(0)));
  std::string text;
  const auto add = [&](const std::string& label, int64_t bytes, const char* cell) {
    std::string bar;
    for (auto cells = std::lround(kBarWidth * static_cast<double>(bytes) / scale_bytes); cells > 0; --cells)
      bar += cell;
    text += fmt::format("  {:<15}{:>11}{}{}\n", label, format_bytes(bytes), bar.empty() ? "" : "  ", bar);
  };
  for (const auto& [label, bytes] : rows) {
    if (bytes > 0) add(label, bytes, "█");
  }
  add("total", total_bytes, "█");
  if (capacity_bytes) add("capacity", *capacity_bytes, "░");
  return text;
}

std::string stages_section(const Prediction& prediction) {
  if (prediction.stages.empty()) return "";
  constexpr const char* kRow = "{:<7}{:>10}{:>13}{:>13}{:>13}{}\n";
  std::string text = "\n" + fmt::format(kRow, "Stage", "layers", "model state", "activations", "total", "");
  const auto fullest = std::ranges::max_element(prediction.stages, {}, &GpuMemory::peak_used_bytes);
  for (size_t stage = 0; stage < prediction.stages.size(); ++stage) {
    const GpuMemory& gpu = prediction.stages[stage];
    const BytesByKind& bytes = gpu.by_kind;
    text += fmt::format(
        kRow, fmt::format("  {}", stage), prediction.strategy.stage_layers[stage],
        format_bytes(bytes[MemoryKind::weights] + bytes[MemoryKind::gradients] + bytes[MemoryKind::optimizer]),
        format_bytes(bytes[MemoryKind::activations]), format_bytes(gpu.peak_used_bytes()),
        &gpu == &*fullest ? "  the fullest" : "");
  }
  return text;
}

std::string memory_section(const Answer& answer) {
  const Cluster& cluster = answer.job.cluster;
  const GpuMemory& gpu = answer.prediction.gpu;
  const HostMemory& host = answer.prediction.host;
  const std::string which = answer.prediction.stages.empty() ? "Each" : "The fullest";
  return fmt::format(
      "{} {}, at its peak {}\n{}{}\n{}\n{}", which, device_word(cluster), during(gpu.peak_phase),
      bars(gpu_rows(answer), gpu.peak_used_bytes(), cluster.gpu.capacity_bytes), stages_section(answer.prediction),
      cluster.nodes > 1 ? which + " host" : "Host",
      bars(rows_of(host.by_kind, cluster.gpu.shares_host_memory), host.peak_bytes, cluster.host_ram_bytes));
}

// The largest first, and none under a hundredth.
std::string waits_in_words(const Answer& answer) {
  constexpr auto kWords =
      spellings("arithmetic", "other GPUs", "copies to the GPU", "copies to the host", "the host's work", "the drive");
  std::vector<std::pair<double, std::string_view>> parts = {{answer.waits.interpreter_seconds, "Python"},
                                                            {answer.waits.bubble_seconds, "the pipeline's bubble"}};
  for (const Lane lane : all_of<Lane>())
    parts.emplace_back(answer.waits.lane_seconds[lane], kWords.at(static_cast<size_t>(lane)));
  std::ranges::sort(parts, std::greater());
  std::vector<std::string> words;
  for (const auto& [seconds, cause] : parts) {
    const double percent = 100 * seconds / answer.prediction.step_seconds;
    if (percent >= 1) words.push_back(fmt::format("{:.0f}% {}", percent, cause));
  }
  return replace_all(join(words, ", "), "GPU", device_word(answer.job.cluster));
}

std::string setup_section(const Answer& answer) {
  const Job& job = answer.job;
  const Prediction& prediction = answer.prediction;
  const std::string nodes = job.cluster.nodes > 1 ? fmt::format(" in {} nodes", job.cluster.nodes) : "";
  std::string text =
      wrapped("Job    ", fmt::format("{} ({}) on {} x {}{}, {} of {} tokens an update, stack {}", job.model->name,
                                     format_count(job.model->parameter_count()), job.cluster.gpus, job.cluster.gpu.name,
                                     nodes, format_plural(job.workload.global_batch, "sample"), job.workload.seq_len,
                                     name_of(prediction.strategy.stack)));
  text += wrapped(traits_of(prediction.strategy.stack).is_executed ? "Plan   " : "Set-up ",
                  join(flags_of(prediction.strategy, *job.model), " "));
  if (answer.drive_bytes > 0 && job.cluster.drive) {
    text += fmt::format("Drive  {} of its {}, at {}/s\n", format_bytes(answer.drive_bytes),
                        format_bytes(job.cluster.drive->capacity_bytes),
                        format_bytes(std::llround(job.cluster.drive->bytes_per_second)));
  }
  if (!answer.packages.empty()) text += wrapped("Needs  ", "pip install " + join(answer.packages, " "));
  if (prediction.can_run()) {
    text += fmt::format(
        "Speed  about {} an update, {:.0f} tokens/s on each {}, MFU {:.0f}%\nWaits  {}\n",
        format_duration(prediction.step_seconds), tokens_per_second_per_gpu(job, prediction), device_word(job.cluster),
        100 * model_flops_utilization(job, prediction.strategy, prediction.step_seconds), waits_in_words(answer));
    if (const std::optional<WholeJob>& whole = answer.whole_job)
      text += fmt::format("Time   about {} for {}\n", format_duration(whole->seconds),
                          format_plural(whole->updates, "update"));
  }
  return text;
}

std::string remarks_on(const Change& change) {
  std::vector<std::string> remarks;
  if (change.changes_the_result) remarks.emplace_back("changes the result");
  if (!change.packages.empty()) remarks.push_back("needs " + join(change.packages, " and "));
  return remarks.empty() ? "" : fmt::format(" ({})", join(remarks, "; "));
}

std::string rivals_section(const Answer& answer) {
  const auto relative_time = [&answer](const Change& alternative) {
    return 100 * ((alternative.prediction.step_seconds / answer.prediction.step_seconds) - 1);
  };
  std::string text = "Why this plan\n";
  if (const std::optional<Change>& alternative = answer.too_large) {
    const bool is_host_short = alternative->prediction.verdict == Verdict::host_oom;
    text += wrapped(
        "  ",
        fmt::format(
            "It is the fastest found that fits. More memory would save at most {:.1f}% of the time, with {} on {}: {}",
            -relative_time(*alternative),
            format_bytes(is_host_short ? alternative->prediction.host.peak_bytes
                                       : alternative->prediction.gpu.peak_used_bytes()),
            is_host_short ? "the host" : std::string("each ") + device_word(answer.job.cluster), alternative->flags));
  } else {
    text += "  None of the others tried is faster, even with more memory.\n";
  }
  if (!answer.roomier.empty()) text += "\nNext best, with more to spare\n";
  for (const Change& alternative : answer.roomier) {
    const GpuMemory& gpu = alternative.prediction.gpu;
    const int64_t need_bytes = !traits_of(alternative.prediction.strategy.stack).caches_freed_memory
                                   ? gpu.peak_used_bytes()
                                   : gpu.peak_allocated_bytes + gpu.overhead_bytes;
    text += wrapped(fmt::format("  {:>10}, {:>+6.1f}% time    ", format_bytes(need_bytes), relative_time(alternative)),
                    alternative.flags + remarks_on(alternative));
  }
  return text;
}

std::string changes_section(const Answer& answer) {
  std::string text = "What would help\n";
  for (const Change& change : answer.changes) {
    const Prediction& prediction = change.prediction;
    const bool is_host_short = prediction.verdict == Verdict::host_oom;
    const std::string need =
        cache_fills_card(prediction)
            ? "*" + format_bytes(prediction.gpu.peak_allocated_bytes)
            : format_bytes(is_host_short ? prediction.host.peak_bytes : prediction.gpu.peak_used_bytes());
    const std::string outcome = prediction.can_run()
                                    ? fmt::format("{:<5} {:>10}, {}", name_of(prediction.verdict), need,
                                                  format_duration(prediction.step_seconds))
                                    : fmt::format("still {:>10}{}", need, is_host_short ? " on host" : "");
    text += wrapped(fmt::format("  {:<28}", outcome), change.flags + remarks_on(change));
  }
  if (std::ranges::any_of(answer.changes, cache_fills_card, &Change::prediction))
    text += "  * allocated; PyTorch's cache takes the rest of the card\n";
  return text;
}

std::string verdict_line(const Answer& answer, bool uses_colour) {
  auto [verdict, reason] = headline(answer);
  if (answer.verdict() == Verdict::unknown) {
    const bool is_one = answer.not_modelled.size() == 1;
    reason = fmt::format("{} in this job {} not modelled. Without {}, {}",
                         format_plural(std::ssize(answer.not_modelled), "thing"), is_one ? "is" : "are",
                         is_one ? "it" : "them", reason);
    verdict = "Unknown";
  }
  if (!answer.job.cluster.host_ram_bytes && answer.prediction.can_run())
    reason += fmt::format(" The host needs {}.", format_bytes(answer.prediction.host.peak_bytes));
  if (uses_colour) {
    const int failing_colour = answer.verdict() == Verdict::tight || answer.verdict() == Verdict::unknown ? 33 : 31;
    verdict = fmt::format("\x1b[1;{}m{}\x1b[0m", answer.verdict() == Verdict::fits ? 32 : failing_colour, verdict);
  }
  return fmt::format("{}: {}\n", verdict, reason);
}

std::string largest_line(const Largest& largest) {
  const bool is_batch = largest.dimension == Dimension::batch;
  if (largest.value == 0)
    return is_batch ? "Not even a micro-batch of 1 is sure to fit.\n" : "No sequence is short enough.\n";
  return fmt::format("The {} that fits is {} {}{}.\n", is_batch ? "largest micro-batch" : "longest sequence",
                     largest.value, is_batch ? "on each GPU" : "tokens",
                     largest.is_at_limit ? ", and memory is not what limits it" : "");
}

std::string side_by_side(const std::string& title, BarRows first, BarRows second, int64_t first_bytes,
                         int64_t second_bytes) {
  constexpr const char* kRow = "{:<17}{:>13}{:>13}{:>14}\n";
  first.emplace_back("total", first_bytes);
  second.emplace_back("total", second_bytes);
  std::string text = fmt::format(kRow, title, "A", "B", "B - A");
  for (size_t row = 0; row < first.size(); ++row) {
    const int64_t change = second[row].second - first[row].second;
    if (first[row].second == 0 && second[row].second == 0) continue;
    text +=
        fmt::format(kRow, "  " + first[row].first, format_bytes(first[row].second), format_bytes(second[row].second),
                    change == 0 ? "same" : (change > 0 ? "+" : "-") + format_bytes(std::abs(change)));
  }
  return text;
}

}  // namespace

std::string format_findings(const std::vector<Finding>& findings) {
  std::string text;
  for (const Finding& finding : findings) {
    const std::string place =
        finding.origin.file.empty() ? "" : fmt::format("{}:{}: ", finding.origin.file, finding.origin.line);
    text += wrapped("  - ", fmt::format("{}{} Fix: {}", place, finding.message, finding.fix));
  }
  return text;
}

std::string format_unmodelled(const std::vector<Unmodelled>& items) {
  std::vector<std::string> lines;
  std::string flags;
  for (const Unmodelled& item : items) {
    lines.push_back(item.origin.file.empty()
                        ? item.message
                        : fmt::format("{}:{}: {}", item.origin.file, item.origin.line, item.message));
    flags += " --without " + shell_quote(item.name);
  }
  if (items.empty()) return "";
  return format_list("Not modelled", lines) +
         wrapped(
             "  ",
             "To go on, measure a few steps of the job. If you know that this does not change its memory, add" + flags);
}

std::string format_list(std::string_view title, const std::vector<std::string>& items) {
  std::string text = items.empty() ? "" : fmt::format("\n{}\n", title);
  for (const std::string& item : items) text += wrapped("  - ", item);
  return text;
}

std::string format_comparison(const Answer& first, const Answer& second, const std::string& flags, bool uses_colour) {
  const Prediction& a = first.prediction;
  const Prediction& b = second.prediction;
  std::string text = fmt::format("A  {}B  {}\n", verdict_line(first, uses_colour), verdict_line(second, uses_colour));
  text += side_by_side("GPU, at its peak", gpu_rows(first), gpu_rows(second), a.gpu.peak_used_bytes(),
                       b.gpu.peak_used_bytes());
  text += "\n" +
          side_by_side("Host", rows_of(a.host.by_kind), rows_of(b.host.by_kind), a.host.peak_bytes, b.host.peak_bytes);
  text += fmt::format("\n{:<17}{:>13}{:>13}\n", "An update takes", format_duration(a.step_seconds),
                      format_duration(b.step_seconds));
  if (first.job.workload.global_batch != second.job.workload.global_batch)
    text += fmt::format("{:<17}{:>13}{:>13}\n", "  of samples", first.job.workload.global_batch,
                        second.job.workload.global_batch);
  text += "\nA is\n" + setup_section(first);
  text += wrapped("\nB is A with ", flags);
  for (const auto& [letter, answer] : {std::pair("A", &first), std::pair("B", &second)}) {
    if (!answer->findings.empty()) text += fmt::format("\nIn {}\n", letter);
    for (const Finding& finding : answer->findings) text += wrapped("  - ", finding.message);
  }
  return text;
}

std::string format_answer(const Answer& answer, bool uses_colour) {
  std::string text = fmt::format("{}{}{}\n{}\n{}", answer.largest ? largest_line(*answer.largest) : "",
                                 verdict_line(answer, uses_colour), format_unmodelled(answer.not_modelled),
                                 memory_section(answer), setup_section(answer));

  if (answer.was_searched && answer.prediction.can_run()) text += "\n" + rivals_section(answer);
  if (!answer.findings.empty()) text += answer.prediction.can_run() ? "\nNote\n" : "\nWhy\n";
  text += format_findings(answer.findings);
  if (!answer.changes.empty()) text += "\n" + changes_section(answer);
  return text + format_list("Assumed", answer.assumptions);
}

}  // namespace headroom
