// Describes the question that a report answers, as read from its flags and its file.
#pragma once

#include <map>
#include <optional>

#include "app/question/report_flags.h"
#include "planner/job/job.h"
#include "support/files.h"

namespace headroom::report {

struct GpuType {
  std::string name;
  std::optional<double> price_per_hour;  // One GPU costs this to rent.
};

struct Server {
  std::string name;
  GpuType gpu;
  int64_t gpus = 1;
  std::vector<GivenFlag> flags;  // the rest of its hardware, as `plan` takes it
  bool is_owned = false;
  std::optional<double> price;
  double lifetime_seconds = 0;  // given wherever the price is above 0
  double utilisation = 1;       // the share of that time in which it trains
  std::optional<double> kilowatts;
};

struct Request {
  std::string title;
  std::vector<std::string> models;
  std::vector<GpuType> gpu_types;
  std::vector<int64_t> gpu_counts;
  std::vector<int64_t> seq_lens;  // empty for the data's
  std::vector<Tuning> tunings = {Tuning::full};
  std::vector<Stack> stacks = {Stack::native};
  std::vector<Server> servers;
  std::vector<GivenFlag> shared_flags;  // for every cell's `plan`; a switch has no value

  std::optional<double> tokens;
  fs::path data_file;
  std::optional<double> epochs;
  std::optional<double> deadline_seconds;
  std::optional<double> budget;
  std::optional<double> price_per_kilowatt_hour;
  std::string currency;

  std::map<std::string, std::string> places;  // These say where the file set each flag.
};

// Throws InputError.
Request read_request(const ReportFlags& flags);

}  // namespace headroom::report
