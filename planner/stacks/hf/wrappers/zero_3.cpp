// DeepSpeed's ZeRO stage 3 (runtime/zero/stage3.py and partition_parameters.py).
#include <algorithm>

#include "planner/stacks/hf/model_files.h"
#include "planner/stacks/hf/optimizers.h"
#include "planner/stacks/hf/wrappers/zero_3_coordinator.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

// max_param_reduce_events, and the buffer_size of _constant_buffered_norm2.
constexpr size_t kMostUnfinishedReductions = 2;
constexpr int64_t kNormPieceElements = 250'000'000;
// offload_optimizer.buffer_count: a sub-group's master, gradient and two moments.
constexpr int64_t kOptimizerSwapBuffers = 4;

class Zero3 final : public Wrapper {
 public:
  explicit Zero3(const Process& process)
      : process_(process),
        behaviour_(process.behaviour),
        engine_(process.engine),
        offload_(process.strategy.offload),
        dtype_(process.behaviour.weight_dtype),
        uses_nvme_(behaviour_.is_on(Setting::offload_device)),
        host_place_(behaviour_.is_on(Setting::pin_memory) ? Place::pinned_cache : Place::host),
        stream_(behaviour_.is_on(Setting::overlap_comm) ? Stream::reduce : Stream::compute),
        coordinator_(process),
        shards_(process.weights.size()) {}

  void set_up() override {
    partition_weights();
    // LOMO takes only the sharding of weights from DeepSpeed.
    if (updates_in_hooks(process_.strategy.optimizer)) {
      for (const Weight& weight : process_.weights) masters_.push_back(updated_whole(weight));
      return;
    }
    make_sub_groups();
    flatten_shards();
    make_optimizer_state();
    if (behaviour_.is_on(Setting::contiguous_gradients))
      keep(behaviour_.value(Setting::reduce_bucket_size), dtype_, MemoryKind::communication, Place::device);
    // Pinning copies, so both exist for a moment.
    const bool is_pinned = offload_.optimizer && host_place_ == Place::pinned_cache;
    const Tensor unpinned = engine_.empty(is_pinned ? shard_elements_ : 0, dtype_, MemoryKind::staging, Place::host);
    keep(shard_elements_, static_cast<DType>(behaviour_.value(Setting::grad_dtype)), MemoryKind::gradients,
         offload_.optimizer ? host_place_ : Place::device);
  }

  void begin_micro_batch(bool is_last) override {
    is_last_ = is_last;
    if (!engine_.modes.is_training) coordinator_.forget_trace();
  }

  void enter_module(const Module& module, bool input_needs_gradient) override {
    coordinator_.fetch(module);
    if (input_needs_gradient && module.weight != nullptr)
      engine_.on_backward([this, module] { coordinator_.release(module); });
  }

  void leave_module(const Module& module, bool output_needs_gradient) override {
    coordinator_.release(module);
    if (output_needs_gradient) engine_.on_backward([this, module] { coordinator_.fetch(module); });
  }

  // Stock F.linear saves a transposed view, which outlives the release. GPT-2's Conv1D saves the parameter itself.
  Tensor saved_with(const Weight& weight) override {
    const bool is_replaced = behaviour_.is_on(Setting::zero_init) || behaviour_.has(Trait::always_replaces_linear);
    const bool is_conv1d = behaviour_.dialect.has_conv1d && !weight.is_adapter && weight.block > 0 &&
                           weight.block + 1 < process_.job.model->blocks.size();
    return is_replaced || is_conv1d ? Tensor() : coordinator_.gathered(weight);
  }

  Tensor held_by_view(const Weight& weight) override { return coordinator_.gathered(weight); }

  void take_gradient(Weight& weight) override {
    if (updates_in_hooks(process_.strategy.optimizer)) {
      engine_.recorder.wait_for(engine_.recorder.start(Action::all_reduce, Lane::network, weight.bytes()));
      update_group(process_, {&masters_[weight.index], 1}, Place::device);
      weight.leaf.grad = {};
      return;
    }
    const bool is_moved = process_.ranks() > 1 || offload_.optimizer;
    engine_.recorder.add_interpreter_seconds(is_moved ? kMovedTensorSeconds : kHookSeconds);
    const int64_t most_elements = behaviour_.value(Setting::reduce_bucket_size);
    if (bucket_elements_ + weight.elements > most_elements) reduce();
    weight.leaf.grad.cap();
    if (stream_ != Stream::compute) weight.leaf.grad.record_stream();
    if (behaviour_.is_on(Setting::contiguous_gradients) && weight.elements <= most_elements) weight.leaf.grad = {};
    in_bucket_.push_back(&weight);
    bucket_elements_ += weight.elements;
  }

  void end_backward() override {
    reduce();
    engine_.recorder.wait_for(last_reduction_);
    engine_.recorder.synchronize();
    coordinator_.end_pass();
  }

