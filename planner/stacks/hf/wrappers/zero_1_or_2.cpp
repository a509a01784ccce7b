// DeepSpeed's ZeRO stages 1 and 2 (runtime/zero/stage_1_and_2.py). With one partition it stands for stage 0 too.
#include <algorithm>
#include <map>

#include "planner/stacks/hf/model_files.h"
#include "planner/stacks/hf/optimizers.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

class Zero1Or2 final : public Wrapper {
 public:
  explicit Zero1Or2(const Process& process)
      : process_(process),
        behaviour_(process.behaviour),
        engine_(process.engine),
        dtype_(process.behaviour.weight_dtype),
        partitions_(is_zero(process.strategy.sharding) ? process.ranks() : 1),
        offloads_(process.strategy.offload.optimizer),
        sums_in_fp32_(process.strategy.sharding == Sharding::zero1 && dtype_ == DType::bf16 && !offloads_ &&
                      behaviour_.choice<DType>(Setting::grad_dtype) == DType::fp32),
        has_buckets_(is_zero(process.strategy.sharding) && !sums_in_fp32_ &&
                     behaviour_.is_on(Setting::contiguous_gradients)),
        overlaps_(behaviour_.is_on(Setting::overlap_comm)),
        host_place_(behaviour_.is_on(Setting::pin_memory) ? Place::pinned_cache : Place::host),
        owned_elements_(process.weights.size()) {}

  void set_up() override {
    load_model(process_);
    convert_on_host(process_);
    for (Weight& weight : process_.weights) weight.on_device = move_to_device(process_, weight);
    for (const std::vector<Weight*>& group : process_.weights.optimizer_groups()) flatten(group);
    if (offloads_) {
      int64_t largest = 0;
      for (const Weight& weight : process_.weights)
        largest = std::max(largest, owned_elements_[weight.index] > 0 ? weight.elements : 0);
      kept_.push_back(engine_.empty(largest, dtype_, MemoryKind::staging));
      kept_.push_back(engine_.empty(largest, dtype_, MemoryKind::staging, host_place_));
    }
    if (sums_in_fp32_)
      kept_.push_back(engine_.empty(process_.weights.trainable_elements(), DType::fp32, MemoryKind::gradients));
    std::vector<Tensor> gradients;
    gradients.reserve(masters_.size());
    for (const Updated& master : masters_) {
      gradients.push_back(
          engine_.empty(master.elements, DType::fp32, MemoryKind::gradients, offloads_ ? host_place_ : Place::device));
    }
    if (!behaviour_.has(Trait::makes_moments_at_first_step)) update_group(process_, masters_, master_place());
    if (offloads_) kept_.insert(kept_.end(), gradients.begin(), gradients.end());
  }

  void begin_micro_batch(bool is_last) override { is_last_ = is_last; }

  void begin_backward() override {
    if (!behaviour_.has(Trait::makes_buckets_at_first_gradient)) make_buckets();
  }

  void take_gradient(Weight& weight) override {
    if (process_.strategy.sharding != Sharding::zero2) return;
    weight.leaf.grad.cap();
    add_to_bucket(weight);
  }

  void end_backward() override {
    if (sums_in_fp32_) return sum_whole_gradients();
    if (process_.strategy.sharding != Sharding::zero2) {
      if (!is_last_) return;
      for (Weight& weight : process_.weights) {
        if (weight.leaf.grad) add_to_bucket(weight);
      }
    }
    reduce();
    engine_.recorder.wait_for(last_reduction_);
    // The first micro-batch's partition is kept, and later ones are added to it.
    if (averaged_.empty()) averaged_ = std::move(in_partition_);
    in_partition_.clear();
    buckets_.clear();
  }

  void update() override {
    if (!offloads_ && !sums_in_fp32_) take_norm(std::ranges::max(owned_elements_));
    std::vector<Tensor> gradients;
    for (const Updated& master : masters_) {
      if (offloads_ || sums_in_fp32_) break;
      const Tensor flat = engine_.empty(master.elements, dtype_, MemoryKind::gradients);
      gradients.push_back(dtype_ == DType::fp32 ? flat
                                                : engine_.empty(master.elements, DType::fp32, MemoryKind::gradients));
    }
    averaged_.clear();
    int64_t partition_bytes = 0;
    for (Updated& master : masters_) {
      update_group(process_, {&master, 1}, master_place());
      partition_bytes += master.elements * bytes_of(dtype_);
      if (offloads_ && !behaviour_.has(Trait::stages_updates_on_host))
        engine_.empty(master.elements, DType::fp32, MemoryKind::staging);
    }
    emulation::Recorder& recorder = engine_.recorder;
    if (offloads_) {
      // Older versions send the fp32 master itself, which is not pinned, and cast it on the GPU.
      const int64_t bytes = behaviour_.has(Trait::stages_updates_on_host) ? process_.host_link_bytes(partition_bytes)
                                                                          : partition_bytes / bytes_of(dtype_) * 4 * 2;
      recorder.wait_for(recorder.start(Action::copy, Lane::to_device, bytes));
    }
    if (partitions_ > 1)
      recorder.wait_for(recorder.start(Action::all_gather, Lane::network, partition_bytes * partitions_));
  }

