// Part of flags.cpp, inline so that CLI11 is compiled only once.
#pragma once

#include <CLI/CLI.hpp>

#include "app/question/report_flags.h"
#include "support/names.h"

namespace headroom {

inline void add_job_page_flags(CLI::App& app, ReportFlags& flags) {
  app.option_defaults()->group("Job");
  app.add_option("--html", flags.job_files.html, "Write a page: memory over an update, and the lanes over time");
  app.add_option("--trace", flags.job_files.trace, "Write an update's predicted trace, for ui.perfetto.dev");
}

// `app` has `plan`'s flags already. Some become lists, and the rest are handed on as they were typed.
inline void add_report_flags(CLI::App& app, ReportFlags& flags) {
  const auto remove = [&app](const std::string& flag) {
    if (CLI::Option* const option = app.get_option_no_throw(flag)) app.remove_option(option);
  };
  for (const char* const flag : {"--plan", "--device"}) remove(flag);
  for (const ReportOption& option : kReportOptions) remove("--" + std::string(option.name));

  std::vector<const CLI::Option*> recorded;
  for (const CLI::Option* const option : app.get_options()) {
    if (is_among(option->get_single_name(), "help json")) continue;
    flags.shareable.push_back({option->get_single_name(), option->get_expected_min() > 0});
    recorded.push_back(option);
  }
  app.option_defaults()->group("Report");
  app.add_option("file", flags.file, "YAML or JSON whose keys are these flags; a flag overrides its key");
  for (const ReportOption& option : kReportOptions) {
    recorded.push_back(app.add_option("--" + std::string(option.name))
                           ->description(std::string(option.help))
                           ->type_name(option.is_list ? "LIST" : "TEXT"));
  }
  app.add_option("--out", flags.out_files, "Write it to a .html, .md, .csv or .json file; repeatable")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);

  app.final_callback([&flags, recorded] {
    for (const CLI::Option* const option : recorded) {
      for (const std::string& value : option->results()) flags.given.push_back({option->get_single_name(), value});
    }
  });
}

}  // namespace headroom
