#include "planner/schedule/verifier.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/topological_sort.hpp>
#include <optional>
#include <tuple>

#include "planner/schedule/pipeline.h"

namespace headroom {
namespace {

// The first round of a section, the second, and one that has full rounds behind it.
constexpr int64_t kRoundsChecked = 3;

using Graph = boost::adjacency_list<boost::vecS, boost::vecS, boost::directedS>;

// This vector clock counts, for each lane, the issued steps that are known to have finished.
using Clock = EnumMap<Lane, size_t>;

struct IssuedSteps {
  std::vector<StepId> ids;
  std::vector<Clock> clocks;
};

[[noreturn]] void reject(const char* program, StepId id, const Step& step, const std::string& fault) {
  throw ScheduleError(fmt::format("{} program, step {} ({} on the {} lane): {}", program, id, name_of(step.action),
                                  name_of(step.lane), fault));
}

// An edge runs from each step to the ones that it follows.
Graph build_graph(const char* name, const Program& program, const std::vector<StepId>& ids) {
  Graph graph(ids.size());
  std::vector<std::optional<size_t>> latest_run(program.steps.size());
  EnumMap<Lane, std::optional<size_t>> lane_tail;
  for (size_t index = 0; index < ids.size(); ++index) {
    const StepId id = ids[index];
    const Step& step = program.steps[id];
    const auto carries_over = [&](StepId other) {
      return std::ranges::any_of(program.sections, [&](const Section& section) {
        return section.repeats > 1 && section.first <= id && other < section.end;
      });
    };
    if (const auto previous = lane_tail[step.lane]) boost::add_edge(index, *previous, graph);
    for (const StepId other : step.after) {
      if (other >= id && !carries_over(other))
        reject(name, id, step, fmt::format("waits for step {}, which is issued after it", other));
      if (const auto run = latest_run[other]) boost::add_edge(index, *run, graph);
    }
    latest_run[id] = index;
    lane_tail[step.lane] = index;
  }
  return graph;
}

IssuedSteps issue(const char* name, const Program& program) {
  IssuedSteps issued;
  program.for_each_step(kRoundsChecked, [&](StepId id, const Step& /*step*/) { issued.ids.push_back(id); });
  const Graph graph = build_graph(name, program, issued.ids);
  std::vector<size_t> order;
  boost::topological_sort(graph, std::back_inserter(order));

  issued.clocks.resize(issued.ids.size());
  for (const size_t index : order) {
    Clock& clock = issued.clocks[index];
    for (const size_t earlier : boost::make_iterator_range(boost::adjacent_vertices(index, graph))) {
      for (const Lane lane : all_of<Lane>()) clock[lane] = std::max(clock[lane], issued.clocks[earlier][lane]);
    }
    clock[program.steps[issued.ids[index]].lane] = index + 1;
  }
  return issued;
}

bool can_reach(Lane lane, const Use& use, Place place) {
  if (use.role == Role::readings) return place == Place::host;  // read by the lane's own thread, not by a kernel
  const bool is_source = use.role == Role::source;
  switch (lane) {
    case Lane::to_device:
      return place == (is_source ? Place::pinned : Place::device);
    case Lane::to_host:
      return place == (is_source ? Place::device : Place::pinned);
    case Lane::host:
      return place != Place::device && place != Place::drive;
    case Lane::drive:
      return place != Place::device;
    case Lane::compute:
    case Lane::network:
      break;
  }
  return place == Place::device;
}

// Follows each buffer's life through one rank's programs.
class LifeChecker {
 public:
  explicit LifeChecker(const RankSchedule& rank) : rank_(rank), buffers_(rank.buffers), lives_(rank.instance_count()) {}

  void check(const char* name, const Program& program) {
    const IssuedSteps issued = issue(name, program);
    for (Life& life : lives_) life = {.state = life.state};
    FrameCursor frames(rank_.frames);
    for (size_t index = 0; index < issued.ids.size(); ++index) {
      const Step& step = program.steps[issued.ids[index]];
      frame_ = frames.enter(step);
      const std::string fault = advance(step, issued.clocks[index]);
      if (!fault.empty()) reject(name, issued.ids[index], step, fault);
    }
    for (size_t place = 0; place < lives_.size(); ++place) {
      const size_t id = place % buffers_.size();
      if (!buffers_[id].is_persistent && lives_[place].state != State::absent) {
        throw ScheduleError(fmt::format("{} program: buffer {} is never freed", name, id));
      }
    }
  }

 private:
  enum class State : uint8_t { absent, undefined, written };

  struct Life {
    State state = State::absent;
    Clock writes;  // It has the latest write on each lane.
    Clock reads;
  };

  Life& life_of(BufferId id) { return lives_[rank_.instance_of(id, frame_)]; }

