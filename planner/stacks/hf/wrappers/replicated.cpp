// The whole model on each GPU: one GPU, DataParallel seen from its first GPU, or DistributedDataParallel.
#include "planner/stacks/emulation/ops.h"
#include "planner/stacks/hf/model_files.h"
#include "planner/stacks/hf/optimizers.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

// torch/csrc/distributed/c10d/reducer.hpp, and broadcast_bucket_size in torch/nn/parallel/distributed.py.
constexpr int64_t kFirstBucketBytes = kMiB;
constexpr int64_t kBucketBytes = 25 * kMiB;
constexpr int64_t kBroadcastBytes = 250 * kMiB;

class Replicated final : public Wrapper {
 public:
  explicit Replicated(const Process& process)
      : process_(process),
        engine_(process.engine),
        is_ddp_(process.strategy.sharding == Sharding::ddp),
        replicas_(nn_data_parallel_gpus(process.job, process.strategy)),
        updates_in_backward_(updates_in_hooks(process.strategy.optimizer) ||
                             process.behaviour.is_on(Setting::optimizer_in_backward)),
        optimizer_place_(process.strategy.offload.optimizer ? Place::host : Place::device) {}

  void set_up() override {
    load_model(process_);
    for (Weight& weight : process_.weights) weight.on_device = move_to_device(process_, weight);
    slots_.resize(process_.weights.size());
    for (const std::vector<Weight*>& group : process_.weights.optimizer_groups()) {
      groups_.emplace_back();
      for (const Weight* weight : group) {
        // An optimizer makes no state for what has no gradient.
        if (weight->is_idle) continue;
        slots_[weight->index] = {groups_.size() - 1, groups_.back().size()};
        groups_.back().push_back(updated_whole(*weight));
        // torchao's CPUOffloadOptimizer keeps a pinned copy of each weight and of its gradient.
        for (int copy = 0; copy < 2 && optimizer_place_ == Place::host; ++copy)
          kept_.push_back(engine_.empty(weight->elements, weight->dtype, MemoryKind::optimizer, Place::pinned_cache));
      }
    }
    if (!is_ddp_) return;
    if (process_.ranks() > 1) broadcast_weights();
    // Unless it looks for unused parameters, which Trainer does without checkpointing, DDP starts with one bucket.
    rebuilds_buckets_ = !process_.behaviour.is_hf || process_.strategy.checkpointed_layers > 0;
    make_buckets(rebuilds_buckets_ ? INT64_MAX : kBucketBytes);
  }

  void begin_micro_batch(bool is_last) override {
    is_last_ = is_last;
    if (has_reduced_ && std::exchange(rebuilds_buckets_, false)) make_buckets(kBucketBytes);
  }

  // DataParallel gathers every replica's logits on the first GPU.
  Tensor collect(const Tensor& logits) override {
    if (!logits || replicas_ == 1) return logits;
    const Scoped as_logits(engine_.modes.kind, MemoryKind::logits);
    // Only a loss that is taken of these has a gradient through them.
    return process_.strategy.objective == Objective::sft ? engine_.empty(logits.elements * replicas_, logits.dtype)
                                                         : emulation::repeat(logits, replicas_);
  }

  void take_gradient(Weight& weight) override {
    if (replicas_ > 1) {
      unsummed_.emplace_back(&weight, std::exchange(weight.leaf.grad, {}));
    } else if (updates_in_hooks(process_.strategy.optimizer) || (updates_in_backward_ && is_last_)) {
      const auto [group, index] = slots_[weight.index];
      update_group(process_, {&groups_[group][index], 1}, optimizer_place_);
      weight.leaf.grad = {};
    } else if (is_ddp_) {
      // The gradient becomes a view of its bucket.
      if (process_.behaviour.is_on(Setting::gradient_as_bucket_view)) weight.leaf.grad.storage = nullptr;
      unreduced_bytes_ += is_last_ ? weight.bytes() : 0;
      // Into the bucket and out again.
      if (is_last_ && weight.leaf.grad.storage)
        engine_.recorder.add_traffic(4 * static_cast<double>(weight.bytes()), 2);
      if (unreduced_bytes_ >= kBucketBytes) reduce();
    }
  }

