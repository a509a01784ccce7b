#include "app/cli/commands.h"

#include <cstdio>
#include <exception>

#include "app/cli/printing.h"
#include "app/question/training_flags.h"
#include "app/report/job/job_files.h"
#include "app/report/output_file.h"
#include "importers/carry_over.h"
#include "run/launch/ranks.h"
#include "support/errors.h"

namespace headroom {
namespace {

using Words = std::vector<std::string>;

int run_fit(const Flags& flags, const Words& words) {
  const Answer answer = ask(resolve_question(flags), /*searches=*/false);
  report::write_job_files(flags.report.job_files, answer);
  if (!flags.compare) return print_answer(answer, flags.json);
  const Answer other = ask(resolve_question(parse_compared_flags(words, *flags.compare)), /*searches=*/false);
  return print_comparison(answer, other, *flags.compare, flags.json);
}

// A flag given twice takes its last value, so the user's own win.
Flags with_words_before(const Words& added, Words words, const std::string& origin) {
  words.insert(std::next(words.begin()), added.begin(), added.end());
  try {
    return parse_flags(words).value_or(Flags());
  } catch (const InputError& error) {
    throw InputError(origin + ": " + error.what());
  }
}

// Of a Trainer job's files, or else of a plan.
Flags with_stored_training(const Flags& flags, const Words& words) {
  if (flags.train.from.empty())
    return flags.plan_file.empty() ? flags : with_words_before(stored_training_words(flags), words, flags.plan_file);
  std::set<std::string> given = flags.given;
  for (const std::string& name : flags.train.without) given.insert("--without " + name);
  const setup::CarryOver carried = setup::carry_over({flags.train.from.begin(), flags.train.from.end()}, given);
  std::fputs(setup::format_carry_over(carried).c_str(), stderr);
  if (!carried.stops.empty()) throw InputError("--from: nothing was started, since the result would differ as above");
  return with_words_before(carried.words(), words, "--from");
}

int start_training(const Flags& flags, const Words& words, Launcher* joined) {
  if (joined != nullptr) return run_train(with_stored_training(flags, words), *joined);
  if (lowercase(flags.hardware.device.value_or("")) != "dry") {
    if (const std::optional<RankEnvironment> environment = read_rank_environment()) become_rank(*environment, words);
  }
  LocalLauncher launcher;
  return run_train(with_stored_training(flags, words), launcher);
}

void check_outputs(const Flags& flags) {
  using report::FileKind;
  const TrainFlags& train = flags.train;
  std::vector<fs::path> inputs = {flags.plan_file, flags.model.value_or(""), train.data, train.eval_data,
                                  train.chat_template};
  inputs.emplace_back(flags.hardware.gpu.value_or(""));
  const bool calibrates = flags.command == Command::calibrate;
  inputs.insert(inputs.end(), flags.files.begin(), flags.files.end());
  inputs.insert(inputs.end(), train.from.begin(), train.from.end());
  report::check_can_write({{flags.out_file, "--out", calibrates ? FileKind::profile : FileKind::plan},
                           {flags.report.job_files.html, "--html", FileKind::page},
                           {flags.report.job_files.trace, "--trace", FileKind::trace}},
                          inputs);
}

int run(const Flags& flags, const Words& words, Launcher* joined) {
  check_outputs(flags);
  switch (flags.command) {
    case Command::fit:
      return run_fit(flags, words);
    case Command::check:
      return run_check(flags, words);
    case Command::plan:
      return run_plan(with_stored_training(flags, words));
    case Command::train:
      return start_training(flags, words, joined);
    case Command::report:
      return run_report(flags);
    case Command::calibrate:
      return run_calibrate(flags);
    case Command::export_model:
      return run_export(flags);
    case Command::download:
      return run_download(flags);
    case Command::models:
      return list_models(flags);
    case Command::build_runtime:
      return run_build_runtime();
    case Command::completion:
      return run_completion(flags);
    case Command::version:
      return print_version();
    case Command::gpus:
      break;
  }
  return list_gpus(flags);
}

}  // namespace

int run_command(const Words& words, Launcher* joined) {
  const std::optional<Flags> flags = parse_flags(words);
  const int status = flags ? run(*flags, words, joined) : kExitDone;
  if (std::fflush(stdout) != 0) throw RunError("cannot write to standard output");
  return status;
}

}  // namespace headroom
