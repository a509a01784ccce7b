#include "planner/advice/ways_out.h"

#include <fmt/format.h>

#include <bit>
#include <utility>

#include "planner/advice/changes.h"
#include "planner/search/search.h"
#include "support/parallel.h"
#include "support/units.h"

namespace headroom {
namespace {

// Bounds leave out fragmentation, so the size that really fits may be a little past the first that they allow.
constexpr int64_t kMostSizesPastTheBound = 63;

using Offer = std::optional<Change>;

class WaysOut {
 public:
  WaysOut(const Job& job, const Prediction& current, const Choices& choices)
      : job_(job),
        now_(current.strategy),
        freed_(with_given({.stack = now_.stack,
                           .tuning = now_.tuning,
                           .optimizer = now_.optimizer,
                           .objective = choices.objective,
                           .settings = choices.settings},
                          Choices{.precision = now_.precision,
                                  .loss_chunk_tokens = choices.loss_chunk_tokens,
                                  .lora = choices.lora,
                                  .kernels = choices.kernels,
                                  .host_gradient_dtype = choices.host_gradient_dtype})),
        is_precise_(rules_of(now_.stack).search.bounds_are_tight) {}

  Offer same_job() const { return offer(job_, find_fastest(job_, freed_), {}); }

  // The searches share nothing, so they run side by side.
  std::vector<Change> other_jobs() const {
    constexpr std::array kSearches = {&WaysOut::more_ram,   &WaysOut::more_gpus, &WaysOut::shorter_sequence,
                                      &WaysOut::adapters,   &WaysOut::lomo,      &WaysOut::one_micro_batch,
                                      &WaysOut::adamw_8bit, &WaysOut::drive};
    std::vector<Offer> offers(kSearches.size());
    for_each_in_parallel(offers.size(), [&](size_t index) { offers[index] = (this->*kSearches.at(index))(); });
    if (is_precise_ && !offers[0] && !offers[1]) offers.push_back(larger_device());
    std::vector<Change> changes;
    for (const Offer& each : offers) {
      if (each) changes.push_back(*each);
    }
    return changes;
  }

 private:
  Offer offer(const Job& job, const std::optional<Prediction>& plan, std::vector<std::string> flags) const {
    if (!plan) return std::nullopt;
    Change change = change_to(job, now_, *plan, std::move(flags), /*is_for_a_search=*/true);
    change.changes_the_result = change.changes_the_result || job.workload.seq_len != job_.workload.seq_len ||
                                job.workload.global_batch != job_.workload.global_batch;
    return change;
  }

  // Returns the first size from `least` on at which a plan fits, with that plan. Bounds say where to start.
  std::pair<int64_t, std::optional<Prediction>> smallest_size(int64_t least, int64_t most,
                                                              const std::function<Job(int64_t)>& of_size) const {
    const int64_t start = first_where(least, most, [&](int64_t size) { return may_fit(of_size(size), freed_); });
    std::optional<Prediction> found;
    const int64_t size = first_where(start, std::min(most, start + kMostSizesPastTheBound), [&](int64_t tried) {
      const std::optional<Prediction> plan = find_any_fit(of_size(tried), freed_);
      if (plan) found = plan;
      return plan.has_value();
    });
    return {size, found};
  }

