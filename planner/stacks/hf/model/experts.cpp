// A mixture of experts: its router, and each of transformers' ways to run the experts.
// What is saved for backward is the same however tokens are routed. A loop's temporaries are not, so loops get the
// worst routing, in which every token goes to the same experts.
#include "planner/stacks/hf/model/modules.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

using emulation::Backward;

// transformers weighs and sums the experts' outputs in pieces of this size.
constexpr int64_t kWeightedPieceBytes = 256 * kMiB;

// gate.clamp() * sigmoid(alpha * gate.clamp()) * (up.clamp() + 1)
Tensor clamped_gate(const Tensor& gate_up) {
  Tensor gate = emulation::slice(gate_up, gate_up.elements / 2);
  Tensor up = emulation::slice(gate_up, gate.elements);
  gate = emulation::saving_input(gate);
  up = emulation::saving_input(up);
  Tensor activated = emulation::mul_constant(gate);
  activated = emulation::saving_output(activated);
  activated = emulation::mul(gate, activated);
  return emulation::mul(emulation::add_constant(up), activated);
}

Tensor gated(const Pass& pass, const ops::Experts& op, const Tensor& gate, const std::function<Tensor()>& make_up) {
  const Tensor activated =
      pass.process.behaviour.fuses(Setting::fused_gate) ? gate : run_activation(pass, op.function, gate);
  return run_gate(pass, activated, make_up());
}

Tensor gated(const Pass& pass, const ops::Experts& op, const Tensor& gate_up) {
  if (op.clamp > 0) return clamped_gate(gate_up);
  const auto halves = emulation::split(gate_up, std::array{gate_up.elements / 2, gate_up.elements / 2});
  return gated(pass, op, halves[0], [&halves] { return halves[1]; });
}

// The wrapper's hooks see the weights of both products, and their adapters, as those of one module.
template <typename Forward>
Tensor call_experts(const Pass& pass, const OperatorModules& modules, const Tensor& x, const Forward& forward) {
  const auto both = [&modules](Module LinearModule::* part) {
    return Module{(modules[0].*part).weight, (modules[1].*part).weight};
  };
  const auto with_biases = [&] {
    return modules[0].base.bias == nullptr ? forward()
                                           : pass.call({modules[0].base.bias, modules[1].base.bias}, x, forward);
  };
  const auto with_matrices = [&] { return pass.call(both(&LinearModule::base), x, with_biases); };
  if (modules[0].adapter_in.weight == nullptr && modules[1].adapter_in.weight == nullptr) return with_matrices();
  return pass.call(both(&LinearModule::adapter_in), x,
                   [&] { return pass.call(both(&LinearModule::adapter_out), x, with_matrices); });
}

// One product for all experts. grouped_mm sorts the tokens by expert, and batched_mm copies a matrix for every token.
Tensor all_at_once(const Pass& pass, const ops::Experts& op, const OperatorModules& modules,
                   const std::array<Tensor, 2>& weights, const Tensor& x, const Tensor& shares) {
  Engine& engine = pass.process.engine;
  const int64_t routed = shares.elements;
  const bool is_grouped = pass.process.behaviour.choice<ExpertKernel>(Setting::experts) == ExpertKernel::grouped_mm;
  // Autocast does not know the grouped product, which works in the weights' type.
  const Scoped casting(engine.modes.autocast, is_grouped ? std::nullopt : engine.modes.autocast);
  Tensor biases;  // Each row's is gathered, added in place, and held until the next product's.
  const auto multiply = [&](size_t which, Tensor rows) {
    const LinearModule& module = modules[which];
    Tensor weight = weights.at(which);
    if (is_grouped) {
      rows = emulation::to(rows, weight.dtype);
      if (!weight.storage && !op.weight_is_in_by_out)
        weight.storage = pass.wrapper.held_by_view(*module.base.weight).storage;
    } else {
      weight = emulation::gather(weight, routed * module.in_width * module.out_width);
    }
    if (module.base.bias != nullptr) biases = emulation::gather(pass.use(module.base.bias), routed * module.out_width);
    Tensor product = emulation::matmul(rows, weight, routed * module.out_width, module.in_width);
    if (!biases) return product;
    return engine.record(product, {product, biases}, {},
                         [](Backward& backward) { backward.results = {backward.grad(), backward.grad()}; });
  };
  // The rows' sources, their order, and the router's choices are each kept as int64.
  const Tensor indices = engine.computed(routed * 3 * 8, DType::byte);
  const Tensor sorted = emulation::gather(x, routed * modules[0].in_width, indices);
  Tensor state = multiply(0, sorted);
  state = gated(pass, op, state);
  state = multiply(1, state);
  // index_copy_ puts the rows back in the tokens' order, and saves its source.
  if (is_grouped) state = emulation::saving_input(state);
  state = weighted_sum(state, shares, op.shape.per_token);
  return emulation::to(state, x.dtype);
}