  // Every rank clones the state dict to the host, though only the first writes it.
  void save() override {
    engine_.empty(process_.weights.trainable_elements(), dtype_, MemoryKind::staging, Place::host);
    save_tensor_by_tensor(process_, masters_);
  }

 private:
  Place master_place() const { return offloads_ ? Place::host : Place::device; }

  // Notes each tensor's overlap with the fullest rank's partition. That is the one that touches the most, since whole
  // gradients are kept for it; with offload, it is the one that starts the largest tensor, for which a buffer is kept.
  void choose_partition(const std::vector<Weight*>& group, int64_t partition_elements) {
    std::vector<int64_t> starts = {0};
    for (const Weight* weight : group) starts.push_back(starts.back() + weight->elements);
    int64_t most = 0;
    int64_t chosen_start = 0;
    for (int64_t start = 0; start < starts.back(); start += partition_elements) {
      const int64_t end = std::min(start + partition_elements, starts.back());
      const int64_t touched = *std::ranges::lower_bound(starts, end) - *(std::ranges::upper_bound(starts, start) - 1);
      if (std::exchange(most, std::max(most, touched)) < touched) chosen_start = start;
    }
    if (offloads_) {
      const auto largest = std::ranges::max_element(group, {}, &Weight::elements) - group.begin();
      chosen_start = starts[static_cast<size_t>(largest)] / partition_elements * partition_elements;
    }
    touched_elements_ += process_.is_sketch() ? partition_elements : most;
    for (size_t index = 0; index < group.size(); ++index) {
      owned_elements_[group[index]->index] = std::max<int64_t>(
          0, std::min(starts[index + 1], chosen_start + partition_elements) - std::max(starts[index], chosen_start));
    }
  }

  void flatten(const std::vector<Weight*>& group) {
    int64_t elements = 0;
    for (const Weight* weight : group) elements += weight->elements;
    const int64_t partition_elements = round_up(elements, 2 * partitions_) / partitions_;
    choose_partition(group, partition_elements);

    const int64_t room_bytes = process_.job.cluster.gpu.capacity_bytes / 2;
    if (behaviour_.has(Trait::flattens_on_gpu) &&
        process_.size_factor() * real(elements * bytes_of(dtype_)) < 0.9 * real(room_bytes)) {
      kept_.push_back(engine_.empty(partition_elements * partitions_, dtype_, MemoryKind::weights));
      // A larger model is flattened on the host.
      for (Weight* weight : group) std::exchange(weight->on_device, {}).cap();
    } else {
      const Tensor moved = engine_.empty(elements, dtype_, MemoryKind::weights, Place::host);
      for (Weight* weight : group) weight->on_device = {};
      engine_.recorder.note(EventType::empty_cache);
      const Tensor flat = engine_.empty(elements, dtype_, MemoryKind::staging, Place::host);
      kept_.push_back(engine_.empty(partition_elements * partitions_, dtype_, MemoryKind::weights));
    }

    const Tensor clone = engine_.empty(dtype_ == DType::fp32 ? 0 : partition_elements, dtype_, MemoryKind::staging);
    const bool stages = offloads_ && behaviour_.has(Trait::stages_updates_on_host);
    kept_.push_back(
        engine_.empty(partition_elements, DType::fp32, MemoryKind::optimizer, stages ? host_place_ : master_place()));
    if (stages) kept_.push_back(engine_.empty(partition_elements, dtype_, MemoryKind::staging, host_place_));
    masters_.push_back({.elements = partition_elements, .dtype = DType::fp32});
  }

  // The engine then reduces the fp32 sums in flattened pieces of MEMORY_OPT_ALLREDUCE_SIZE.
  void sum_whole_gradients() {
    constexpr int64_t kPieceElements = 500'000'000;
    const int64_t elements = process_.weights.trainable_elements();
    engine_.recorder.launch_pointwise(10 * real(elements));
    for (Weight& weight : process_.weights) weight.leaf.grad = {};
    if (!is_last_) return;
    const Tensor piece = engine_.empty(std::min(elements, kPieceElements), DType::fp32, MemoryKind::communication);
    if (process_.ranks() > 1)
      engine_.recorder.wait_for(engine_.recorder.start(Action::all_reduce, Lane::network, 4 * elements));
  }

  // They have their full size, however small the model.
  void make_buckets() {
    while (has_buckets_ && buckets_.size() < (overlaps_ ? 2U : 1U))
      buckets_.push_back(
          engine_.empty(behaviour_.value(Setting::reduce_bucket_size), dtype_, MemoryKind::communication));
  }

