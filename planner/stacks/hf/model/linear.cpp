// torch.nn.Linear, bitsandbytes' Linear4bit, and peft's LoRA layer around either.
#include "planner/stacks/hf/model/modules.h"

namespace headroom::hf {
namespace {

Tensor plain_linear(const Pass& pass, const Module& module, const Tensor& x, int64_t in_width, int64_t out_width) {
  return pass.call(module, x, [&] {
    Tensor weight = pass.use(module.weight);
    weight.storage = pass.wrapper.saved_with(*module.weight).storage;
    return emulation::linear(x, weight, pass.use(module.bias), in_width, out_width);
  });
}

// MatMul4Bit keeps neither its input nor the dequantised matrix, and dequantises again in the backward pass.
Tensor quantized_linear(const Pass& pass, const LinearModule& module, const Tensor& x) {
  return pass.call(module.base, x, [&] {
    Engine& engine = pass.process.engine;
    const Tensor input = emulation::to(x, pass.process.strategy.compute_dtype());
    const int64_t values = module.base.weight->quantized_values;
    const int64_t tokens = x.elements / module.in_width;
    const auto multiply = [&engine, values, tokens, dtype = input.dtype](int64_t width) {
      const Tensor dequantized = engine.computed(values, dtype);
      engine.recorder.launch_product(emulation::linear_product(engine, tokens, values / width, width, dtype));
      return engine.empty(tokens * width, dtype);
    };
    const Tensor output = engine.record(
        multiply(module.out_width), {input}, {},
        [multiply, width = module.in_width](emulation::Backward& backward) { backward.results[0] = multiply(width); });
    return emulation::to(output, x.dtype);
  });
}

}  // namespace

Tensor Pass::use(Weight* weight) const {
  if (weight == nullptr) return {};
  return {.engine = &process.engine,
          .elements = weight->elements,
          .producer = weight->is_trainable ? &weight->leaf : nullptr,
          .dtype = weight->dtype};
}

Tensor run_linear(const Pass& pass, const LinearModule& module, const Tensor& x) {
  const bool is_quantized = module.base.weight->quantized_values > 0;
  Tensor result = is_quantized ? quantized_linear(pass, module, x)
                               : plain_linear(pass, module.base, x, module.in_width, module.out_width);
  if (module.adapter_in.weight == nullptr) return result;

  const Lora& lora = pass.process.strategy.lora;
  const DType result_dtype = result.dtype;
  const bool is_peft_4_bit = is_quantized && pass.process.behaviour.is_hf;
  if (is_peft_4_bit) result = emulation::clone(result);
  const bool leaves_cast_to_autocast = is_peft_4_bit && pass.process.engine.modes.autocast;
  const Tensor input = leaves_cast_to_autocast ? x : emulation::to(x, module.adapter_in.weight->dtype);

  Tensor change = emulation::dropout(input, lora.dropout);
  change = plain_linear(pass, module.adapter_in, change, module.in_width, lora.rank);
  change = plain_linear(pass, module.adapter_out, change, lora.rank, module.out_width);
  change = emulation::mul_constant(change);
  result = emulation::add(result, change);
  change = {};
  return emulation::to(result, result_dtype);
}

}  // namespace headroom::hf
