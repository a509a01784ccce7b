#include "planner/search/search.h"

#include <algorithm>
#include <numeric>

#include "support/units.h"

namespace headroom {

int64_t largest_where(int64_t least, int64_t most, const std::function<bool(int64_t)>& holds) {
  int64_t good = least - 1;
  int64_t bad = most + 1;
  while (bad - good > 1) {
    const int64_t value = bad > most ? std::clamp(2 * good, least, most) : std::midpoint(good, bad);
    (holds(value) ? good : bad) = value;
  }
  return good;
}

int64_t roomier_bytes(const Prediction& prediction) {
  const int64_t bytes = prediction.gpu.peak_allocated_bytes;
  return prediction.gpu.overhead_bytes + bytes - (bytes / 5);
}

std::vector<int64_t> micro_batch_options(const Job& job, const Degrees& degrees) {
  const int64_t samples = samples_per_rank(job, degrees);
  std::vector<int64_t> options;
  for (int64_t steps = samples; steps > 0; steps = ceil_div(samples, options.back()) - 1) {
    const int64_t micro_batch = ceil_div(samples, steps);
    if (micro_batch * job.workload.seq_len > kMostMicroBatchTokens) break;
    options.push_back(micro_batch);
  }
  return options;
}

std::optional<Prediction> find_fastest(const Job& job, const Choices& choices) {
  return rules_of(choices.stack).search.fastest(job, choices);
}

Ranking rank_plans(const Job& job, const Choices& choices) { return rules_of(choices.stack).search.rank(job, choices); }

int64_t longest_sequence_that_fits(Job job, const Choices& choices) {
  constexpr int64_t kUnitTokens = 64;
  const int64_t given_tokens = job.workload.seq_len;
  const auto fits = [&](int64_t tokens) {
    job.workload.seq_len = tokens;
    const std::optional<Prediction> fastest = find_fastest(job, choices);
    return fastest && fastest->verdict == Verdict::fits;
  };
  if (rules_of(choices.stack).search.is_quick)
    return kUnitTokens *
           largest_where(1, (given_tokens - 1) / kUnitTokens, [&](int64_t units) { return fits(units * kUnitTokens); });
  for (int64_t tokens = given_tokens / 2; tokens >= kUnitTokens; tokens /= 2) {
    if (fits(tokens)) return tokens;
  }
  return 0;
}

Prediction find_leanest(const Job& job, const Choices& choices) {
  return rules_of(choices.stack).search.leanest(job, choices);
}

}  // namespace headroom