  Offer more_ram() const {
    if (!job_.cluster.host_ram_bytes) return std::nullopt;
    const auto with_ram = [this](std::optional<int64_t> bytes) {
      Job roomier = job_;
      roomier.cluster.host_ram_bytes = bytes;
      return roomier;
    };
    std::optional<Prediction> plan = may_fit(with_ram({}), freed_) ? find_any_fit(with_ram({}), freed_) : std::nullopt;
    if (!plan) return std::nullopt;
    // With a tenth to spare that plan is not tight. A slower one may need less.
    int64_t gib = ceil_div(plan->host.peak_bytes + (plan->host.peak_bytes / 10), kGiB);
    // Each size that is tried costs a search, so they lie up to a thirty-second of that need apart.
    const auto step_gib = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(1, gib / 32))));
    const auto of_size = [&](int64_t steps) { return with_ram(steps * step_gib * kGiB); };
    const auto [steps, leaner] =
        is_precise_ ? smallest_size(1, gib / step_gib, of_size) : std::pair(gib, std::optional<Prediction>());
    if (leaner) gib = steps * step_gib;
    const Job roomier = with_ram(gib * kGiB);
    plan = leaner ? leaner : predict(roomier, plan->strategy);
    return plan->can_run() ? offer(roomier, plan, {fmt::format("--host-ram {}GiB", gib)}) : std::nullopt;
  }

  Offer more_gpus() const {
    const Cluster& cluster = job_.cluster;
    const int64_t per_node = cluster.nodes > 1 ? cluster.gpus_per_node() : std::max(cluster.gpus, kUsualGpusPerNode);
    // The first node is filled, and then whole nodes are added: one by one where the bounds are tight, or else
    // doubling.
    std::vector<int64_t> counts;
    for (int64_t gpus = cluster.gpus; true;) {
      const int64_t more = is_precise_ ? (gpus < per_node ? 1 : per_node) : gpus;
      gpus = gpus < per_node ? std::min(gpus + more, per_node) : gpus + more;
      if (gpus <= cluster.gpus || gpus > (cluster.is_cpu() ? per_node : kMostGpus) ||
          (!counts.empty() && gpus == counts.back()))
        break;
      counts.push_back(gpus);
    }
    const auto of_size = [&](int64_t size) {
      Job larger = job_;
      larger.cluster.gpus = counts[static_cast<size_t>(size)];
      larger.cluster.nodes = ceil_div(larger.cluster.gpus, per_node);
      larger.workload.global_batch = std::max(job_.workload.global_batch, larger.cluster.gpus);
      return larger;
    };
    const auto [size, plan] = smallest_size(0, std::ssize(counts) - 1, of_size);
    if (!plan) return std::nullopt;
    const Job larger = of_size(size);
    std::vector<std::string> flags = {fmt::format("--gpus {}", larger.cluster.gpus)};
    if (larger.cluster.nodes > 1) flags.push_back(fmt::format("--nodes {}", larger.cluster.nodes));
    flags.push_back(fmt::format("--global-batch {}", larger.workload.global_batch));
    return offer(larger, plan, flags);
  }

  Offer shorter_sequence() const {
    Job shorter = job_;
    const std::optional<Prediction> plan = shorten_until_it_fits(shorter, freed_);
    return offer(shorter, plan, {fmt::format("--seq-len {}", shorter.workload.seq_len)});
  }

  Offer with_choices(const Choices& choices) const {
    return may_fit(job_, choices) ? offer(job_, find_any_fit(job_, choices), {}) : std::nullopt;
  }

  // QLoRA is offered where LoRA is not enough. The emulated stacks have remedies of their own for it.
  Offer adapters() const {
    if (now_.tuning == Tuning::qlora || job_.model->is_approximate || !traits_of(now_.stack).has_lora)
      return std::nullopt;
    Choices adapted = freed_;
    adapted.tuning = Tuning::lora;
    Offer lora = now_.tuning == Tuning::full ? with_choices(adapted) : std::nullopt;
    adapted.tuning = Tuning::qlora;
    return lora || !traits_of(now_.stack).is_executed ? lora : with_choices(adapted);
  }

  Offer adamw_8bit() const {
    if (!traits_of(now_.stack).is_executed || now_.optimizer != Optimizer::adamw) return std::nullopt;
    Choices coded = freed_;
    coded.optimizer = Optimizer::adamw_8bit;
    return with_choices(coded);
  }

  // One search with every layer there says whether a drive would do, and how large it must be at most.
  Offer drive() const {
    if (!traits_of(now_.stack).is_executed || !job_.cluster.host_ram_bytes || job_.cluster.drive) return std::nullopt;
    Job larger = job_;
    larger.cluster.drive = {INT64_MAX, kUsualDriveBytesPerSecond};
    Choices paged = freed_;
    paged.drive_layers = job_.model->layers;
    const std::optional<Prediction> plan = may_fit(larger, paged) ? find_any_fit(larger, paged) : std::nullopt;
    if (!plan) return std::nullopt;
    return offer(larger, plan,
                 {fmt::format("--offload-drive {}GiB", ceil_div(drive_need_bytes(larger, plan->strategy), kGiB))});
  }

  // With no accumulation, the batch is whatever fits at once.
  Offer lomo() const {
    if (!traits_of(now_.stack).has_lomo_without_accumulation ||
        (now_.tuning != Tuning::full && !forbids_accumulation(freed_)))
      return std::nullopt;
    Choices fused = freed_;
    if (std::exchange(fused.optimizer, Optimizer::lomo) != Optimizer::lomo) fused.precision.reset();
    return largest_batch(fused);
  }

  // Without clipping, an update of one micro-batch spares the host its total of the gradients.
  Offer one_micro_batch() const {
    if (!now_.updates_in_backward || now_.grad_accum == 1 || !job_.cluster.host_ram_bytes) return std::nullopt;
    Choices single = freed_;
    single.grad_accum = 1;
    return largest_batch(single);
  }

  Offer largest_batch(const Choices& choices) const {
    const auto with_samples = [this](int64_t per_gpu) {
      Job smaller = job_;
      smaller.workload.global_batch = std::min(job_.workload.global_batch, per_gpu * job_.cluster.gpus);
      return smaller;
    };
    const int64_t most =
        largest_where(1, std::min(samples_per_rank(job_, {}), kMostMicroBatchTokens / job_.workload.seq_len),
                      [&](int64_t per_gpu) { return may_fit(with_samples(per_gpu), choices); });
    std::optional<Prediction> found;
    const int64_t fewer = first_where(0, most - 1, [&](int64_t steps) {
      const std::optional<Prediction> plan = find_any_fit(with_samples(most - steps), choices);
      if (plan) found = plan;
      return plan.has_value();
    });
    const Job smaller = with_samples(most - fewer);
    return offer(smaller, found, {fmt::format("--global-batch {}", smaller.workload.global_batch)});
  }

  Offer larger_device() const {
    Job bigger = job_;
    bigger.cluster.gpu.capacity_bytes = 1;
    bigger.cluster.host_ram_bytes.reset();
    const int64_t need_bytes =
        find_leanest(bigger, freed_).gpu.peak_used_bytes() + job_.cluster.margin_bytes.value_or(0);
    bigger.cluster.gpu.capacity_bytes = round_up(need_bytes + (need_bytes / 10), kMiB);
    bigger.cluster.host_ram_bytes = job_.cluster.host_ram_bytes;
    if (bigger.cluster.gpu.capacity_bytes > largest_card_bytes(job_.cluster)) return std::nullopt;
    return offer(bigger, find_any_fit(bigger, freed_),
                 {fmt::format("--gpu-memory {}MiB", bigger.cluster.gpu.capacity_bytes / kMiB)});
  }

  const Job& job_;
  const Strategy& now_;
  const Choices freed_;
  const bool is_precise_;
};

}  // namespace

std::optional<Change> searched_change(const Job& job, const Prediction& current, const Choices& choices) {
  return WaysOut(job, current, choices).same_job();
}

std::vector<Change> changes_to_the_job(const Job& job, const Prediction& current, const Choices& choices) {
  return WaysOut(job, current, choices).other_jobs();
}

}  // namespace headroom
