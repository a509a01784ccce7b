#include "app/report/job/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "app/report/page/escaping.h"

namespace headroom::report {
namespace {

// These keep the file to a few tens of megabytes.
constexpr int64_t kMostSpans = 200'000;
constexpr size_t kMemorySlices = 10'000;

std::string json_string(std::string_view text) {
  return '"' + replace_all(replace_all(printable(text), "\\", "\\\\"), "\"", "\\\"") + '"';
}

// Perfetto counts whole nanoseconds, and drops a slice that overlaps its neighbour by one.
int64_t nanoseconds_of(double seconds) { return std::llround(std::min(seconds * 1e9, 0x1p62)); }
std::string microseconds(int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

int thread_of(Lane lane) { return 2 + static_cast<int>(lane); }

void add_memory(const std::vector<MemorySample>& samples, std::vector<std::string>& events) {
  std::vector<MemoryKind> kinds;
  std::ranges::copy_if(all_of<MemoryKind>(), std::back_inserter(kinds), [&samples](MemoryKind kind) {
    return std::ranges::any_of(samples, [kind](const MemorySample& sample) { return sample.bytes[kind] > 0; });
  });
  for (const MemorySample& sample : samples) {
    const std::string time = microseconds(nanoseconds_of(sample.at));
    std::string values = fmt::format(R"("total":{})", sample.total_bytes);
    for (const MemoryKind kind : kinds) values += fmt::format(R"(,"{}":{})", name_of(kind), sample.bytes[kind]);
    events.push_back(
        fmt::format(R"({{"ph":"C","pid":1,"ts":{},"name":"allocated bytes","args":{{{}}}}})", time, values));
    if (sample.is_peak)
      events.push_back(fmt::format(R"({{"ph":"i","s":"p","pid":1,"tid":1,"ts":{},"name":"memory peak"}})", time));
  }
}

}  // namespace

std::string format_trace(const Answer& answer, const JobHistory& history) {
  const Program& program = history.update();
  const int64_t most_repeats = std::max<int64_t>(1, kMostSpans / std::ssize(program.steps));
  const std::vector<Span> spans = history.spans(most_repeats);
  int64_t left_out = 0;
  for (const Section& section : program.sections) left_out += section.repeats - section.rounds(most_repeats);

  const Job& job = answer.job;
  const std::string name =
      fmt::format("{} on {} x {}, predicted{}", job.model->name, job.cluster.gpus, job.cluster.gpu.name,
                  left_out > 0 ? fmt::format(", without {} of its micro-batches", left_out) : "");
  std::vector<std::string> events = {
      fmt::format(R"({{"ph":"M","pid":1,"name":"process_name","args":{{"name":{}}}}})", json_string(name))};
  for (const Lane lane : all_of<Lane>()) {
    events.push_back(fmt::format(R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":"{}"}}}})",
                                 thread_of(lane), name_of(lane)));
  }
  for (const Span& span : spans) {
    const Step& step = program.steps[span.step];
    const int64_t start = nanoseconds_of(span.start_seconds);
    const int64_t length = nanoseconds_of(span.end_seconds) - start;
    if (length == 0) continue;
    events.push_back(fmt::format(R"({{"ph":"X","pid":1,"tid":{},"ts":{},"dur":{},"cat":"{}","name":{}}})",
                                 thread_of(step.lane), microseconds(start), microseconds(length), name_of(step.phase),
                                 json_string(history.describe(step))));
  }
  add_memory(history.memory_over(spans, kMemorySlices), events);
  return fmt::format("{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{}\n]}}\n", join(events, ",\n"));
}

}  // namespace headroom::report