  void end_backward() override {
    // The replicas' gradients wait for one another, and are then summed into new tensors.
    std::vector<Tensor> sums;
    sums.reserve(unsummed_.size());
    for (const auto& [weight, gradient] : unsummed_)
      sums.push_back(engine_.empty(gradient.elements, gradient.dtype, MemoryKind::gradients));
    unsummed_.clear();
    if (summed_.empty()) summed_ = std::move(sums);

    if (!is_ddp_ || !is_last_) return;
    reduce();
    engine_.recorder.wait_for(last_reduction_);
    has_reduced_ = true;
  }

  void update() override {
    if (updates_in_backward_) return;
    for (std::vector<Updated>& group : groups_) update_group(process_, group, optimizer_place_);
    if (!process_.behaviour.has(Trait::drops_gradients_between_steps)) return;
    for (Weight& weight : process_.weights) weight.leaf.grad = {};
    summed_.clear();
  }

  void save() override {
    save_from_device(process_);
    for (const std::vector<Updated>& group : groups_) save_tensor_by_tensor(process_, group);
  }

 private:
  // Two flattened pieces are in flight at a time. A piece of one tensor is sent as it is.
  void broadcast_weights() {
    std::deque<Tensor> in_flight;
    int64_t bytes = 0;
    int64_t tensors = 0;
    for (const Weight& weight : process_.weights) {
      bytes += weight.bytes();
      ++tensors;
      if (bytes < kBroadcastBytes && weight.index + 1 < process_.weights.size()) continue;
      if (in_flight.size() == 2) in_flight.pop_front();
      in_flight.push_back(engine_.empty(tensors > 1 ? bytes : 0, DType::byte, MemoryKind::communication));
      bytes = tensors = 0;
    }
  }

  void make_buckets(int64_t most_bytes) {
    buckets_.clear();
    const MemoryKind kind =
        process_.behaviour.is_on(Setting::gradient_as_bucket_view) ? MemoryKind::gradients : MemoryKind::communication;
    int64_t bytes = 0;
    for (auto weight = process_.weights.end(); weight != process_.weights.begin();) {
      --weight;
      bytes += weight->is_trainable ? weight->bytes() : 0;
      const int64_t limit_bytes = buckets_.empty() && most_bytes == kBucketBytes ? kFirstBucketBytes : most_bytes;
      if (bytes >= limit_bytes || weight->index == 0)
        buckets_.emplace_back(engine_.empty(std::exchange(bytes, 0), DType::byte, kind)).cap(false);
    }
  }

  void reduce() {
    if (process_.ranks() == 1) unreduced_bytes_ = 0;
    if (unreduced_bytes_ > 0)
      last_reduction_ = engine_.recorder.start(Action::all_reduce, Lane::network, std::exchange(unreduced_bytes_, 0));
  }

  const Process& process_;
  Engine& engine_;
  const bool is_ddp_;
  const int64_t replicas_;
  const bool updates_in_backward_;
  const Place optimizer_place_;
  std::vector<std::vector<Updated>> groups_;
  std::vector<std::pair<size_t, size_t>> slots_;  // Each weight has its place in groups_.
  std::vector<Tensor> kept_;
  std::vector<Tensor> buckets_;
  std::vector<std::pair<Weight*, Tensor>> unsummed_;
  std::vector<Tensor> summed_;
  bool is_last_ = false;
  bool rebuilds_buckets_ = false;
  bool has_reduced_ = false;
  int64_t unreduced_bytes_ = 0;
  StepId last_reduction_ = emulation::kNoStep;
};

}  // namespace

std::unique_ptr<Wrapper> make_replicated(const Process& process) { return std::make_unique<Replicated>(process); }

}  // namespace headroom::hf
