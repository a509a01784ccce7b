// The head and the loss, which for a large vocabulary hold more than any layer.
#include "planner/stacks/hf/model/modules.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

using emulation::Backward;

// torchtune's CEWithChunkedOutputLoss.
constexpr int64_t kLeanLossChunks = 8;

Tensor project(const Pass& pass, const ops::Loss& op, const LinearModule& head, const Tensor& x) {
  Tensor logits = run_linear(pass, head, x);
  logits.count_as(MemoryKind::logits);
  const Scoped as_logits(pass.process.engine.modes.kind, MemoryKind::logits);
  if (op.logit_scale) logits = emulation::mul_constant(logits);
  return op.softcap == 0 ? logits : run_softcap(std::move(logits));
}

// torch.compile keeps the 16-bit logits and one number a row, and writes the gradient over them.
Tensor compiled_loss(const Tensor& logits) {
  Engine& engine = *logits.engine;
  engine.recorder.launch_pointwise(static_cast<double>(logits.bytes()));
  return engine.record(engine.empty(1, DType::fp32), {logits}, {logits}, [](Backward& pass) {
    pass.engine.recorder.launch_pointwise(2 * static_cast<double>(pass.saved(0).bytes()));
    pass.results[0] = pass.saved(0);
  });
}

ModelOutput transformers_loss(const Pass& pass, Tensor logits) {
  const Behaviour& behaviour = pass.process.behaviour;
  const Scoped as_logits(pass.process.engine.modes.kind, MemoryKind::logits);
  if (behaviour.is_on(Setting::compiled)) return {compiled_loss(logits), logits};
  const int64_t vocabulary = pass.process.job.model->vocabulary;
  const bool is_raised = behaviour.is_on(Setting::upcast_logits);
  const Tensor raised = is_raised ? emulation::to(logits, DType::fp32) : logits;
  if (!behaviour.has(Trait::keeps_16_bit_logits)) logits = raised;
  if (behaviour.has(Trait::shifts_labels)) return {emulation::cross_entropy(raised, vocabulary), logits};

  // Leaving out each sample's last position takes a copy, unless there is only one sample.
  const int64_t length = pass.length;
  Tensor shifted = emulation::slice(raised, raised.elements / length * (length - 1));
  if (pass.samples > 1) shifted = emulation::clone(shifted);
  return {emulation::cross_entropy(shifted, vocabulary), logits};
}

// Every chunk's logits are made first, and each is raised to fp32 in its turn.
Tensor lean_loss(const Pass& pass, const ops::Loss& op, const LinearModule& head, const Tensor& x, int64_t chunks) {
  const Behaviour& behaviour = pass.process.behaviour;
  std::vector<Tensor> logits;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Tensor part = chunks == 1 ? x : emulation::slice(x, ceil_div(pass.tokens(), chunks) * head.in_width);
    logits.push_back(project(pass, op, head, part));
  }
  const Scoped as_logits(pass.process.engine.modes.kind, MemoryKind::logits);
  Tensor sum;
  for (const Tensor& part : logits) {
    // Only torchtune's chunked loss is sure to be compiled along with the layers.
    const Tensor loss =
        behaviour.is_on(Setting::compiled) && chunks > 1
            ? compiled_loss(part)
            : emulation::cross_entropy(
                  behaviour.is_on(Setting::upcast_logits) ? emulation::to(part, DType::fp32) : part, head.out_width);
    sum = sum ? emulation::add(sum, loss) : loss;
  }
  return sum;
}

// Each chunk is checkpointed, so only one chunk's logits exist at a time.
Tensor checkpointed_loss(const Pass& pass, const ops::Loss& op, const LinearModule& head, const Tensor& x) {
  // More chunks than these repeat what the first ones allocate.
  constexpr int64_t kMostChunks = 64;
  const int64_t chunk_tokens = std::min(pass.tokens(), pass.process.strategy.loss_chunk_tokens);
  const auto chunk_loss = [pass, &op, &head](const Tensor& part) {
    // TRL multiplies in fp32, on a copy of the head that each chunk makes anew.
    const Tensor raised_head = pass.process.behaviour.is_under(Setting::trl)
                                   ? emulation::to(pass.use(head.base.weight), DType::fp32)
                                   : Tensor();
    const Tensor logits = project(pass, op, head, part);
    const Scoped as_logits(pass.process.engine.modes.kind, MemoryKind::logits);
    Tensor loss = emulation::cross_entropy(emulation::to(logits, DType::fp32), head.out_width);
    // TRL also takes the chunk's entropy, from the exponentials of the log-probabilities and their product with them.
    if (pass.process.behaviour.is_under(Setting::trl)) pass.process.engine.computed(2 * logits.elements, DType::fp32);
    return loss;
  };
  Tensor sum;
  for (int64_t chunk = 0; chunk < std::min(kMostChunks, ceil_div(pass.tokens(), chunk_tokens)); ++chunk) {
    const Tensor loss = emulation::checkpoint(emulation::slice(x, chunk_tokens * head.in_width), chunk_loss, {});
    sum = sum ? emulation::add(sum, loss) : loss;
  }
  return sum;
}

}  // namespace

Loss loss_of(const Pass& pass) {
  const Behaviour& behaviour = pass.process.behaviour;
  // Evaluation returns the logits, so Liger's loss stands aside. The other frameworks' do only for compute_metrics.
  const bool is_frameworks_own =
      behaviour.choice<LossKernel>(Setting::loss_kernel) != LossKernel::liger || behaviour.has(Trait::trl_chunks_loss);
  const bool needs_logits =
      !pass.process.engine.modes.is_training && (!is_frameworks_own || behaviour.is_on(Setting::eval_samples));
  return needs_logits ? Loss::plain : behaviour.loss;
}

ModelOutput run_head(const Pass& pass, const ops::Loss& op, const LinearModule& head, const Tensor& x) {
  const Behaviour& behaviour = pass.process.behaviour;
  if (pass.head == Head::logits) return {.logits = project(pass, op, head, x)};
  if (pass.head == Head::fused_log_probs) return {run_fused_head(pass, head, x)};
  const Loss loss = loss_of(pass);
  if (loss == Loss::fused) return {run_fused_head(pass, head, x)};
  if (behaviour.is_hf && loss == Loss::chunked) return {checkpointed_loss(pass, op, head, x)};
  if (behaviour.is_hf) return transformers_loss(pass, project(pass, op, head, x));
  return {lean_loss(pass, op, head, x, loss == Loss::chunked ? kLeanLossChunks : 1)};
}

}  // namespace headroom::hf
