// A report's cells: what `plan` says of each task on each machine, and what the whole run then takes.
#pragma once

#include <optional>
#include <span>

#include "app/report/capacity/request.h"
#include "app/report/estimates.h"
#include "planner/advice/answer.h"

namespace headroom::report {

// A model, and how it is to be trained.
struct Task {
  std::string model_name;
  std::shared_ptr<const Model> model;
  int64_t seq_len = 0;
  Tuning tuning{};
  Stack stack{};
  double tokens = 0;                    // It counts all epochs.
  std::optional<int64_t> global_batch;  // It is set where the data is smaller than the usual batch.
};

// So many GPUs of a type, or a server.
struct Machine {
  size_t series = 0;  // the types are numbered first, and then the servers
  std::string name;   // It names the series.
  std::string gpu;
  int64_t gpus = 1;
  std::optional<size_t> server;
  std::optional<double> cost_per_hour;  // The whole machine costs this while it trains.
  bool is_measured = false;
};

struct RunEstimate {
  Range tokens_per_second;
  Range seconds;
  Range gpu_hours;
  std::optional<Range> cost;
  int64_t checkpoint_bytes = 0;
  bool is_measured = false;  // Published runs on this stack and card back the speed.

  // Adds a sign to a figure that no such run backs.
  std::string marked(const std::string& figure) const { return is_measured ? figure : figure + "†"; }
};

struct Cell {
  size_t machine = 0;
  std::string command;           // `headroom plan ...`
  std::optional<Answer> answer;  // It has no advice, and is empty where the stack lacks what the task needs.
  std::string problem;           // why it does not run: what is short and by how much, or what rules it out
  Stack capable_stack{};         // This is the task's own stack, or else one that has what that lacks.
  std::optional<RunEstimate> run;

  // `plan`'s, or "unsupported".
  std::string verdict() const { return answer ? name_of(answer->prediction.verdict) : "unsupported"; }
  bool is(Verdict wanted) const { return answer && answer->prediction.verdict == wanted; }
};

struct Grid {
  Request request;
  std::vector<Task> tasks;
  std::vector<Machine> machines;  // each type's in order of size, and then the servers
  std::vector<Cell> cells;

  // One for each machine.
  std::span<const Cell> cells_of(size_t task) const {
    return std::span(cells).subspan(task * machines.size(), machines.size());
  }
  size_t series_count() const { return request.gpu_types.size() + request.servers.size(); }
};

// Uses every core, and shows progress on standard error. The result does not depend on the number of cores.
Grid compute_grid(Request request);

// Capacity less need; negative where it is short. The host's is empty where its RAM is not known.
int64_t gpu_spare_bytes(const Answer& answer);
std::optional<int64_t> host_spare_bytes(const Answer& answer);

}  // namespace headroom::report
