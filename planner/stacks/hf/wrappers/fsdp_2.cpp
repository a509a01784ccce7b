// fully_shard (torch/distributed/fsdp/_fully_shard/): each tensor is sharded by rows, and no stream is recorded.
#include "planner/stacks/hf/model_files.h"
#include "planner/stacks/hf/wrappers/fsdp.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

class Fsdp2 final : public Fsdp {
 public:
  using Fsdp::Fsdp;

  Tensor collect(const Tensor& logits) override {
    last_arrival_ = {};
    return logits;
  }

  void end_backward() override {
    Fsdp::end_backward();
    last_reduce_input_ = {};
  }

 private:
  int64_t share_of(const Weight& weight) const {
    const int64_t rows = weight.rows > 0 && weight.quantized_values == 0 ? weight.rows : weight.elements;
    return ceil_div(rows, shard_ranks_) * (weight.elements / rows);
  }

  void shard(Unit& unit) override {
    for (Weight* weight : unit.weights) {
      const Tensor on_host = std::exchange(weight->on_host, {});
      const Tensor whole = engine_.empty(weight->elements, shard_dtype(*weight), MemoryKind::staging);
      const int64_t share = share_of(*weight);
      unit.shards.push_back(make_shard(share, shard_dtype(*weight)));
      unit.whole_bytes += share * shard_ranks_ * bytes_of(weight->dtype);
      if (!weight->is_trainable) continue;
      unit.trainable_elements += share * shard_ranks_;
      unit.updated.push_back({.elements = share, .rows = ceil_div(weight->rows, shard_ranks_), .dtype = master_dtype_});
    }
  }

  void start_gather(Unit& unit) override {
    if (!unit.whole.empty() || unit.arriving) return;
    // The shards are brought over or cast into one buffer, and from there into their place in the flat one.
    const Tensor input = make_gather_input(unit);
    unit.arriving = engine_.empty_on(Stream::copy, unit.whole_bytes, DType::byte, MemoryKind::communication);
    unit.gather = start_all_gather(unit);
  }

  // In the forward pass the flat buffer lives until the next unit's has been copied out.
  void finish_gather(Unit& unit, bool is_forward) override {
    if (!unit.arriving) return;
    for (const Weight* weight : unit.weights)
      unit.whole.push_back(engine_.empty(share_of(*weight) * shard_ranks_, weight->dtype, MemoryKind::communication));
    engine_.recorder.launch_pointwise(2 * static_cast<double>(unit.whole_bytes));
    const Tensor arrived = std::exchange(unit.arriving, {});
    if (is_forward) last_arrival_ = arrived;
  }

  void reshard(Unit& unit) override { unit.whole.clear(); }

  void keep_unreduced(Unit& unit) override {
    if (reduce_dtype_ == behaviour_.weight_dtype || !behaviour_.is_on(Setting::fsdp_no_sync) ||
        process_.strategy.grad_accum == 1) {
      return;
    }
    if (!unit.unreduced_gradient)
      unit.unreduced_gradient = engine_.empty(unit.trainable_elements, reduce_dtype_, MemoryKind::gradients);
    for (Weight* weight : unit.weights) weight->leaf.grad = {};
  }

  // The input lives until the next unit is reduced.
  Tensor reduce(Unit& unit) override {
    last_reduce_input_ = {};
    last_reduce_input_ = engine_.computed(unit.trainable_elements, reduce_dtype_);
    last_reduce_input_.count_as(MemoryKind::communication);
    for (Weight* weight : unit.weights) weight->leaf.grad = {};
    unit.unreduced_gradient = {};
    return engine_.empty_on(Stream::reduce, unit.trainable_elements / shard_ranks_, reduce_dtype_,
                            MemoryKind::gradients);
  }

  Tensor last_arrival_;
  Tensor last_reduce_input_;
};

}  // namespace

std::unique_ptr<Wrapper> make_fsdp_2(const Process& process) { return std::make_unique<Fsdp2>(process); }

}  // namespace headroom::hf
