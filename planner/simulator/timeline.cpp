#include "planner/simulator/timeline.h"

#include <algorithm>
#include <utility>

#include "planner/schedule/pipeline.h"

namespace headroom {
namespace {

constexpr size_t kInterpreter = kCountOf<Lane>;
constexpr size_t kBubble = kInterpreter + 1;
size_t cause_of(Lane lane) { return static_cast<size_t>(lane); }

// A moment. With causes, it also holds what the path that led to it was spent on, which a search has no time for.
template <size_t kCauses>
struct Moment {
  static constexpr bool kHasCauses = kCauses > 0;

  double seconds = 0;
  std::array<double, kCauses> by_cause{};

  void advance([[maybe_unused]] size_t cause, double more_seconds) {
    seconds += more_seconds;
    if constexpr (kCauses > 0) by_cause[cause] += more_seconds;
  }
  void add(const Moment& other, double times) {
    seconds += times * other.seconds;
    if constexpr (kCauses > 0) {
      for (size_t cause = 0; cause < kCauses; ++cause) by_cause[cause] += times * other.by_cause[cause];
    }
  }
  void wait_for(const Moment& other) {
    if (other.seconds > seconds) *this = other;
  }
};

// Plays steps in the order in which they are issued.
template <typename Time>
class Player {
 public:
  Player(const Program& program, const Mesh& mesh, const Cluster& cluster)
      : program_(program),
        mesh_(mesh),
        cluster_(cluster),
        finished_at_(program.steps.size()),
        seconds_by_step_(program.steps.size(), -1) {}

  // Moves the step's lane on to when it could start, if no other stage had to.
  double approach(StepId id) {
    const Step& step = program_.steps[id];
    Time& clock = lane_free_at_[step.lane];
    // The time that other lanes take from the compute lane costs nothing where that lane would have waited anyway.
    if (step.lane == Lane::compute) clock.add(std::exchange(taken_from_compute_, {}), 1);
    for (const StepId other : step.after) clock.wait_for(finished_at_[other]);
    clock.wait_for(issued_at_);
    return clock.seconds;
  }

  Span play(StepId id, double others_ready_seconds = 0) {
    const Step& step = program_.steps[id];
    Time& clock = lane_free_at_[step.lane];
    clock.advance(kBubble, std::max(0.0, others_ready_seconds - approach(id)));
    const double start_seconds = clock.seconds;

    double& seconds = seconds_by_step_[id];
    if (seconds < 0) seconds = seconds_of_step(step, mesh_, cluster_);
    const double network_seconds = Time::kHasCauses ? communication_seconds(step, mesh_, cluster_) : 0;
    for (Time* time : {&clock, &busy_[step.lane]}) {
      time->advance(cause_of(step.lane), seconds - network_seconds);
      time->advance(cause_of(Lane::network), network_seconds);
    }
    taken_from_compute_.advance(cause_of(step.lane), seconds * share_taken_from_compute(step, cluster_));
    // Python runs ahead of the device until it has to read a result.
    issued_at_.advance(kInterpreter, step.cost.interpreter_seconds);
    clock.wait_for(issued_at_);
    if (step.cost.blocks_interpreter) issued_at_ = clock;
    finished_at_[id] = clock;
    return {id, start_seconds, clock.seconds};
  }

  // Plays its first rounds, and returns how long each further one would take.
  Time play_first_rounds(const Section& section) {
    Time last_started_at;
    for (int64_t round = 0; round < std::min(section.repeats, kRoundsPlayed); ++round) {
      last_started_at = end();
      busy_ = {};
      for (StepId id = section.first; id < section.end; ++id) play(id);
    }
    Time last_round = end();
    last_round.add(last_started_at, -1);
    // A lane that is still catching up with the others will set the pace in the end.
    for (const Time& busy : busy_.values) last_round.wait_for(busy);
    return last_round;
  }

  Time play_all() {
    Time total;
    for (const Section& section : program_.sections)
      total.add(play_first_rounds(section), static_cast<double>(std::max<int64_t>(0, section.repeats - kRoundsPlayed)));
    total.add(end(), 1);
    return total;
  }