// Equal experts run in groups. The last groups get every token, and each expert of the others gets one.
Tensor in_a_loop(const Pass& pass, const ops::Experts& op, int64_t groups, const Tensor& x, const Tensor& shares,
                 const std::function<Tensor(int64_t, const Tensor&)>& run_group) {
  Engine& engine = pass.process.engine;
  const int64_t copies = op.shape.count / groups;
  const int64_t busy_groups = std::min(groups, op.shape.per_token);
  const int64_t launches_before = engine.recorder.mark().launches;
  Tensor sum = engine.computed(x.elements, x.dtype);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t rows = group < groups - busy_groups ? copies : ceil_div(shares.elements, busy_groups);
    const Tensor input = emulation::gather(x, x.elements / pass.tokens() * rows);
    Tensor state = run_group(group, input);
    state = emulation::mul(state, emulation::gather(shares, rows));
    state = emulation::to(state, x.dtype);
    // index_add_
    sum = engine.record(sum, {sum, state}, {state}, [](Backward& backward) {
      backward.results = {backward.grad(), backward.engine.computed(backward.elements_of(1), backward.grad().dtype)};
    });
  }
  // Each expert of a group has launches of its own, and the backward pass has about twice as many.
  const double more_launches = real((engine.recorder.mark().launches - launches_before) * (copies - 1));
  engine.recorder.add_traffic(0, more_launches);
  if (more_launches > 0)
    engine.on_backward([&engine, more_launches] { engine.recorder.add_traffic(0, 2 * more_launches); });
  return sum;
}

Tensor looped_over_modules(const Pass& pass, const ops::Experts& op, const OperatorModules& modules, const Tensor& x,
                           const Tensor& shares) {
  return in_a_loop(pass, op, std::ssize(modules) / 3, x, emulation::to(shares, x.dtype),
                   [&](int64_t group, const Tensor& input) {
                     const auto first = static_cast<size_t>(3 * group);
                     Tensor state = run_linear(pass, modules[first], input);
                     state = gated(pass, op, state, [&] { return run_linear(pass, modules[first + 1], input); });
                     return run_linear(pass, modules[first + 2], state);
                   });
}

// The gradient of each expert's slice is spread into zeros of the whole parameter's size.
Tensor looped_over_slices(const Pass& pass, const ops::Experts& op, const OperatorModules& modules,
                          const std::array<Tensor, 2>& weights, const Tensor& x, const Tensor& shares) {
  return in_a_loop(pass, op, expert_groups(op.shape), x, shares, [&](int64_t /*group*/, const Tensor& input) {
    const auto multiply = [&](size_t which, const Tensor& rows) {
      const LinearModule& module = modules[which];
      const Tensor matrix = emulation::slice(weights.at(which), module.in_width * module.out_width);
      Tensor product = emulation::linear(rows, matrix, {}, module.in_width, module.out_width);
      if (module.base.bias == nullptr) return product;
      return emulation::add(product, emulation::slice(pass.use(module.base.bias), module.out_width));
    };
    Tensor state = multiply(0, input);
    state = gated(pass, op, state);
    return multiply(1, state);
  });
}

