#include "planner/stacks/emulation/fused_attention.h"

#include "planner/operators/effort.h"
#include "planner/stacks/emulation/ops.h"
#include "support/units.h"

namespace headroom::emulation {
namespace {

Tensor math_attention(const AttentionCall& call, Tensor query, Tensor key, Tensor value, const Tensor& mask) {
  Engine& engine = *query.engine;
  const Scoped without_autocast(engine.modes.autocast, std::nullopt);
  query = to(query, DType::fp32);
  key = to(key, DType::fp32);
  value = to(value, DType::fp32);
  query = mul_constant(query);
  const Tensor bias = mask ? mask : engine.computed(call.tokens * call.key_tokens(), DType::fp32);
  key = repeat(key, call.heads / call.kv_heads);
  value = repeat(value, call.heads / call.kv_heads);
  key = mul_constant(key);
  Tensor scores = matmul(query, key, call.score_elements(), call.head_width);
  if (mask.requires_grad())
    scores =
        engine.record(scores, {scores, mask}, {}, [](Backward& pass) { pass.results = {pass.grad(), pass.grad()}; });
  {
    // _safe_softmax zeroes the rows that are wholly masked, while the scores are still alive.
    Tensor probabilities = softmax(scores, DType::fp32);
    engine.computed(scores.elements, DType::byte);
    scores = std::move(probabilities);
  }
  scores = dropout(scores, call.dropout);
  if (call.samples > 1 && call.heads == call.kv_heads) value = clone(value);
  const Tensor returned_weights = to(scores, call.dtype);
  const Tensor output = matmul(scores, value, call.output_elements(), call.key_tokens());
  return to(output, call.dtype);
}

int64_t backward_scratch_bytes(AttentionKernel kernel, const AttentionCall& call) {
  if (kernel == AttentionKernel::cpu_flash) return 0;
  // Both CUDA kernels sum the queries' gradient in fp32, in tiles, beside one number a row.
  const int64_t rows = call.samples * call.heads * round_up(call.tokens, 128);
  const int64_t sum_bytes = 4 * rows * (round_up(call.head_width, kernel == AttentionKernel::flash ? 32 : 64) + 1);
  // FlashAttention writes the gradients of grouped keys and values for every head, and then sums them.
  return sum_bytes + (call.kv_heads < call.heads ? 2 * rows * call.head_width * bytes_of(call.dtype) : 0);
}

}  // namespace

AttentionKernel choose_kernel(const AttentionCall& call, const AttentionSupport& support) {
  if (!support.has_sdpa) return AttentionKernel::math;
  const int capability = support.compute_capability;
  if (capability == 0)
    return call.dropout > 0 || call.narrower_value_width > 0 || call.mask_needs_gradient ? AttentionKernel::math
                                                                                         : AttentionKernel::cpu_flash;

  const bool is_16_bit = call.dtype != DType::fp32;
  const bool has_less_shared_memory = capability > 80 && capability < 90;
  const bool backward_fits =
      !has_less_shared_memory || call.head_width <= 192 || (call.head_width > 224 && call.dropout == 0);
  if (is_16_bit && capability >= 80 && !call.has_mask && call.narrower_value_width == 0 &&
      call.head_width <= support.widest_flash_head && backward_fits)
    return AttentionKernel::flash;

  const bool is_aligned = call.head_width % (is_16_bit ? 8 : 4) == 0;
  const bool takes_type = call.dtype != DType::bf16 || capability >= 80;
  const bool takes_mask = !call.has_mask || support.efficient_takes_masks;
  return is_aligned && takes_type && takes_mask && call.kv_heads == call.heads ? AttentionKernel::efficient
                                                                               : AttentionKernel::math;
}

Tensor fused_attention(AttentionKernel kernel, const AttentionCall& call, Tensor query, Tensor key, Tensor value,
                       Tensor mask) {
  Engine& engine = *query.engine;
  query = to(query, call.dtype);
  key = to(key, call.dtype);
  value = to(value, call.dtype);
  if (mask) mask = to(mask, call.dtype);
  if (kernel == AttentionKernel::math)
    return math_attention(call, std::move(query), std::move(key), std::move(value), mask);

  // The memory-efficient kernel wants the mask's rows aligned, and each call pads a copy of its own.
  if (mask && kernel == AttentionKernel::efficient && call.key_tokens() % 8 != 0) {
    const int64_t elements = mask.elements / call.key_tokens() * round_up(call.key_tokens(), 8);
    mask = gather(mask, elements);
  }

  // Two products, of which a causal kernel skips half.
  const double effort = attention_effort(kernel == AttentionKernel::flash ? Attention::flash : Attention::sdpa,
                                         !engine.is_cuda, call.tokens);
  const double flops = (mask ? 4 : 2) * (mask && !engine.is_cuda ? 1 : effort) *
                       static_cast<double>(call.score_elements()) * static_cast<double>(call.head_width);
  const Tensor output = kept_result(engine, call.output_elements(), call.dtype,
                                    [&] { engine.recorder.launch_attention(flops, call.dtype); });
  const int64_t rows = kernel == AttentionKernel::efficient ? round_up(call.tokens, 32) : call.tokens;
  const Tensor log_sums =
      kept_result(engine, call.samples * call.heads * rows, DType::fp32, [&] { engine.recorder.launch_pointwise(0); });
  return engine.record(
      output, {query, key, value, mask}, {query, key, value, mask, output, log_sums},
      [flops, scores = call.score_elements(), scratch_bytes = backward_scratch_bytes(kernel, call)](Backward& pass) {
        // Five products.
        pass.engine.recorder.launch_attention(2.5 * flops, pass.grad().dtype);
        for (size_t input = 0; input < 3; ++input)
          pass.results.at(input) = pass.engine.empty(pass.elements_of(input), pass.grad().dtype);
        if (pass.needs(3)) pass.results[3] = pass.engine.empty(scores, pass.grad().dtype);
        pass.engine.scratch(scratch_bytes);
      });
}

}  // namespace headroom::emulation
