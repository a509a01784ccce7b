#include "planner/schedule/pipeline.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace headroom {
namespace {

std::vector<size_t> parties_to(const Step& step, size_t stages) {
  if (step.action == Action::send_recv) return {step.boundary, size_t{step.boundary} + 1};
  if (step.axis == MeshAxis::ends) return {0, stages - 1};
  std::vector<size_t> all(stages);
  std::iota(all.begin(), all.end(), size_t{0});
  return all;
}

}  // namespace

std::vector<Round> one_forward_one_backward(int64_t stage, int64_t stages, int64_t micro_batches) {
  const int64_t ahead = std::min(stages - 1 - stage, micro_batches);
  const Turn backward_in_turn{.is_backward = true, .sends_first = true};
  std::vector<Round> rounds = {{{{.sends_last = true}}, ahead, ahead}};
  if (micro_batches > ahead) {
    rounds.push_back({{Turn()}});
    rounds.push_back({{backward_in_turn, {.sends_first = true}}, micro_batches - ahead - 1, stage});
    rounds.push_back({{{.is_backward = true, .sends_first = true, .sends_last = true}}});
  }
  const Turn backward_alone{.is_backward = true, .sends_last = true};
  rounds.push_back({{backward_alone}, ahead - 1, ahead - 1});
  rounds.push_back({{backward_alone}, std::min<int64_t>(1, ahead)});
  std::erase_if(rounds, [](const Round& round) { return round.repeats <= 0; });
  rounds.back().turns.back().is_final = true;
  return rounds;
}

std::vector<StageStep> play_stages(const Schedule& schedule, const Program RankSchedule::* program,
                                   int64_t most_repeats, const std::function<void(std::span<const StageStep>)>& play) {
  const size_t stages = schedule.stages.size();
  std::vector<std::vector<StepId>> left(stages);  // Each stage's next step is last in its list.
  for (size_t stage = 0; stage < stages; ++stage) {
    (schedule.stages[stage].*program).for_each_step(most_repeats, [&](StepId id, const Step& /*step*/) {
      left[stage].push_back(id);
    });
    std::ranges::reverse(left[stage]);
  }
  const auto next_of = [&](size_t stage) -> const Step& {
    return (schedule.stages[stage].*program).steps[left[stage].back()];
  };

  std::vector<StageStep> together;
  const auto advance = [&](size_t stage) {
    if (left[stage].empty()) return false;
    const Step& step = next_of(stage);
    together = {{stage, left[stage].back()}};
    if (step.crosses_stages()) {
      together.clear();
      for (const size_t party : parties_to(step, stages)) {
        if (party >= stages || left[party].empty()) return false;
        const Step& other = next_of(party);
        if (other.action != step.action || other.axis != step.axis || other.boundary != step.boundary) return false;
        together.push_back({party, left[party].back()});
      }
      if (std::ranges::count(together, stage, &StageStep::stage) == 0) return false;
    }
    play(together);
    for (const StageStep& played : together) left[played.stage].pop_back();
    return true;
  };
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (size_t stage = 0; stage < stages; ++stage) {
      while (advance(stage)) has_moved = true;
    }
  }

  std::vector<StageStep> stuck;
  for (size_t stage = 0; stage < stages; ++stage) {
    if (!left[stage].empty()) stuck.push_back({stage, left[stage].back()});
  }
  return stuck;
}

}  // namespace headroom
