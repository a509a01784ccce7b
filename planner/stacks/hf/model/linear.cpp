// torch.nn.Linear, bitsandbytes' two quantised layers, and LoRA around any of them.
#include "planner/stacks/hf/model/modules.h"
#include "support/units.h"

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
    const int64_t values = module.in_width * module.out_width;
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

// MatMul8bitLt keeps its input. It multiplies 8-bit copies into 32-bit sums, and dequantises the matrix for backward.
Tensor int8_linear(const Pass& pass, const LinearModule& module, const Tensor& x) {
  return pass.call(module.base, x, [&] {
    Engine& engine = pass.process.engine;
    const int64_t tokens = x.elements / module.in_width;
    const emulation::Product work =
        emulation::linear_product(engine, tokens, module.in_width, module.out_width, DType::fp16);
    Tensor output;
    {
      const Tensor narrowed = engine.computed(x.elements, DType::byte);
      engine.recorder.launch_product(work);
      const Tensor sums = engine.empty(tokens * module.out_width, DType::fp32);
      output = engine.computed(sums.elements, DType::fp16);
    }
    if (x.dtype != DType::fp16) output = engine.computed(output.elements, x.dtype);
    return engine.record(output, {x}, {x},
                         [work, values = module.in_width * module.out_width](emulation::Backward& backward) {
                           const Tensor dequantized = backward.engine.computed(values, backward.saved(0).dtype);
                           backward.engine.recorder.launch_product(work);
                           backward.results[0] = backward.engine.empty(backward.elements_of(0), dequantized.dtype);
                         });
  });
}

// Unsloth's and axolotl's kernels add the adapter's product into the base's, and save only the input and dropout's
// mask. An MLP's last product does not save even that: its backward pass works the gate out again, in place.
Tensor fused_lora(const Pass& pass, const LinearModule& module, const Tensor& x, bool follows_gate) {
  return pass.call(module.base, x, [&] {
    Engine& engine = pass.process.engine;
    const DType dtype = pass.process.strategy.compute_dtype();
    const int64_t tokens = x.elements / module.in_width;
    const int64_t values = module.in_width * module.out_width;
    const auto multiply = [&engine, values, tokens, dtype,
                           is_quantized = module.base.weight->quantized_values > 0](int64_t width) {
      const Tensor dequantized = engine.computed(is_quantized ? values : 0, dtype);
      engine.recorder.launch_product(emulation::linear_product(engine, tokens, values / width, width, dtype));
      Tensor result = engine.empty(tokens * width, dtype);
      engine.recorder.add_traffic(2 * real(result.bytes()), 2);
      return result;
    };
    const bool drops = pass.process.strategy.lora.dropout > 0 && engine.modes.is_training;
    const Tensor mask = drops ? engine.computed(x.elements, DType::byte) : Tensor();
    const Tensor dropped = drops ? engine.computed(x.elements, x.dtype) : Tensor();
    return engine.record(
        multiply(module.out_width), {x, pass.use(module.adapter_in.weight), pass.use(module.adapter_out.weight)},
        {follows_gate ? Tensor() : x, mask}, [multiply, width = module.in_width](emulation::Backward& backward) {
          backward.results[0] = multiply(width);
          for (const size_t input : {size_t{1}, size_t{2}})
            backward.results.at(input) =
                backward.engine.computed(backward.elements_of(input), backward.node.inputs[input].dtype);
        });
  });
}