  Time end() const {
    Time latest = lane_free_at_[Lane::compute];
    latest.add(taken_from_compute_, 1);
    for (const Time& clock : lane_free_at_.values) latest.wait_for(clock);
    return latest;
  }

 private:
  const Program& program_;
  const Mesh& mesh_;
  const Cluster& cluster_;
  std::vector<Time> finished_at_;
  std::vector<double> seconds_by_step_;  // negative until it is first played
  EnumMap<Lane, Time> lane_free_at_;
  EnumMap<Lane, Time> busy_;  // Each lane has worked this long in the current round.
  Time issued_at_;
  Time taken_from_compute_;  // Other lanes have taken this since the compute lane's last step.
};

// A step that crosses stages starts when the last of them is ready.
template <typename Time, typename Observer>
std::vector<Player<Time>> play_together(const Schedule& schedule, const Program RankSchedule::* program,
                                        const Cluster& cluster, int64_t most_repeats, const Observer& observe) {
  std::vector<Player<Time>> players;
  players.reserve(schedule.stages.size());
  for (const RankSchedule& rank : schedule.stages) players.emplace_back(rank.*program, schedule.mesh, cluster);
  play_stages(schedule, program, most_repeats, [&](std::span<const StageStep> together) {
    double ready_seconds = 0;
    for (const auto& [stage, step] : together.subspan(together.size() > 1 ? 0 : 1))
      ready_seconds = std::max(ready_seconds, players[stage].approach(step));
    for (const auto& [stage, step] : together) observe(stage, players[stage].play(step, ready_seconds));
  });
  return players;
}

// Once a pipeline is full, it moves at the pace of its slowest stage.
template <typename Time>
Time pipeline_time(const Schedule& schedule, const Cluster& cluster) {
  std::vector<Player<Time>> players = play_together<Time>(schedule, &RankSchedule::step, cluster, kRoundsPlayed,
                                                          [](size_t /*stage*/, const Span& /*span*/) {});
  Time total;
  for (const Player<Time>& player : players) total.wait_for(player.end());
  Time slowest_round;
  int64_t rounds_left_out = 0;
  for (size_t stage = 0; stage < players.size(); ++stage) {
    for (const Section& section : schedule.stages[stage].step.sections) {
      if (section.rounds(kRoundsPlayed) == section.repeats) continue;
      rounds_left_out = section.repeats - section.rounds(kRoundsPlayed);
      slowest_round.wait_for(players[stage].play_first_rounds(section));
    }
  }
  total.add(slowest_round, static_cast<double>(rounds_left_out));
  return total;
}

template <typename Time>
Time update_time(const Schedule& schedule, const Cluster& cluster) {
  if (schedule.stages.size() > 1) return pipeline_time<Time>(schedule, cluster);
  Time total;
  total.add(Player<Time>(schedule.stages.front().step, schedule.mesh, cluster).play_all(),
            static_cast<double>(schedule.stages_in_turn));
  return total;
}

}  // namespace

std::vector<Span> simulate_timeline(const Schedule& schedule, size_t stage, const Program RankSchedule::* program,
                                    const Cluster& cluster, int64_t most_repeats) {
  std::vector<Span> spans;
  play_together<Moment<0>>(schedule, program, cluster, most_repeats, [&](size_t played, const Span& span) {
    if (played == stage) spans.push_back(span);
  });
  return spans;
}

double simulate_step_seconds(const Schedule& schedule, const Cluster& cluster) {
  return update_time<Moment<0>>(schedule, cluster).seconds;
}

CriticalPath critical_path(const Schedule& schedule, const Cluster& cluster) {
  auto time = update_time<Moment<kBubble + 1>>(schedule, cluster);
  // Where the path changed lanes between two rounds, their difference can be negative for one cause.
  double total_seconds = 0;
  for (double& seconds : time.by_cause) total_seconds += seconds = std::max(0.0, seconds);
  const double scale = total_seconds > 0 ? time.seconds / total_seconds : 0;
  CriticalPath path{.interpreter_seconds = scale * time.by_cause[kInterpreter],
                    .bubble_seconds = scale * time.by_cause[kBubble]};
  for (const Lane lane : all_of<Lane>()) path.lane_seconds[lane] = scale * time.by_cause[cause_of(lane)];
  return path;
}

}  // namespace headroom