Tensor scores_of(const Pass& pass, const ops::Route& op, const LinearModule& router, const Tensor& x) {
  if (router.in_width == 0) return x;
  if (!pass.process.behaviour.has_fused_experts() && !op.scores_in_fp32) return run_linear(pass, router, x);
  const auto multiply = [&] {
    Tensor weight = adapted(pass, router);
    const Tensor input = op.scores_in_fp32 ? emulation::to(x, DType::fp32) : x;
    if (op.scores_in_fp32) weight = emulation::to(weight, DType::fp32);
    return emulation::linear(input, weight, pass.use(router.base.bias), router.in_width, router.out_width);
  };
  const auto with_matrix = [&] { return pass.call(router.base, x, multiply); };
  return router.adapter_in.weight == nullptr
             ? with_matrix()
             : pass.call({router.adapter_in.weight, router.adapter_out.weight}, x, with_matrix);
}

}  // namespace

Tensor adapted(const Pass& pass, const LinearModule& module) {
  Tensor weight = pass.use(module.base.weight);
  if (module.adapter_in.weight == nullptr || pass.disables_adapters) return weight;
  Engine& engine = pass.process.engine;
  const std::array factors = {emulation::to(pass.use(module.adapter_in.weight), weight.dtype),
                              emulation::to(pass.use(module.adapter_out.weight), weight.dtype)};
  return engine.record(engine.computed(module.copies * module.in_width * module.out_width, weight.dtype),
                       {factors[0], factors[1]}, {factors[0], factors[1]},
                       [](Backward& backward) { backward.make_all(); });
}

Tensor weighted_sum(const Tensor& rows, const Tensor& shares, int64_t per_token) {
  const auto of_piece = [per_token](const Tensor& some_rows, const Tensor& their_shares) {
    Tensor sum = emulation::mul(some_rows, their_shares);
    sum = emulation::sum(sum, some_rows.elements / per_token);
    return emulation::to(sum, some_rows.dtype);
  };
  const int64_t piece_elements = kWeightedPieceBytes / bytes_of(emulation::promoted(rows.dtype, shares.dtype));
  if (rows.elements <= piece_elements || !(rows.requires_grad() || shares.requires_grad()))
    return of_piece(rows, shares);
  // One piece is played in full, and the others leave only their results and their gradients.
  const auto pieces = emulation::split(rows, std::array{piece_elements, rows.elements - piece_elements});
  const Tensor others = rows.engine->record(rows.engine->computed(pieces[1].elements / per_token, rows.dtype),
                                            {pieces[1]}, {}, [](Backward& backward) { backward.make_all(); });
  return emulation::cat(others, of_piece(pieces[0], shares));
}

Tensor run_router(const Pass& pass, const ops::Route& op, const LinearModule& router, const Tensor& x) {
  Tensor shares = scores_of(pass, op, router, x);
  const DType scores_dtype = shares.dtype;
  if (op.routing == Routing::softmax) shares = emulation::softmax(shares, DType::fp32);
  if (op.routing == Routing::sigmoid) shares = emulation::saving_output(shares);
  shares = emulation::gather(shares, pass.tokens() * op.shape.per_token);
  shares = emulation::saving_input(shares);
  if (router.in_width == 0) {
    shares = pass.call(router.base, x, [&] {
      return emulation::mul(shares, emulation::gather(pass.use(router.base.weight), shares.elements));
    });
  }
  return op.keeps_fp32_shares ? shares : emulation::to(shares, scores_dtype);
}

Tensor run_experts(const Pass& pass, const ops::Experts& op, const OperatorModules& modules, const Tensor& x,
                   const Tensor& shares) {
  const Behaviour& behaviour = pass.process.behaviour;
  if (!behaviour.has_fused_experts()) return looped_over_modules(pass, op, modules, x, shares);
  return call_experts(pass, modules, x, [&] {
    const std::array weights = {adapted(pass, modules[0]), adapted(pass, modules[1])};
    return behaviour.choice<ExpertKernel>(Setting::experts) == ExpertKernel::eager
               ? looped_over_slices(pass, op, modules, weights, x, shares)
               : all_at_once(pass, op, modules, weights, x, shares);
  });
}

}  // namespace headroom::hf
