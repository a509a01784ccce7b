#include "runtime/training/trainer.h"

#include <algorithm>
#include <numeric>

#include "run/launch/step_log.h"
#include "runtime/training/checkpoints.h"
#include "runtime/training/clock.h"
#include "runtime/training/learning_rate.h"
#include "runtime/training/stopping.h"
#include "support/errors.h"
#include "support/random.h"
#include "support/units.h"

namespace headroom {
namespace {

// As torch.amp.GradScaler has it.
constexpr int64_t kStepsBeforeScaleDoubles = 2000;

// Runs every step of an update at full size, so a run that gets past here has the memory to finish. The batch has no
// weight in the loss and the learning rate is zero, so the first real update is as it would have been.
void rehearse(const RunSpec& spec, Executor& executor) {
  std::vector shapes = {&longest_micro_batch};
  if (spec.job.workload.samples_per_sequence > 1) shapes.push_back(&most_divided_micro_batch);
  for (const auto make_batch : shapes) {
    const ProgramInputs inputs{
        .next_batch = [&] { return make_batch(spec.strategy.micro_batch, spec.job.workload.seq_len); },
        .update = {.hyperparameters = spec.hyperparameters, .lr = 0},
        .most_repeats = 1};
    executor.run(executor.programs().step, inputs);
    executor.run(executor.programs().evaluate, inputs);
  }
}

class Trainer {
 public:
  Trainer(const RunSpec& spec, Executor& executor, ControlStore& control)
      : spec_(spec),
        values_(spec.hyperparameters),
        executor_(executor),
        control_(control),
        scales_loss_(spec.strategy.compute_dtype() == DType::fp16),
        share_{executor.schedule().mesh.index_of(control.rank(), MeshAxis::data),
               executor.schedule().mesh.size_of(MeshAxis::data), spec.strategy.micro_batch},
        file_(spec.paths.train_tokens),
        order_(file_.entries().size(), spec.job.workload.global_batch, values_.seed, values_.shuffles),
        progress_(
            restore_checkpoint(spec, executor, control).value_or(Progress{.loss_scale = values_.initial_loss_scale})),
        log_(control.rank() == 0 ? spec.paths.metrics : fs::path(), progress_.step, values_.steps),
        deadline_(spec) {
    if (!scales_loss_) progress_.loss_scale = 1;
  }

  RankReport run() {
    RankReport report{.first_loss = progress_.first_loss};
    std::vector<double> step_seconds;
    const bool can_stop = !spec_.paths.checkpoints.empty();
    for (bool stops = false; progress_.step < values_.steps && !stops;) {
      const auto started = Clock::now();
      StepRecord record = update(can_stop && (was_signalled() || deadline_.is_near()), stops);
      step_seconds.push_back(record.seconds = seconds_since(started));
      const bool is_last = record.step == values_.steps;
      const bool evaluates = is_last || (values_.eval_every_steps > 0 && record.step % values_.eval_every_steps == 0);
      if (evaluates && !spec_.paths.eval_tokens.empty()) record.eval_loss = evaluate();
      deadline_.note_update(seconds_since(started));
      if (control_.rank() == 0) log_.add(record, std::ranges::max(executor_.measured_peak_bytes().values));
      if (record.step == 1 && std::isfinite(record.loss)) report.first_loss = progress_.first_loss = record.loss;
      report.last_loss = record.loss;
      if (can_stop && ((stops && !is_last) || record.step % values_.save_every_steps == 0)) save();
    }
    std::ranges::sort(step_seconds);
    if (!step_seconds.empty()) report.step_seconds = step_seconds[step_seconds.size() / 2];
    report.finished_steps = progress_.step;
    return report;
  }