// peft's DoraLinearLayer builds the adapter's whole matrix from an identity, to take the norm of each adapted row.
Tensor dora_change(const Pass& pass, const LinearModule& module, const Tensor& x, Tensor base_result) {
  Engine& engine = pass.process.engine;
  const Lora& lora = pass.process.strategy.lora;
  const auto adapt = [&](Tensor input) {
    input = plain_linear(pass, module.adapter_in, input, module.in_width, lora.rank);
    return plain_linear(pass, module.adapter_out, input, lora.rank, module.out_width);
  };
  const int64_t values = module.in_width * module.out_width;
  // The matrix is detached, so its graph holds the identity only until this function returns.
  Tensor identity = engine.computed(module.in_width * module.in_width, module.adapter_in.weight->dtype);
  identity = emulation::lowered(identity);
  Tensor change_matrix = engine.computed(values, identity.dtype);
  change_matrix = emulation::to(change_matrix, x.dtype);
  Tensor matrix = module.base.weight->quantized_values > 0 ? engine.computed(values, module.base.weight->dtype)
                                                           : pass.use(module.base.weight);
  matrix = emulation::to(matrix, x.dtype);
  {
    const Tensor scaled = engine.computed(values, x.dtype);
    engine.computed(values, x.dtype);
  }
  const Tensor scale = pass.call(module.magnitude, x, [&] {
    return emulation::mul(pass.use(module.magnitude.weight), engine.computed(module.out_width, x.dtype));
  });
  const Tensor change = adapt(x);
  // With dropout, the base's product is taken again on what is left of the input.
  if (lora.dropout > 0 && engine.modes.is_training)
    base_result = emulation::linear(x, matrix, {}, module.in_width, module.out_width);
  const Tensor rescaled = emulation::mul(base_result, emulation::add_constant(scale));
  Tensor sum = emulation::mul(change, scale);
  sum = emulation::mul_constant(sum);
  return emulation::add(rescaled, sum);
}

}  // namespace

Tensor Pass::use(Weight* weight) const {
  if (weight == nullptr) return {};
  return {.engine = &process.engine,
          .elements = weight->elements,
          .producer = weight->is_trainable ? &weight->leaf : nullptr,
          .dtype = weight->dtype};
}

Tensor run_linear(const Pass& pass, const LinearModule& module, const Tensor& x, bool follows_gate) {
  const Behaviour& behaviour = pass.process.behaviour;
  const bool is_adapted = module.adapter_in.weight != nullptr && !pass.disables_adapters;
  const bool is_quantized = module.base.weight->quantized_values > 0;
  const bool is_8_bit = is_quantized && behaviour.is_on(Setting::quantization_bits);
  if (is_adapted && behaviour.is_on(Setting::fused_lora) && !is_8_bit && !behaviour.is_on(Setting::dora))
    return fused_lora(pass, module, x, follows_gate && behaviour.fuses(Setting::fused_gate));
  Tensor result = is_8_bit       ? int8_linear(pass, module, x)
                  : is_quantized ? quantized_linear(pass, module, x)
                                 : plain_linear(pass, module.base, x, module.in_width, module.out_width);
  if (!is_adapted) return result;
  return with_adapter(pass, module, x, std::move(result));
}

Tensor with_adapter(const Pass& pass, const LinearModule& module, const Tensor& x, Tensor result) {
  const Behaviour& behaviour = pass.process.behaviour;
  const bool is_quantized = module.base.weight->quantized_values > 0;
  const bool is_8_bit = is_quantized && behaviour.is_on(Setting::quantization_bits);

  const Lora& lora = pass.process.strategy.lora;
  const DType result_dtype = result.dtype;
  if (is_quantized && !is_8_bit && behaviour.is_hf) result = emulation::clone(result);
  const bool leaves_cast_to_autocast = is_quantized && behaviour.is_hf && pass.process.engine.modes.autocast;
  const Tensor input = leaves_cast_to_autocast ? x : emulation::to(x, module.adapter_in.weight->dtype);

  Tensor change = emulation::dropout(input, lora.dropout);
  if (behaviour.is_on(Setting::dora)) {
    change = dora_change(pass, module, change, result);
  } else {
    change = plain_linear(pass, module.adapter_in, change, module.in_width, lora.rank);
    change = plain_linear(pass, module.adapter_out, change, lora.rank, module.out_width);
    change = emulation::mul_constant(change);
  }
  result = emulation::add(result, change);
  change = {};
  return emulation::to(result, result_dtype);
}

}  // namespace headroom::hf
