#include <nlohmann/json.hpp>

#include "app/report/capacity/quantities.h"
#include "app/report/job/history.h"
#include "app/report/job/job_files.h"
#include "app/report/page/figures.h"
#include "app/report/page/svg.h"
#include "helpers.h"

namespace headroom::report {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

Entry typed(const std::string& text) { return {.place = "--flag", .text = text}; }

TEST(Quantities, AreReadAsPeopleTypeThem) {
  for (const char* const text : {"2500000000", "2.5e9", "2.5B", "2500M", "2.5 billion tokens", "2,500,000,000",
                                 "2 500 000 000", "2_500_000_000"})
    EXPECT_EQ(read_tokens(typed(text)), 2.5e9) << text;
  for (const char* const text : {"14", "14d", "2 weeks", "336 H"})
    EXPECT_EQ(read_deadline_seconds(typed(text)), 14 * 86400) << text;
  MoneyReader money;
  for (const char* const text : {"12500", "$12,500", "$12.5k", "12500 USD", "USD 12,500.00", "12500$"})
    EXPECT_EQ(money.read_sum(typed(text)), 12500) << text;
  EXPECT_EQ(money.read_rate(typed("$1.275/h"), "h"), 1.275);
  EXPECT_EQ(money.currency(), "$");
  EXPECT_THAT([&] { money.read_sum(typed("5 €")); }, throws_input_error("one currency"));
}

TEST(Quantities, ThatCouldBeMisreadAreRefused) {
  for (const char* const text : {"2,5B", "12.000", "1.000.000", "12,00", "nan", "inf", "-5", "0", "", "5 GB", "0x10"})
    EXPECT_THAT([&] { read_tokens(typed(text)); }, throws_input_error("--flag: ")) << text;
  for (const char* const text : {"3m", "2027-01-31", "1,5 days", "1d 12h"})
    EXPECT_THAT([&] { read_deadline_seconds(typed(text)); }, throws_input_error("--flag: ")) << text;
  for (const char* const text : {"1,80", "1,800", "2/day", "-1", "80c"})
    EXPECT_THAT([&] { MoneyReader().read_rate(typed(text), "h"); }, throws_input_error("--flag: ")) << text;
  EXPECT_THAT([] { read_share(typed("60")); }, throws_input_error("60%"));
}

TEST(Figures, AreRoundedButPricesAreNot) {
  EXPECT_EQ(format_figure(1'234'567), "1,230,000");
  EXPECT_EQ(format_figure(999.7), "1,000");
  EXPECT_EQ(format_figure(0.012345), "0.0123");
  EXPECT_EQ(format_money(1234.5, "$"), "$1,230");
  EXPECT_EQ(format_price(1234.5, "CHF"), "1,234.50 CHF");
  EXPECT_EQ(format_times({3 * kDaySeconds, 1.5 * kDaySeconds, 4 * kDaySeconds}), "1.5–4 days");
}

TEST(Axes, HoldTheirValuesAndHaveTicks) {
  RandomJobs random(1);
  for (int round = 0; round < 2000; ++round) {
    const double low = std::pow(10.0, static_cast<double>(random.from(-600, 900)) / 100);
    const double high = low * std::pow(10.0, static_cast<double>(random.from(0, 20) * random.from(0, 20)) / 100);
    for (const Axis& axis : {linear_axis("", low, high, 6), logarithmic_axis("", low, high)}) {
      ASSERT_GE(axis.share(low), 0);
      ASSERT_LE(axis.share(high), 1);
      ASSERT_THAT(axis.ticks.size(), AllOf(testing::Ge(2), testing::Le(8))) << low << " to " << high;
    }
  }
}

TEST(JobHistory, AgreesWithTheSimulator) {
  RandomJobs random(2);
  for (int round = 0; round < 60; ++round) {
    const Job job = random.job();
    const Sharding sharding = round % 4 == 1 ? Sharding::zero3 : Sharding::fsdp_full;
    const Strategy strategy = round % 2 == 0
                                  ? random.strategy(job)
                                  : with_defaults(job, with_given({.stack = Stack::hf}, Choices{.sharding = sharding}));
    const GpuMemory gpu = predict(job, strategy).gpu;
    const JobHistory history(job, strategy);

    const auto slices = static_cast<size_t>(random.from(1, 300));
    const std::vector<MemorySample> samples = history.is_peak_in_update()
                                                  ? history.memory_over(history.spans(random.from(1, 4)), slices)
                                                  : history.memory_around_peak(slices);
    ASSERT_EQ(std::ranges::count_if(samples, &MemorySample::is_peak), 1);
    EXPECT_EQ(std::ranges::find_if(samples, &MemorySample::is_peak)->bytes.values, gpu.by_kind.values);
    EXPECT_EQ(std::ranges::max(samples, {}, &MemorySample::total_bytes).total_bytes, gpu.peak_allocated_bytes);
    EXPECT_TRUE(std::ranges::is_sorted(samples, {}, &MemorySample::at));
    EXPECT_LE(samples.size(), 2 * (slices + 1));

    // Without expandable segments, a block can be up to a MiB larger than its request.
    const int64_t rounding_bytes = strategy.stack == Stack::native ? kAllocationUnitBytes : 1 << 20;
    BytesByKind least;
    BytesByKind most;
    for (const BufferGroup& group : history.buffers_at_peak()) {
      EXPECT_FALSE(group.origin.empty());
      least[group.kind] += group.count * group.bytes;
      most[group.kind] += group.count * (group.bytes + rounding_bytes);
    }
    for (const MemoryKind kind : all_of<MemoryKind>())
      EXPECT_THAT(gpu.by_kind[kind], AllOf(testing::Ge(least[kind]), testing::Le(most[kind]))) << name_of(kind);
  }
}

std::string page_after(const std::string& metrics) {
  const ScratchFolder folder;
  if (!metrics.empty()) write_file_atomically(folder.path() / "metrics.jsonl", metrics);
  const OrderedJson summary = OrderedJson::parse(R"({
    "predicted": {"gpu_peak_bytes": 1153434, "gpu_reserved_bytes": 5, "step_seconds": 3},
    "measured": {"gpu_peak_bytes": 1048576, "gpu_reserved_bytes": null, "step_seconds": 4}})");
  const JobFiles files{.html = folder.path() / "run.html"};
  write_job_files(files, answer_fit(job_of("gpt2", "a100-80gb", 1, 64), {}), folder.path() / "metrics.jsonl", summary);
  return read_text_file(files.html);
}

TEST(RunPage, HasTheLossAndPredictedBesideMeasured) {
  const std::string page = page_after(R"({"step": 1, "loss": 4.5}
{"step": 2, "loss": null}
{"step": 3, "loss": 2.25, "eval_loss": 2.5}
{"step": 4, "lo)");
  EXPECT_THAT(page, AllOf(HasSubstr("from 4.5000 at update 1 to 2.2500 at update 3"), HasSubstr("held-out data"),
                          HasSubstr("<td>1.1 MiB</td><td>1.0 MiB</td><td>+10.0%</td>"),
                          HasSubstr("<td>3 s</td><td>4 s</td><td>-25.0%</td>"), Not(HasSubstr("peak, reserved"))));
}

TEST(RunPage, NeedsNoMoreThanOneUpdate) {
  EXPECT_THAT(page_after(R"({"step": 1, "loss": 0})"), AllOf(HasSubstr("The loss at"), Not(HasSubstr("nan"))));
  EXPECT_THAT(page_after(""), AllOf(HasSubstr("+10.0%"), Not(HasSubstr("The loss at"))));
}

}  // namespace
}  // namespace headroom::report
