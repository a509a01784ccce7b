#include "planner/schedule/program_builder.h"

#include <algorithm>
#include <optional>

namespace headroom {

Step& ProgramBuilder::add(Action action, Lane lane, std::initializer_list<Use> uses, size_t group) {
  Step& step = program_.steps.emplace_back();
  step.action = action;
  step.lane = lane;
  step.phase = phase_;
  step.group = group;
  step.uses = uses;
  return step;
}

BufferId ProgramBuilder::make(Step& step, int64_t bytes, MemoryKind kind) {
  const BufferId id = next_buffer_++;
  if (id == buffers_.size()) buffers_.push_back({.bytes = bytes, .kind = kind});
  step.makes.push_back(id);
  return id;
}

void ProgramBuilder::prefetch_last_step() {
  std::vector<Step>& steps = program_.steps;
  Step& read = steps.back();
  const auto must_precede = [&](const Step& step) {
    return std::ranges::any_of(step.uses, [&](const Use& use) {
      return std::ranges::count(read.uses, use.buffer, &Use::buffer) > 0 ||
             (use.access == Access::read && buffers_[use.buffer].place == Place::drive);
    });
  };
  const auto first = std::next(steps.begin(), program_.sections.empty() ? 0 : program_.sections.back().end);
  auto place = std::prev(steps.end());
  while (place != first && !must_precede(*std::prev(place))) --place;
  read.phase = place->phase;
  std::rotate(place, std::prev(steps.end()), steps.end());
}

void ProgramBuilder::end_section(int64_t repeats, int64_t uncut_repeats) {
  const StepId first = program_.sections.empty() ? 0 : program_.sections.back().end;
  const auto end = static_cast<StepId>(program_.steps.size());
  if (end > first) program_.sections.push_back({first, end, repeats, uncut_repeats});
}

Program ProgramBuilder::finish() && {
  end_section(1);
  free_after_last_use();
  order_lanes();
  return std::move(program_);
}

// A pass begins where a batch is read. What a backward pass of its own uses is freed there, and not going forward.
void ProgramBuilder::free_after_last_use() {
  struct Life {
    uint32_t freeing_pass = 0;
    bool reaches_backward = false;
  };
  if (buffers_.empty() || buffers_.back().is_persistent) return;
  std::vector<Life> lives(buffers_.size());
  uint32_t pass = 0;
  for (auto last = program_.steps.rbegin(); last != program_.steps.rend();) {
    auto end = std::find_if(last, program_.steps.rend(), [](const Step& step) {
      return step.action == Action::read_batch || step.action == Action::reread_batch;
    });
    const bool is_backward = end != program_.steps.rend() && end->action == Action::reread_batch;
    if (end != program_.steps.rend()) ++end;
    for (++pass; last != end; ++last) {
      const auto free_here = [&](BufferId id) {
        Life& life = lives[id];
        if (buffers_[id].is_persistent || life.freeing_pass == pass || (life.reaches_backward && !is_backward)) return;
        life = {pass, is_backward};
        last->frees.push_back(id);
      };
      for (const Use& use : last->uses) free_here(use.buffer);
      for (const BufferId id : last->makes) free_here(id);
    }
  }
}

void ProgramBuilder::order_lanes() {
  struct History {
    std::optional<StepId> writer;
    EnumMap<Lane, std::optional<StepId>> readers;  // These steps have read it since it was last written.
  };
  // Persistent buffers are declared before any other.
  const auto persistent = std::ranges::find_if_not(buffers_, &Buffer::is_persistent) - buffers_.begin();
  std::vector<History> histories(static_cast<size_t>(persistent));

  // A second round finds the waits that carry over from one round to the next.
  program_.for_each_step(2, [&](StepId id, const Step& step) {
    const auto wait_for = [&](std::optional<StepId> other) {
      if (!other || program_.steps[*other].lane == step.lane) return;
      auto& after = program_.steps[id].after;
      if (std::ranges::find(after, *other) == after.end()) after.push_back(*other);
    };
    for (const BufferId made : step.makes) {
      if (made < histories.size()) histories[made].writer = id;
    }
    for (const Use& use : step.uses) {
      if (use.buffer >= histories.size()) continue;
      History& history = histories[use.buffer];
      wait_for(history.writer);
      if (use.access == Access::read) {
        history.readers[step.lane] = id;
      } else {
        std::ranges::for_each(history.readers.values, wait_for);
        history = {.writer = id};
      }
    }
  });
}

}  // namespace headroom