  void update() override {
    coordinator_.release_all();
    // The GPU is idle by now, so what was just released is free at once.
    engine_.recorder.synchronize();
    if (updates_in_hooks(process_.strategy.optimizer)) return;
    const Place place = offload_.optimizer ? Place::host : Place::device;
    // isinf takes the absolute values first.
    if (dtype_ == DType::fp16) engine_.empty(3 * shard_elements_, DType::byte, MemoryKind::temporaries, place);
    price_checks_and_swaps();
    if (!offload_.optimizer) engine_.computed(8 * largest_shard_elements_, DType::byte);
    const Scoped by_sub_group(engine_.modes.is_capped, true);
    for (Updated& master : masters_) {
      Tensor gradient;
      if (!offload_.optimizer) gradient = engine_.empty(master.elements, dtype_, MemoryKind::gradients);
      if (gradient && dtype_ != DType::fp32)
        gradient = engine_.empty(master.elements, DType::fp32, MemoryKind::gradients);
      update_group(process_, {&master, 1}, place);
    }
    if (offload_.optimizer && !offload_.params)
      engine_.recorder.wait_for(
          engine_.recorder.start(Action::copy, Lane::to_device, shard_elements_ * bytes_of(dtype_)));
  }

  void save() override {
    if (behaviour_.is_on(Setting::stage3_gather_16bit_weights_on_model_save)) {
      std::vector<Tensor> state_dict;
      for (const Weight& weight : process_.weights) {
        const Tensor gathered = engine_.empty(weight.elements, dtype_, MemoryKind::communication);
        state_dict.push_back(engine_.empty_on_first_rank(weight.elements, dtype_, MemoryKind::staging));
      }
    }
    save_tensor_by_tensor(process_, masters_);
  }

 private:
  int64_t share_of(const Weight& weight) const { return ceil_div(weight.elements, process_.ranks()); }

  const Tensor& keep(int64_t elements, DType dtype, MemoryKind kind, Place place) {
    return kept_.emplace_back(engine_.empty(elements, dtype, kind, place));
  }

  void partition(Weight& weight) {
    const Tensor whole = move_to_device(process_, weight);
    if (offload_.params && uses_nvme_) return;
    shards_[weight.index] = engine_.empty(share_of(weight), weight.dtype, MemoryKind::weights,
                                          offload_.params ? host_place_ : Place::device);
  }

  // zero.Init cuts up each tensor as it is made. Without it, the whole model goes to every GPU first.
  void partition_weights() {
    if (offload_.params && uses_nvme_) {
      keep(behaviour_.value(Setting::buffer_count) * behaviour_.value(Setting::buffer_size), dtype_,
           MemoryKind::staging, Place::pinned_cache);
    }
    const bool partitions_at_once = behaviour_.is_on(Setting::zero_init) && process_.strategy.tuning != Tuning::qlora;
    if (!partitions_at_once) {
      load_model(process_);
      convert_on_host(process_);
      for (Weight& weight : process_.weights) weight.on_device = move_to_device(process_, weight);
    }
    for (Weight& weight : process_.weights) partition(weight);
    if (partitions_at_once) open_checkpoint(process_);
  }

  // A sub-group closes once it has reached its size.
  void make_sub_groups() {
    for (const std::vector<Weight*>& group : process_.weights.optimizer_groups()) {
      group_elements_.push_back(0);
      int64_t elements = 0;
      for (const Weight* weight : group) {
        elements += share_of(*weight);
        group_elements_.back() += share_of(*weight);
        largest_shard_elements_ = std::max(largest_shard_elements_, share_of(*weight));
        if (elements >= behaviour_.value(Setting::sub_group_size) || weight == group.back())
          masters_.push_back({.elements = std::exchange(elements, 0), .dtype = DType::fp32});
      }
      shard_elements_ += group_elements_.back();
    }
  }

  void flatten_shards() {
    if (offload_.params) {
      int64_t room_elements = uses_nvme_ ? behaviour_.value(Setting::max_in_cpu) : INT64_MAX;
      for (const int64_t elements : group_elements_) {
        const Tensor& flat = keep(std::min(elements, room_elements), dtype_, MemoryKind::weights, Place::pinned_cache);
        if (uses_nvme_) flat.cap();
        room_elements -= std::min(elements, room_elements);
      }
    }
    // On the device, they pass through the host so that the cache can be emptied.
    const Tensor on_host =
        engine_.empty(offload_.params ? 0 : shard_elements_, dtype_, MemoryKind::staging, Place::host);
    for (const Weight& weight : process_.weights) {
      if (weight.is_trainable) shards_[weight.index] = {};
    }
    if (offload_.params) return;
    engine_.recorder.note(EventType::empty_cache);
    keep(shard_elements_, dtype_, MemoryKind::weights, Place::device);
  }

