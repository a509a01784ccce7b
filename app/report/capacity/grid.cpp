#include "app/report/capacity/grid.h"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>

#include "app/question/training_flags.h"
#include "app/report/capacity/ownership.h"
#include "hw_profiles/this_machine.h"
#include "planner/advice/findings.h"
#include "planner/search/search.h"
#include "support/errors.h"
#include "support/parallel.h"
#include "support/progress.h"
#include "support/units.h"

namespace headroom::report {
namespace {

// A page of more would be tens of megabytes.
constexpr size_t kMostCells = 20'000;
constexpr double kDefaultTokens = 1e9;

using Words = std::vector<std::string>;

std::vector<Machine> list_machines(const Request& request) {
  std::vector<Machine> machines;
  size_t series = 0;
  for (const GpuType& type : request.gpu_types) {
    for (const int64_t gpus : request.gpu_counts) {
      Machine& machine = machines.emplace_back(Machine{series, type.name, type.name, gpus});
      if (const std::optional<double> price = type.price_per_hour)
        machine.cost_per_hour = *price * static_cast<double>(gpus);
    }
    ++series;
  }
  for (size_t index = 0; index < request.servers.size(); ++index) {
    const Server& server = request.servers[index];
    machines.push_back(
        {series++, server.name, server.gpu.name, server.gpus, index, ownership_of(server, request).cost_per_hour});
  }
  for (Machine& machine : machines) machine.is_measured = find_gpu(machine.gpu).has_published_speeds;
  return machines;
}

// A cell is worked out from the very command that it shows.
Words plan_words(const Request& request, const Task& task, const Machine& machine) {
  Words words = {"plan", "--model", task.model_name, "--gpu", machine.gpu, "--gpus", std::to_string(machine.gpus)};
  const auto add = [&words](const GivenFlag& flag) {
    words.push_back("--" + flag.name);
    if (!flag.value.empty()) words.push_back(flag.value);
  };
  if (task.seq_len > 0) add({"seq-len", std::to_string(task.seq_len)});
  if (task.global_batch) add({"global-batch", std::to_string(*task.global_batch)});
  if (task.tuning != Tuning::full) add({"tuning", name_of(task.tuning)});
  if (task.stack != Choices().stack) add({"stack", name_of(task.stack)});
  for (const GivenFlag& flag : request.shared_flags) {
    const bool is_for_adapters =
        flag.name.starts_with("lora-") && task.tuning == Tuning::full && request.tunings.size() > 1;
    const bool is_for_rentals = machine.server && is_among(flag.name, "nodes host-ram gpu-memory link network");
    if (!is_for_adapters && !is_for_rentals) add(flag);
  }
  if (machine.server) std::ranges::for_each(request.servers[*machine.server].flags, add);
  return words;
}

Question resolve(const Words& words) { return resolve_question(parse_flags(words).value_or(Flags{})); }

struct Resolved {
  Question question;
  std::string refusal;  // If this is set, the question is for another stack.
};

// A job that only some stacks refuse gets an answer. A job that every stack refuses is bad input.
Resolved resolve_on_any_stack(Words words, Stack stack) {
  // Between them these take every valid job, and the first takes the most.
  constexpr std::array kWidestStacks = {Stack::hf, Stack::native};
  try {
    Question question = resolve(words);
    // `plan` turns to another stack by itself for a traced model.
    std::string refusal =
        question.choices.stack == stack
            ? ""
            : fmt::format("the {} stack cannot train this model, which is only traced", name_of(stack));
    return {std::move(question), std::move(refusal)};
  } catch (const InputError& refusal) {
    const Stack other_stack = kWidestStacks.at(stack == kWidestStacks.front() ? 1 : 0);
    words.insert(words.end(), {"--stack", name_of(other_stack)});
    if (std::ranges::any_of(
            words, [](const std::string& word) { return word.starts_with("--tp") || word.starts_with("--pp"); }))
      words.insert(words.end(), {"--tp", "1", "--pp", "1"});
    try {
      return {resolve(words), refusal.what()};
    } catch (const InputError& other) {
      throw other_stack == kWidestStacks.front() ? other : refusal;
    }
  }
}

// Returns the samples in the data where the default batch follows from them, and otherwise INT64_MAX.
int64_t count_tokens(const Request& request, const Question& question, Task& task) {
  task.tokens = request.tokens.value_or(kDefaultTokens);
  if (request.data_file.empty()) return INT64_MAX;
  const DataSize data = measure_data(question, request.data_file);
  fmt::print(stderr, "{}: {} and {} tokens for {}\n", request.data_file.string(), format_plural(data.samples, "sample"),
             format_count(data.tokens), task.model_name);
  task.tokens = std::ceil(static_cast<double>(data.tokens) * request.epochs.value_or(kDefaultEpochs));
  if (task.seq_len == 0) task.seq_len = data.longest_tokens;
  const bool is_batch_open =
      question.job.workload.global_batch == 0 && !question.choices.micro_batch && !question.choices.grad_accum;
  return is_batch_open ? data.samples : INT64_MAX;
}

// One after another, since a model's files may have to be fetched.
std::vector<Task> list_tasks(const Request& request, const Machine& any_machine) {
  std::vector<Task> tasks;
  for (const std::string& model : request.models) {
    for (const int64_t seq_len : request.seq_lens.empty() ? std::vector<int64_t>{0} : request.seq_lens) {
      Task task{.model_name = model, .seq_len = seq_len, .tuning = request.tunings[0], .stack = request.stacks[0]};
      const Question question = resolve_on_any_stack(plan_words(request, task, any_machine), task.stack).question;
      task.model = question.job.model;
      const int64_t samples = count_tokens(request, question, task);
      for (const Tuning tuning : request.tunings) {
        for (const Stack stack : request.stacks) {
          task.tuning = tuning;
          task.stack = stack;
          const int64_t batch = rules_of(stack).training_defaults.global_batch(samples);
          task.global_batch = batch < kDefaultGlobalBatch ? std::optional(batch) : std::nullopt;
          tasks.push_back(task);
        }
      }
    }
  }
  return tasks;
}

// `plan`'s answer without its advice, which takes many times as long as the search.
Answer search(const Job& job, const Choices& choices) {
  const std::optional<Prediction> fastest = find_fastest(job, choices);
  Answer answer{.job = job, .prediction = fastest ? *fastest : find_leanest(job, choices), .was_searched = true};
  const Strategy& strategy = answer.prediction.strategy;
  answer.waits = critical_path(lower(job, strategy), job.cluster);
  answer.trainable_parameters = trainable_parameter_count(job, strategy);
  answer.packages = packages_for(job, strategy);
  answer.findings = diagnose(job, answer.prediction, {});
  return answer;
}

std::string problem_of(const Answer& answer) {
  if (answer.prediction.verdict == Verdict::invalid) return answer.findings.front().message;
  Words shortfalls;
  if (const int64_t spare = gpu_spare_bytes(answer); spare < 0)
    shortfalls.push_back(fmt::format("each GPU is {} short", format_gib(-spare)));
  if (const int64_t spare = host_spare_bytes(answer).value_or(0); spare < 0)
    shortfalls.push_back(fmt::format("the host's RAM is {} short", format_gib(-spare)));
  return fmt::format("With the leanest plan, {}.", join(shortfalls, " and "));
}

RunEstimate estimate_run(const Answer& answer, const Task& task, const Machine& machine) {
  const Range speed = tokens_per_second(answer.job, answer.prediction);
  const Range seconds{task.tokens / speed.expected, task.tokens / speed.high, task.tokens / speed.low};
  RunEstimate run{.tokens_per_second = speed,
                  .seconds = seconds,
                  .gpu_hours = seconds.times(static_cast<double>(machine.gpus) / kHourSeconds),
                  .checkpoint_bytes = checkpoint_bytes(answer),
                  .is_measured = speed_error(answer.job, answer.prediction.strategy).is_measured};
  if (machine.cost_per_hour) run.cost = seconds.times(*machine.cost_per_hour / kHourSeconds);
  return run;
}

Cell compute_cell(const Grid& grid, size_t index) {
  Cell cell{.machine = index % grid.machines.size(), .command = "headroom"};
  const Task& task = grid.tasks[index / grid.machines.size()];
  const Machine& machine = grid.machines[cell.machine];
  const Words words = plan_words(grid.request, task, machine);
  for (const std::string& word : words) cell.command.append(" ").append(shell_quote(word));

  auto [question, refusal] = resolve_on_any_stack(words, task.stack);
  cell.problem = std::move(refusal);
  cell.capable_stack = question.choices.stack;
  if (!cell.problem.empty()) return cell;
  question.job.model = task.model;
  complete_workload(question, /*searches=*/true);
  const Answer& answer = cell.answer.emplace(search(question.job, question.choices));
  if (answer.prediction.can_run()) {
    cell.run = estimate_run(answer, task, machine);
  } else {
    cell.problem = problem_of(answer);
  }
  return cell;
}

// Cells are taken in order and every one taken is finished, so the first error is the same on any number of cores.
void compute_cells(Grid& grid) {
  const auto total = std::ssize(grid.cells);
  std::mutex progress_mutex;
  ProgressLine progress;
  int64_t done = 0;
  for_each_in_parallel(grid.cells.size(), [&](size_t index) {
    grid.cells[index] = compute_cell(grid, index);
    const std::scoped_lock lock(progress_mutex);
    if (++done == total || progress.is_due()) progress.show(done, total, fmt::format("{}/{} set-ups", done, total));
  });
}

}  // namespace

Grid compute_grid(Request request) {
  Grid grid{.request = std::move(request)};
  const Request& asked = grid.request;
  grid.machines = list_machines(asked);
  const size_t cells = grid.machines.size() * asked.models.size() * std::max<size_t>(1, asked.seq_lens.size()) *
                       asked.tunings.size() * asked.stacks.size();
  if (cells > kMostCells)
    throw InputError(fmt::format("the lists make {} set-ups, and a report takes at most {}", cells, kMostCells));
  try {
    grid.tasks = list_tasks(asked, grid.machines.front());
    grid.cells.resize(cells);
    compute_cells(grid);
  } catch (const InputError& error) {
    // `plan` names a flag, where the user may have written a key.
    const std::string message = error.what();
    const auto place = asked.places.find(message.substr(0, message.find(':')));
    if (place == asked.places.end()) throw;
    throw InputError(place->second + message.substr(place->first.size()));
  }
  return grid;
}

int64_t gpu_spare_bytes(const Answer& answer) {
  return answer.job.cluster.gpu.capacity_bytes - answer.prediction.gpu.peak_used_bytes();
}

std::optional<int64_t> host_spare_bytes(const Answer& answer) {
  const std::optional<int64_t>& ram_bytes = answer.job.cluster.host_ram_bytes;
  return ram_bytes ? std::optional(*ram_bytes - answer.prediction.host.peak_bytes) : std::nullopt;
}

}  // namespace headroom::report
