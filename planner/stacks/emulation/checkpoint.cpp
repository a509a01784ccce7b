#include "planner/stacks/emulation/checkpoint.h"

#include <memory>

namespace headroom::emulation {
namespace {

struct Recomputation {
  std::function<Tensor(const Tensor&)> layer;
  Modes modes;
  std::shared_ptr<KeptOutputs> kept;

  Tensor run(const Tensor& input) const {
    Engine& engine = *input.engine;
    const Scoped as_in_forward(engine.modes, modes);
    const Scoped with_kept(engine.kept_outputs, kept.get());
    engine.modes.offloads_saved = false;
    if (kept) *kept = {.tensors = std::move(kept->tensors), .is_recomputing = true};
    Tensor output = layer(input);
    engine.autocast_cache.clear();
    return output;
  }
};

// A backward pass of its own, whose caller holds the recomputed output and its gradient throughout.
Tensor reentrant_checkpoint(const Tensor& input, const Recomputation& recomputation, std::vector<Tensor>* leaked) {
  Engine& engine = *input.engine;
  Tensor output;
  {
    const Scoped without_graph(engine.modes.records_graph, false);
    output = recomputation.layer(input);
  }
  return engine.record(std::move(output), {input}, {input}, [recomputation, leaked](Backward& pass) {
    Leaf leaf;
    Tensor detached = pass.saved(0);
    detached.producer = &leaf;
    detached.slot = 0;
    const size_t first_node = pass.engine.tape_length();
    const Tensor recomputed = recomputation.run(detached);
    pass.engine.backward(recomputed.producer, recomputed.slot, pass.grad(), first_node);
    pass.results[0] = leaf.grad;
    if (leaked != nullptr) leaked->insert(leaked->end(), {pass.saved(0), leaf.grad});
  });
}

Tensor lazy_checkpoint(const Tensor& input, const Recomputation& recomputation) {
  Engine& engine = *input.engine;
  const Tensor held = engine.record(input, {input}, {input}, [](Backward& pass) { pass.results[0] = pass.grad(); });
  const auto frame = std::make_shared<Frame>();
  frame->recompute = [recomputation, &engine, holder = held.producer, weak = std::weak_ptr(frame)] {
    engine.restore(*holder);
    Tensor again = holder->saved[0];
    again.producer = holder;
    const Scoped refilling(engine.frame, weak.lock());
    engine.frame->is_refilling = true;
    recomputation.run(again);
    // It stops as soon as it has all that was saved.
    engine.recorder.cancel_temporaries_from(engine.first_buffer_after_saving);
  };
  const Scoped in_frame(engine.frame, frame);
  const Scoped with_kept(engine.kept_outputs, recomputation.kept.get());
  return recomputation.layer(held);
}

}  // namespace

Tensor checkpoint(const Tensor& input, const std::function<Tensor(const Tensor&)>& layer,
                  const CheckpointStyle& style) {
  const Modes& modes = input.engine->modes;
  if (!modes.records_graph || !input.requires_grad()) return layer(input);
  const Recomputation recomputation{layer, modes, style.is_selective ? std::make_shared<KeptOutputs>() : nullptr};
  return style.is_reentrant ? reentrant_checkpoint(input, recomputation, style.leaked)
                            : lazy_checkpoint(input, recomputation);
}

}  // namespace headroom::emulation