  void make_optimizer_state() {
    int64_t largest = 0;
    for (const Updated& master : masters_) largest = std::max(largest, master.elements);
    if (offload_.optimizer && uses_nvme_) {
      for (int64_t buffer = 0; buffer < kOptimizerSwapBuffers; ++buffer)
        keep(largest, DType::fp32, MemoryKind::staging, Place::pinned_cache).cap();
      for (Updated& master : masters_) master.has_state = true;
      return;
    }
    const Place place = offload_.optimizer ? Place::host : Place::device;
    for (const Updated& master : masters_) {
      const Tensor clone = engine_.empty(master.elements, dtype_, MemoryKind::staging, place);
      clone.cap();
      keep(master.elements, DType::fp32, MemoryKind::optimizer, place);
    }
    const Tensor scratch = engine_.empty(largest, DType::fp32, MemoryKind::staging, place);
    scratch.cap();
    for (Updated& master : masters_) {
      if (offload_.optimizer) keep(master.elements, DType::fp32, MemoryKind::gradients, host_place_);
      const Scoped by_sub_group(engine_.modes.is_capped, true);
      if (!behaviour_.has(Trait::makes_moments_at_first_step)) update_group(process_, {&master, 1}, place);
    }
  }

  void reduce() {
    if (in_bucket_.empty()) return;
    emulation::Recorder& recorder = engine_.recorder;
    if (unfinished_reductions_.size() > kMostUnfinishedReductions) {
      recorder.synchronize(unfinished_reductions_.front());
      unfinished_reductions_.pop_front();
    }
    const Scoped on_stream(engine_.modes.stream, stream_);
    // reduce_scatter_coalesced interleaves the gradients by rank, unless there is one and it divides evenly.
    const bool is_copied = in_bucket_.size() > 1 || bucket_elements_ % process_.ranks() != 0;
    const Tensor interleaved = engine_.empty(is_copied ? bucket_elements_ : 0, dtype_, MemoryKind::communication);
    if (!behaviour_.has(Trait::nccl_avoids_record_stream)) interleaved.record_stream();
    const int64_t bytes = bucket_elements_ * bytes_of(dtype_);
    // Into the bucket, interleaved, divided by the ranks, and this rank's share into its partition.
    const double passes = 2 + (is_copied ? 2 : 0) + 2 + (3 / static_cast<double>(process_.ranks()));
    recorder.add_traffic(passes * static_cast<double>(bytes), 2 * static_cast<double>(in_bucket_.size()));
    StepId reduction = emulation::kNoStep;
    if (process_.ranks() > 1)
      last_reduction_ = reduction = recorder.start(Action::reduce_scatter, Lane::network, bytes);
    if (offload_.optimizer) {
      const int64_t copied_bytes = process_.host_link_bytes((is_last_ ? 4 : 2) * bytes / process_.ranks());
      last_reduction_ = recorder.start(Action::copy, Lane::to_host, copied_bytes, {}, reduction);
    }
    for (Weight* weight : in_bucket_) {
      if (offload_.optimizer) offload_gradient(share_of(*weight));
      weight->leaf.grad = {};
    }
    if (stream_ == Stream::compute) recorder.wait_for(last_reduction_);
    in_bucket_.clear();
    bucket_elements_ = 0;
    unfinished_reductions_.push_back(recorder.mark());
  }

  void price_checks_and_swaps() {
    emulation::Recorder& recorder = engine_.recorder;
    // abs, the comparison with infinity, isnan, and a reduction of each mask.
    const int64_t check_bytes = dtype_ == DType::fp16 ? 12 * shard_elements_ : 0;
    if (!offload_.optimizer) {
      // The gradients are flattened and raised to fp32.
      recorder.add_traffic(static_cast<double>(check_bytes + (((3 * bytes_of(dtype_)) + 4) * shard_elements_)));
      return;
    }
    recorder.wait_for(recorder.start(Action::sum_squares, Lane::host, check_bytes));
    if (!uses_nvme_) return;
    // The master, its gradient and both moments each go to the drive and come back.
    for (const Action action : {Action::read_weights, Action::write_weights})
      recorder.wait_for(recorder.start(action, Lane::host, kOptimizerSwapBuffers * 4 * shard_elements_));
  }

  // The sum comes back to the GPU, for its norm in fp64 and then its copy in fp32.
  void offload_gradient(int64_t elements) {
    const Tensor sum = engine_.empty(elements, dtype_, MemoryKind::staging);
    if (!is_last_) return;
    engine_.empty(8 * std::min(elements, kNormPieceElements), DType::byte, MemoryKind::staging);
    engine_.empty(elements, DType::fp32, MemoryKind::staging);
  }

  const Process& process_;
  const Behaviour& behaviour_;
  Engine& engine_;
  const Offload offload_;
  const DType dtype_;
  const bool uses_nvme_;
  const Place host_place_;
  const Stream stream_;
  Coordinator coordinator_;
  std::vector<Tensor> shards_;  // Each weight has one, until they are flattened.
  std::vector<int64_t> group_elements_;
  int64_t shard_elements_ = 0;
  int64_t largest_shard_elements_ = 0;
  std::vector<Updated> masters_;  // Each sub-group has one.
  std::vector<Tensor> kept_;
  std::vector<Weight*> in_bucket_;
  int64_t bucket_elements_ = 0;
  std::deque<emulation::Mark> unfinished_reductions_;
  StepId last_reduction_ = emulation::kNoStep;
  bool is_last_ = false;
};

}  // namespace

std::unique_ptr<Wrapper> make_zero_3(const Process& process) { return std::make_unique<Zero3>(process); }

}  // namespace headroom::hf