  void add_to_bucket(Weight& weight) {
    make_buckets();
    // Into the bucket, divided by the ranks, flattened, and back out of the flat copy.
    engine_.recorder.add_traffic((partitions_ > 1 ? 8 : 4) * static_cast<double>(weight.bytes()), 3);
    engine_.recorder.add_interpreter_seconds(kHookSeconds);
    const int64_t most_elements = behaviour_.value(Setting::reduce_bucket_size);
    if (bucket_elements_ + weight.elements > most_elements) reduce();
    if (has_buckets_ && weight.elements <= most_elements) weight.leaf.grad = {};
    in_bucket_.push_back(&weight);
    bucket_elements_ += weight.elements;
  }

  void reduce() {
    if (in_bucket_.empty()) return;
    {
      const bool is_flattened = in_bucket_.size() > 1 && (!has_buckets_ || partitions_ > 1);
      const Tensor flat = engine_.empty_on(overlaps_ ? Stream::reduce : Stream::compute,
                                           is_flattened ? bucket_elements_ : 0, dtype_, MemoryKind::communication);
    }
    engine_.recorder.wait_for(last_reduction_);
    if (process_.ranks() > 1)
      last_reduction_ = engine_.recorder.start(Action::all_reduce, Lane::network, bucket_elements_ * bytes_of(dtype_));
    if (!overlaps_) engine_.recorder.wait_for(last_reduction_);
    // The rank that owns the last layers makes this first, while the activations are still there.
    if (!offloads_ && has_buckets_ && in_partition_.empty())
      in_partition_.push_back(engine_.empty(touched_elements_, dtype_, MemoryKind::gradients));
    for (Weight* weight : in_bucket_) {
      if (owned_elements_[weight->index] > 0) keep_in_partition(*weight);
      weight->leaf.grad = {};
    }
    if (offloads_) copy_bucket_to_host();
    in_bucket_.clear();
    bucket_elements_ = 0;
  }

  // A bucket lies in one partition or a few, and the next reduction waits for their owners, so the ranks take turns.
  // A sum over micro-batches comes to the GPU and goes back in 16 bits, and the last goes to the host in fp32.
  void copy_bucket_to_host() {
    emulation::Recorder& recorder = engine_.recorder;
    const int64_t owners = ceil_div(bucket_elements_ * partitions_, process_.weights.trainable_elements());
    const int64_t sum_bytes = process_.strategy.grad_accum > 1 ? 2 * bytes_of(dtype_) : 0;
    const int64_t bytes = process_.host_link_bytes(bucket_elements_ / owners * (sum_bytes + (is_last_ ? 4 : 0)));
    last_reduction_ = recorder.start(Action::copy, Lane::to_host, bytes, {},
                                     overlaps_ && process_.ranks() > 1 ? last_reduction_ : emulation::kNoStep);
    recorder.cost_of(last_reduction_).is_in_turns = owners < partitions_;
    if (!overlaps_) recorder.wait_for(last_reduction_);
  }

  void keep_in_partition(const Weight& weight) {
    if (!offloads_) {
      if (!has_buckets_) in_partition_.push_back(weight.leaf.grad);
      return;
    }
    const int64_t owned = owned_elements_[weight.index];
    if (!is_last_ && !accumulated_.contains(weight.index)) {
      accumulated_[weight.index] =
          engine_.empty(process_.is_sketch() ? owned : weight.elements, dtype_, MemoryKind::gradients, host_place_);
    }
    if (is_last_) take_norm(owned);
  }

  // DeepSpeed takes the norm of a copy in fp64.
  void take_norm(int64_t elements) { engine_.computed(8 * elements, DType::byte).cap(); }

  const Process& process_;
  const Behaviour& behaviour_;
  Engine& engine_;
  const DType dtype_;
  const int64_t partitions_;
  const bool offloads_;
  const bool sums_in_fp32_;  // DeepSpeed then takes its BF16_Optimizer, which keeps whole fp32 gradients.
  const bool has_buckets_;
  const bool overlaps_;
  const Place host_place_;
  std::vector<int64_t> owned_elements_;  // This rank owns so many of each weight.
  int64_t touched_elements_ = 0;
  std::vector<Updated> masters_;
  std::vector<Tensor> kept_;
  std::vector<Tensor> buckets_;
  std::vector<Weight*> in_bucket_;
  int64_t bucket_elements_ = 0;
  std::vector<Tensor> in_partition_;
  std::vector<Tensor> averaged_;
  std::map<size_t, Tensor> accumulated_;
  bool is_last_ = false;
  StepId last_reduction_ = emulation::kNoStep;
};

}  // namespace

std::unique_ptr<Wrapper> make_zero_1_or_2(const Process& process) { return std::make_unique<Zero1Or2>(process); }

}  // namespace headroom::hf
