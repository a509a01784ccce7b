// From the projections' outputs to the input of the output projection: RoPE, the cache, and the three ways to attend.
#include "planner/stacks/hf/model/modules.h"

namespace headroom::hf {
namespace {

using emulation::AttentionCall;
using emulation::AttentionKernel;

// A batched product needs samples and heads as one dimension, which takes a copy unless the heads already lie so.
Tensor batched(const Tensor& x, const AttentionCall& call, bool is_head_major) {
  return call.samples > 1 && !is_head_major ? emulation::clone(x) : x;
}

// Each row gets its head's sink as one more score, and is lowered by its largest.
Tensor softmax_with_sinks(const Tensor& scores, Tensor sinks, const AttentionCall& call) {
  Engine& engine = *scores.engine;
  const int64_t rows = scores.elements / call.tokens;
  sinks = emulation::expanded(sinks, rows);
  Tensor joined = emulation::cat(scores, sinks);
  {
    const Tensor places = engine.empty(8 * rows, DType::byte);
    const Tensor largest = engine.record(engine.computed(rows, joined.dtype), {joined}, {places},
                                         [](emulation::Backward& pass) { pass.make_all(); });
    // The gradient of what is subtracted is negated in full before it is summed.
    joined = engine.record(
        engine.computed(joined.elements, joined.dtype), {joined, largest}, {}, [](emulation::Backward& pass) {
          pass.results = {pass.grad(), pass.engine.computed(pass.grad().elements, pass.grad().dtype)};
        });
  }
  return emulation::slice(emulation::softmax(joined, joined.dtype), scores.elements);
}

Attended eager_attention(const Pass& pass, const ops::Attention& op, const AttentionCall& call, const Heads& heads,
                         const Tensor& mask, const Tensor& sinks) {
  const Behaviour& behaviour = pass.process.behaviour;
  const Dialect& dialect = behaviour.dialect;
  Tensor scores;
  {
    const auto operand = [&](const Tensor& x, bool is_head_major) {
      return batched(emulation::lowered(dialect.has_fp32_scores ? emulation::to(x, DType::fp32) : x), call,
                     is_head_major);
    };
    const Tensor query = operand(heads.query, heads.query_is_head_major);
    const Tensor key = operand(heads.key, heads.query_is_head_major || heads.keys_are_head_major);
    scores = emulation::matmul(query, key, call.score_elements(), call.head_width);
  }
  scores = emulation::mul_constant(scores);
  if (op.softcap > 0) scores = run_softcap(std::move(scores));
  scores = mask ? emulation::add(scores, mask) : emulation::mul_constant(scores);
  if (!behaviour.reaches(dialect.clamped_scores_until)) scores = emulation::maximum(scores);

  const bool is_fp32 = behaviour.is_hf && behaviour.reaches(dialect.fp32_softmax_since);
  Tensor probabilities = sinks ? softmax_with_sinks(scores, sinks, call)
                               : emulation::softmax(scores, is_fp32 ? DType::fp32 : scores.dtype);
  probabilities = emulation::to(probabilities, dialect.has_fp32_scores ? heads.value.dtype : heads.query.dtype);
  scores = {};
  probabilities = emulation::dropout(probabilities, op.dropout);

  Tensor output = batched(emulation::lowered(heads.value), call, heads.keys_are_head_major);
  output = emulation::matmul(probabilities, output, call.output_elements(), call.tokens);
  if (call.samples > 1) output = emulation::transposed(output);
  return {emulation::clone(output), probabilities};
}

// With padding, flash-attn packs the real tokens before its kernel and spreads them out again after it.
Tensor flash_attention(const Pass& pass, const ops::Attention& op, const AttentionCall& call, const Heads& heads) {
  const bool is_padded = pass.process.behaviour.is_on(Setting::padded);
  std::array inputs = {heads.query, heads.key, heads.value};
  const int64_t output_elements = call.samples * call.tokens * op.shape.heads * op.shape.value_width();
  if (op.shape.narrower_value_width > 0) inputs[2] = emulation::gather(heads.value, heads.key.elements);
  for (Tensor& input : inputs) {
    input = emulation::to(input, call.dtype);
    if (is_padded) input = emulation::gather(input, input.elements);
  }
  const Tensor output = emulation::fused_attention(AttentionKernel::flash, call, inputs[0], inputs[1], inputs[2], {});
  return is_padded || output_elements < output.elements ? emulation::gather(output, output_elements) : output;
}

Tensor sdpa(const Pass& pass, const AttentionCall& call, Heads heads, const Tensor& mask) {
  const Behaviour& behaviour = pass.process.behaviour;
  if (behaviour.has(Trait::always_makes_sdpa_inputs_contiguous)) {
    if (!heads.query_is_head_major) heads.query = emulation::clone(heads.query);
    if (!heads.keys_are_head_major) heads.key = emulation::clone(heads.key);
    if (!heads.keys_are_head_major) heads.value = emulation::clone(heads.value);
    heads.query_is_head_major = true;
  }
  const AttentionKernel kernel = behaviour.attention_kernel(call);
  const Tensor output =
      emulation::fused_attention(kernel, call, heads.query, heads.key, heads.value, call.has_mask ? mask : Tensor());
  // The flash kernels lay their output out as the queries are, and the projection needs it token by token.
  const bool is_head_major =
      kernel == AttentionKernel::math || (kernel != AttentionKernel::efficient && heads.query_is_head_major);
  return is_head_major ? emulation::clone(output) : output;
}

}  // namespace

// x * cos + rotate_half(x) * sin, on the leading part of each head.
Tensor run_rope(const Pass& pass, const ops::Rotation& rope, const Tensor& x) {
  const Behaviour& behaviour = pass.process.behaviour;
  if (behaviour.fuses(Setting::fused_rope)) return emulation::mul_constant(x);
  const RopeTable& table = *std::ranges::find(pass.rope_tables, rope.rotary_width, &RopeTable::rotary_width);
  const int64_t rotated_elements = x.elements / rope.head_width * rope.rotary_width;
  const bool is_partial = rotated_elements < x.elements;
  const Tensor part = is_partial ? emulation::slice(x, rotated_elements) : x;
  const Tensor rest = is_partial ? emulation::slice(x, x.elements - rotated_elements) : Tensor();

  Tensor result = emulation::mul(part, table.cosines);
  const Tensor first_half = emulation::slice(part, rotated_elements / 2);
  Tensor turned = emulation::slice(part, rotated_elements - first_half.elements);
  turned = emulation::mul_constant(turned);
  turned = emulation::cat(turned, first_half);
  turned = emulation::mul(turned, table.sines);
  result = emulation::add(result, turned);
  turned = {};
  if (behaviour.dialect.has_fp32_rope) result = emulation::to(result, x.dtype);
  if (is_partial) return emulation::cat(result, rest);
  return behaviour.dialect.concatenates_after_rope ? emulation::clone(result) : result;
}

Attended run_attention(const Pass& pass, const ops::Attention& op, std::array<const ops::Rotation*, 2> ropes,
                       Weight* sinks, Tensor query, Tensor key, Tensor value) {
  const Behaviour& behaviour = pass.process.behaviour;
  AttentionCall call = behaviour.attention_call(op, pass.samples, pass.length);
  if (!pass.process.engine.modes.is_training) call.dropout = 0;
  Heads heads{std::move(query), std::move(key), std::move(value)};
  {
    const Tensor rotated = ropes[0] != nullptr ? run_rope(pass, *ropes[0], heads.query) : heads.query;
    if (ropes[1] != nullptr) heads.key = run_rope(pass, *ropes[1], heads.key);
    heads.query = rotated;
  }
  heads.query_is_head_major = behaviour.dialect.concatenates_after_rope;
  return attend(pass, op, call, std::move(heads), op.shape.window_tokens > 0 ? pass.window_mask : pass.mask, sinks);
}

Attended attend(const Pass& pass, const ops::Attention& op, const AttentionCall& call, Heads heads, const Tensor& mask,
                Weight* sinks) {
  const Behaviour& behaviour = pass.process.behaviour;
  if (pass.key_value_cache != nullptr) {
    for (Tensor* cached : {&heads.key, &heads.value}) {
      if (behaviour.has(Trait::cache_copies_keys)) *cached = emulation::clone(*cached);
      cached->count_as(MemoryKind::activations);
      pass.key_value_cache->push_back(*cached);
    }
    heads.keys_are_head_major = behaviour.has(Trait::cache_copies_keys);
  }

  const std::array unrepeated = {heads.key, heads.value};
  if (const int64_t times = call.kv_heads / op.shape.kv_heads; times > 1) {
    // A single head is repeated without a copy.
    heads.keys_are_head_major = op.shape.kv_heads > 1;
    for (Tensor* repeated : {&heads.key, &heads.value})
      *repeated = heads.keys_are_head_major ? emulation::repeat(*repeated, times)
                                            : emulation::expanded(*repeated, repeated->elements * times);
  }
  switch (behaviour.attention_for(op)) {
    case Attention::eager:
      return eager_attention(pass, op, call, heads, mask, pass.use(sinks));
    case Attention::flash:
      return {flash_attention(pass, op, call, heads)};
    case Attention::sdpa:
      break;
  }
  return {sdpa(pass, call, heads, mask)};
}

}  // namespace headroom::hf