  // Returns the fault, if there is one.
  std::string advance(const Step& step, const Clock& now) {
    const bool may_stall_compute =
        step.lane == Lane::compute && (step.axis == MeshAxis::tensor || step.action == Action::send_recv);
    if (step.communicates() && step.lane != Lane::network && !may_stall_compute)
      return "a collective must be on the network lane";
    const auto is_readings = [](const Use& use) { return use.role == Role::readings; };
    if (step.guard != Guard::always && std::ranges::none_of(step.uses, is_readings))
      return "is guarded, but uses no readings";
    if (step.lane != Lane::compute &&
        !(step.makes.empty() && step.frees.empty() && step.scratch.temporary_bytes.empty())) {
      return "only the compute lane may allocate or free";
    }
    for (const Use& use : step.uses) {
      if (const char* fault = touch(step.lane, use, now)) return fmt::format("buffer {} {}", use.buffer, fault);
    }
    for (const BufferId id : step.makes) {
      if (life_of(id).state != State::absent) return fmt::format("buffer {} is made twice", id);
      life_of(id).state = buffers_[id].is_persistent ? State::undefined : State::written;
      life_of(id).writes[step.lane] = now[step.lane];
    }
    for (const BufferId id : step.frees) {
      if (life_of(id).state == State::absent || buffers_[id].is_persistent)
        return fmt::format("buffer {} cannot be freed", id);
      life_of(id).state = State::absent;
    }
    return "";
  }

  const char* touch(Lane lane, const Use& use, const Clock& now) {
    const Buffer& buffer = buffers_[use.buffer];
    Life& life = life_of(use.buffer);
    const auto has_finished = [&now](const Clock& accesses) {
      return std::ranges::equal(accesses.values, now.values, std::less_equal());
    };
    if (life.state == State::absent) return "is used before it is made or after it is freed";
    if (!buffer.is_persistent && lane != Lane::compute) return "leaves the compute lane, but is not persistent";
    if (use.access != Access::release && !can_reach(lane, use, buffer.place))
      return "is in a place that this lane cannot reach";
    if (use.rows == Rows::whole && buffer.rows != Rows::whole) return "does not hold all rows";
    if (life.state == State::undefined && (use.access == Access::read || use.access == Access::update)) {
      return "is read before it is written or after it is released";
    }
    if (!has_finished(life.writes)) return "may still be being written on another lane";
    if (use.access == Access::read) {
      life.reads[lane] = now[lane];
      return nullptr;
    }
    if (!has_finished(life.reads)) return "may still be being read on another lane";
    life.writes[lane] = now[lane];
    life.state = use.access == Access::release ? State::undefined : State::written;
    return nullptr;
  }

  const RankSchedule& rank_;
  const std::vector<Buffer>& buffers_;
  std::vector<Life> lives_;
  size_t frame_ = 0;
};

struct NamedProgram {
  const char* name;
  const Program RankSchedule::* member;
};
constexpr std::array<NamedProgram, 6> kPrograms = {{{"load", &RankSchedule::load},
                                                    {"step", &RankSchedule::step},
                                                    {"evaluate", &RankSchedule::evaluate},
                                                    {"save", &RankSchedule::save},
                                                    {"checkpoint", &RankSchedule::checkpoint},
                                                    {"restore", &RankSchedule::restore}}};

// A stage's own ranks run one program, so only what crosses stages can differ. A send is taken to wait for its
// receiver.
void check_stages_meet(const Schedule& schedule, const NamedProgram& named) {
  const auto step_at = [&](const StageStep& at) -> const Step& {
    return (schedule.stages[at.stage].*named.member).steps[at.step];
  };
  const auto check_match = [&](std::span<const StageStep> together) {
    const Step& first = step_at(together.front());
    for (const StageStep& at : together.subspan(1)) {
      const Step& step = step_at(at);
      const bool transfers_match = step.action != Action::send_recv ||
                                   (first.uses.size() == step.makes.size() && first.makes.size() == step.uses.size());
      if (transfers_match && std::tie(first.guard, first.cost.link_bytes) == std::tie(step.guard, step.cost.link_bytes))
        continue;
      reject(named.name, at.step, step,
             fmt::format("stages {} and {} could deadlock, since one does not send what the other awaits",
                         together.front().stage, at.stage));
    }
  };
  const std::vector<StageStep> stuck = play_stages(schedule, named.member, kRoundsChecked, check_match);
  if (!stuck.empty()) {
    reject(
        named.name, stuck.front().step, step_at(stuck.front()),
        fmt::format("stage {} could deadlock, waiting for a stage that never comes to that step", stuck.front().stage));
  }

  const auto rounds_left_out = [&named](const RankSchedule& rank) {
    int64_t rounds = 0;
    for (const Section& section : (rank.*named.member).sections)
      rounds += section.repeats - section.rounds(kRoundsChecked);
    return rounds;
  };
  for (const RankSchedule& rank : schedule.stages) {
    if (rounds_left_out(rank) != rounds_left_out(schedule.stages.front()))
      throw ScheduleError(fmt::format("{} program: stages could deadlock, since some repeat more often", named.name));
  }
}

}  // namespace

void verify(const Schedule& schedule) {
  if (std::ssize(schedule.stages) != schedule.mesh.pipeline) throw ScheduleError("the stages do not cover the mesh");
  for (const NamedProgram& named : kPrograms) check_stages_meet(schedule, named);
  for (const RankSchedule& rank : schedule.stages) {
    LifeChecker checker(rank);
    // An update may follow any program, so it is checked after each.
    for (const auto& [name, member] : kPrograms) {
      checker.check(name, rank.*member);
      checker.check("step", rank.step);
    }
  }
}

}  // namespace headroom