 private:
  // As in Trainer, a step that overflows uses up its samples, but does not move the learning rate on.
  StepRecord update(bool asks_to_stop, bool& stops) {
    const int64_t step = ++progress_.step;
    DistributedSampler sampler(file_, order_.samples_of_update(step - 1), share_,
                               derive_seed({values_.seed, kDropoutStream, static_cast<uint64_t>(step)}));
    const UpdateSettings settings{values_, progress_.applied_updates + 1,
                                  learning_rate(values_, progress_.applied_updates), progress_.loss_scale};
    const auto next_batch = [&] {
      MicroBatch batch = sampler.next();
      batch.target_weight *= static_cast<float>(settings.loss_scale);
      return batch;
    };
    const Readings readings = executor_.run(
        executor_.programs().step, {.next_batch = next_batch, .update = settings, .asks_to_stop = asks_to_stop});
    stops = readings.any_asks_to_stop;

    StepRecord record{step, readings.loss, readings.gradient_norm, settings.lr, sampler.total_tokens()};
    record.is_skipped = !std::isfinite(readings.gradient_norm);
    if (scales_loss_) record.loss_scale = settings.loss_scale;
    if (scales_loss_ ? record.is_skipped && settings.loss_scale < 2
                     : record.is_skipped || !std::isfinite(readings.loss)) {
      const char* const advice = progress_.applied_updates == 0 ? "check the model's weights" : "try a lower --lr";
      throw RunError("the loss or its gradient is not finite in update " + std::to_string(step) + "; " + advice +
                     (scales_loss_ ? ", or a --precision with more range than fp16" : ""));
    }
    progress_.applied_updates += record.is_skipped ? 0 : 1;
    if (scales_loss_) adjust_loss_scale(record.is_skipped);
    return record;
  }

  void adjust_loss_scale(bool has_overflowed) {
    if (!has_overflowed && ++progress_.steps_since_overflow < kStepsBeforeScaleDoubles) return;
    progress_.loss_scale *= has_overflowed ? 0.5 : 2;
    progress_.steps_since_overflow = 0;
  }

  // The mean over all target tokens of the file.
  double evaluate() {
    const TokenFile file(spec_.paths.eval_tokens);
    std::vector<size_t> sequences(file.entries().size());
    std::iota(sequences.begin(), sequences.end(), size_t{0});
    DistributedSampler sampler(file, sequences, share_, /*dropout_seed=*/0);
    double loss = 0;
    for (int64_t rounds = ceil_div(std::ssize(sequences), share_.ranks * share_.micro_batch); rounds > 0; --rounds)
      loss += executor_.run(executor_.programs().evaluate, {.next_batch = [&sampler] { return sampler.next(); }}).loss;
    return loss;
  }

  void save() {
    const auto started = Clock::now();
    log_.sync();
    save_checkpoint(spec_, progress_, executor_, control_);
    deadline_.note_save(seconds_since(started));
  }

  const RunSpec& spec_;
  const Hyperparameters& values_;
  Executor& executor_;
  ControlStore& control_;
  bool scales_loss_;
  DistributedSampler::Share share_;
  TokenFile file_;
  SampleOrder order_;
  Progress progress_;
  StepLog log_;
  Deadline deadline_;
};

}  // namespace

RankReport train(const RunSpec& spec, Executor& executor, ControlStore& control) {
  const WeightFiles files(spec);
  const auto started = Clock::now();
  executor.run(executor.programs().load, {.files = &files});
  const double load_seconds = seconds_since(started);
  rehearse(spec, executor);
  RankReport report = spec.hyperparameters.steps > 0 ? Trainer(spec, executor, control).run() : RankReport{};
  report.load_seconds = load_seconds;
  if (spec.job.workload.saves && report.finished_steps == spec.hyperparameters.steps) {
    executor.run(executor.programs().save, {.files = &files});
    // On a network file system, only the writer can flush what it wrote.
    for (const fs::path& file : spec.paths.saved_weights.empty() ? fs::directory_iterator()
                                                                 : fs::directory_iterator(spec.paths.saved_weights)) {
      const Watchdog::Task task = flushing(executor.watchdog(), file);
      File(file, File::Mode::write).sync();
    }
  }
  return report;
}

}  // namespace headroom
