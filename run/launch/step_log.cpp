#include "run/launch/step_log.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "support/errors.h"
#include "support/json.h"
#include "support/units.h"

namespace headroom {

void drop_metrics_after(const fs::path& metrics_file, int64_t finished_steps) {
  if (metrics_file.empty() || !fs::exists(metrics_file)) return;
  std::ifstream lines(metrics_file);
  uintmax_t kept_bytes = 0;
  // The file need not start at the first update, since it may have been deleted before an earlier resumption.
  for (std::string line; std::getline(lines, line) && !lines.eof(); kept_bytes += line.size() + 1) {
    const Json record = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!record.contains("step") || record["step"] > finished_steps) break;
  }
  fs::resize_file(metrics_file, kept_bytes);
}

StepLog::StepLog(fs::path metrics_file, int64_t finished_steps, int64_t total_steps)
    : metrics_file_(std::move(metrics_file)), finished_before_(finished_steps), total_steps_(total_steps) {
  drop_metrics_after(metrics_file_, finished_steps);
}

void StepLog::sync() const {
  if (metrics_.is_open()) File(metrics_file_, File::Mode::write).sync();
}

void StepLog::add(const StepRecord& record, int64_t device_peak_bytes) {
  if (!metrics_file_.empty()) {
    OrderedJson line = {{"step", record.step}, {"loss", record.loss},     {"grad_norm", record.grad_norm},
                        {"lr", record.lr},     {"tokens", record.tokens}, {"seconds", record.seconds}};
    if (const std::optional<Rewards>& rewards = record.rewards) {
      line.update({{"reward_chosen", rewards->chosen},
                   {"reward_rejected", rewards->rejected},
                   {"reward_margin", rewards->chosen - rewards->rejected},
                   {"reward_accuracy", rewards->accuracy}});
    }
    if (record.eval_loss_before) line["eval_loss_before"] = *record.eval_loss_before;
    if (record.eval_loss) line["eval_loss"] = *record.eval_loss;
    if (record.loss_scale) line.update({{"loss_scale", *record.loss_scale}, {"skipped", record.is_skipped}});
    if (!metrics_.is_open()) metrics_.open(metrics_file_, std::ios::app);
    if (!(metrics_ << line.dump() << '\n' << std::flush))
      throw RunError(metrics_file_.string() + ": cannot write; the disk may be full, or `ulimit -f` too low");
  }

  elapsed_seconds_ += record.seconds;
  const int64_t steps_left = total_steps_ - record.step;
  if (!progress_.is_due() && steps_left > 0 && !record.eval_loss) return;
  const double seconds_left =
      elapsed_seconds_ / static_cast<double>(record.step - finished_before_) * static_cast<double>(steps_left);
  progress_.show(record.step, total_steps_,
                 fmt::format("{}/{}  loss {:.4f}{}  {:.0f} tokens/s  {}  {}", record.step, total_steps_, record.loss,
                             record.eval_loss ? fmt::format("  eval {:.4f}", *record.eval_loss) : "",
                             static_cast<double>(record.tokens) / record.seconds, format_bytes(device_peak_bytes),
                             steps_left > 0 ? format_duration(seconds_left) + " left" : "done"));
}

}  // namespace headroom
