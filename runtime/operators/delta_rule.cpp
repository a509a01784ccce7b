// The gated delta rule in chunks (Yang, Kautz and Hatamizadeh, 2024), in fp32. Each head has a state S, and each token
// decays it, adds key x update to it, and reads it with its query. Within a chunk, with a token in each row:
//
//   (I + L) updates = strength (values - entering keys S),  where L = strength (keys keys') decays, below the diagonal
//   outputs         = entering queries S + (queries keys') decays updates
//   next S          = the last token's entering S + (leaving keys)' updates
//
// `decays` is what is left of each token's update at each later one, `entering` what is left of S at each token, and
// `leaving` the last row of `decays`. They are 0 across the start of a sample, so chunks need not follow the samples.
#include <ATen/ops/bmm.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/softplus.h>

#include <limits>

#include "planner/operators/kernel_table.h"
#include "runtime/operators/families.h"

namespace headroom {
namespace {

constexpr int64_t kChunk = kDeltaChunkTokens;
constexpr double kUnitEpsilon = 1e-6;  // This is that of the fla kernels' l2norm, and of transformers'.

at::Tensor turned(const at::Tensor& matrices) { return matrices.transpose(1, 2); }

// Some tokens of a value, to and from fp32 matrices of [chunks x value heads, tokens of a chunk, width].
class ChunkLayout {
 public:
  ChunkLayout(const ops::DeltaRule& shape, int64_t first, int64_t tokens)
      : shape_(shape), first_(first), tokens_(tokens), chunks_(ceil_div(tokens, kChunk)) {}

  int64_t chunks() const { return chunks_; }
  at::Tensor by_chunk(const at::Tensor& matrices) const { return matrices.unflatten(0, {chunks_, -1}); }

  // A value with fewer heads has them repeated.
  at::Tensor load(const at::Tensor& value, int64_t heads) const { return load(value, heads, shape_.value_heads); }
  at::Tensor load(const at::Tensor& value, int64_t heads, int64_t made_heads) const {
    at::Tensor matrices = new_fp32(value, {chunks_ * made_heads, kChunk, value.size(1) / heads});
    if (tokens_ % kChunk != 0) by_chunk(matrices)[-1].zero_();
    pair_up(by_chunk(matrices).unflatten(1, {heads, -1}), value,
            [](const at::Tensor& own, const at::Tensor& rows) { own.copy_(rows); });
    return matrices;
  }

  // The heads that were repeated are summed.
  void store(const at::Tensor& matrices, const at::Tensor& value, int64_t heads) const {
    const at::Tensor grouped = by_chunk(matrices).unflatten(1, {heads, -1});
    pair_up(grouped.size(2) > 1 ? grouped.sum(2, true) : grouped, value,
            [](const at::Tensor& own, const at::Tensor& rows) { rows.copy_(own); });
  }

 private:
  template <typename Visit>
  void pair_up(const at::Tensor& grouped, const at::Tensor& value, const Visit& visit) const {
    const at::Tensor own = grouped.permute({0, 3, 1, 2, 4});
    const at::Tensor rows = value.narrow(0, first_, tokens_).unflatten(1, {grouped.size(1), 1, -1});
    const int64_t whole = tokens_ / kChunk;
    if (whole > 0) visit(own.narrow(0, 0, whole), rows.narrow(0, 0, whole * kChunk).unflatten(0, {whole, kChunk}));
    if (whole < chunks_) visit(own[whole].narrow(0, 0, tokens_ % kChunk), rows.slice(0, whole * kChunk));
  }

  const ops::DeltaRule& shape_;
  int64_t first_;
  int64_t tokens_;
  int64_t chunks_;
};

// Vectors that were scaled to a length of 1.
struct UnitVectors {
  at::Tensor values;
  at::Tensor factors;

  explicit UnitVectors(at::Tensor vectors)
      : values(std::move(vectors)), factors(row_dots(values, values).add_(kUnitEpsilon).rsqrt_()) {
    values.mul_(factors);
  }
  at::Tensor pass_back(const at::Tensor& gradient) const {
    return gradient.addcmul_(values, row_dots(gradient, values), -1).mul_(factors);
  }
};

// The queries' scale, one over the root of their width, is applied to the outputs.
class Slab {
 public:
  Slab(const OperatorCall& call, int64_t index, const at::Tensor& first_state)
      : call_(call),
        shape_(call.op.as<ops::DeltaRule>()),
        layout_(
            shape_, index * delta_slab_tokens(call.context),
            std::min(delta_slab_tokens(call.context), call.batch.tokens() - (index * delta_slab_tokens(call.context)))),
        queries_(layout_.load(parts_of(call.inputs[0])[0], shape_.key_heads)),
        keys_(layout_.load(parts_of(call.inputs[0])[1], shape_.key_heads)),
        values_(layout_.load(parts_of(call.inputs[0])[2], shape_.value_heads)),
        strengths_(layout_.load(call.inputs[1], shape_.value_heads).sigmoid_()),
        steps_(layout_.load(call.inputs[2], shape_.value_heads)),
        rates_(fp32_copy(call.weight()).exp_().neg_().view({-1, 1, 1})) {
    layout_.by_chunk(steps_).add_(fp32_copy(call.parameter(ParameterRole::bias)).view({-1, 1, 1}));
    find_decays();
    const at::Tensor& keys = keys_.values;
    key_products_ = keys.bmm(turned(keys)).mul_(decays_).tril_(-1);
    attention_ = queries_.values.bmm(turned(keys)).mul_(decays_);
    const at::Tensor identity = new_fp32(keys, {kChunk, kChunk}).fill_(1).tril_().triu_();
    inverse_ = at::linalg_solve_triangular(key_products_.mul(strengths_), identity, /*upper=*/false, /*left=*/true,
                                           /*unitriangular=*/true);
    updates_ = inverse_.bmm(values_.mul(strengths_));
    state_weights_ = inverse_.bmm(keys.mul(strengths_.mul(entering_)));
    leaving_keys_ = keys.mul(leaving());
    pass_states_on(first_state);
  }

  at::Tensor last_state() const { return states_[-1]; }

  void write_output(const at::Tensor& output) const {
    const at::Tensor read = queries_.values.bmm(entering_states()).mul_(entering_);
    layout_.store(read.baddbmm_(attention_, updates_, query_scale(), query_scale()), output, shape_.value_heads);
  }

  // The gradient of the state after the slab becomes that of the state before it.
  void backward(const at::Tensor& state_gradient, const Tensors& results) const {
    const at::Tensor& keys = keys_.values;
    const at::Tensor& queries = queries_.values;
    const at::Tensor incoming = layout_.load(call_.output_gradients.front(), shape_.value_heads).mul_(query_scale());
    const at::Tensor of_updates = turned(attention_).bmm(incoming);
    const at::Tensor of_next_states = pass_states_back(incoming, of_updates, state_gradient);
    const at::Tensor of_right_side = turned(inverse_).bmm(of_updates);

    // These three are the gradients of the products of the queries and keys with a state.
    const at::Tensor of_queries = incoming.bmm(turned(entering_states()));
    const at::Tensor of_erasing = of_right_side.bmm(turned(entering_states()));
    const at::Tensor of_keys = updates_.bmm(turned(of_next_states));
    const at::Tensor erased = row_dots(of_erasing, keys);
    const at::Tensor of_leaving = row_dots(of_keys, keys).mul_(leaving());
    const at::Tensor of_entering = row_dots(of_queries, queries).addcmul_(erased, strengths_, -1);
    of_entering.select(1, -1).add_(row_dots(of_next_states.flatten(1), entering_states().flatten(1)));
    of_queries.mul_(entering_);
    of_keys.mul_(leaving()).addcmul_(of_erasing, strengths_.mul(entering_), -1);

    const at::Tensor of_lower = of_right_side.bmm(turned(updates_)).neg_().tril_(-1);
    const at::Tensor of_attention = incoming.bmm(turned(updates_));
    const at::Tensor of_strengths =
        row_dots(of_right_side, values_).addcmul_(erased, entering_, -1).add_(row_dots(of_lower, key_products_));
    const at::Tensor of_log_decays = of_attention.mul(attention_).addcmul_(of_lower.mul_(strengths_), key_products_);
    of_log_decays.select(1, -1).add_(of_leaving.squeeze(2));
    of_queries.baddbmm_(of_attention.mul_(decays_), keys);
    of_keys.baddbmm_(turned(of_attention), queries).baddbmm_(of_lower.mul_(decays_).add(turned(of_lower)), keys);

    const Tensors parts = parts_of(results[0]);
    layout_.store(queries_.pass_back(of_queries), parts[0], shape_.key_heads);
    layout_.store(keys_.pass_back(of_keys), parts[1], shape_.key_heads);
    layout_.store(of_right_side.mul_(strengths_), parts[2], shape_.value_heads);
    layout_.store(at::sigmoid_backward(of_strengths, strengths_), results[1], shape_.value_heads);
    pass_decays_back(
        of_entering.mul_(entering_).add_(of_log_decays.sum(2, true)).sub_(turned(of_log_decays.sum(1, true))),
        results[2]);
  }

 private:
  Tensors parts_of(const at::Tensor& joined) const {
    const int64_t key_columns = shape_.key_heads * shape_.key_width;
    return joined.split_with_sizes({key_columns, key_columns, shape_.value_heads * shape_.value_width}, 1);
  }
  double query_scale() const { return 1 / std::sqrt(real(shape_.key_width)); }
  at::Tensor leaving() const { return decays_.select(1, -1).unsqueeze(2); }
  at::Tensor entering_states() const { return states_.narrow(0, 0, layout_.chunks()).flatten(0, 1); }
  // A product with this is a running sum, which LibTorch's cumsum does not take in a fixed order on a GPU.
  at::Tensor upper_ones() const { return new_fp32(steps_, {kChunk, kChunk}).fill_(1).triu_(); }
  at::Tensor log_decays() const { return layout_.by_chunk(at::softplus(steps_)).mul_(rates_).flatten(0, 1); }

  void find_decays() {
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    const at::Tensor positions = layout_.load(call_.batch.positions().unsqueeze(1), 1, 1).unsqueeze(1);
    const at::Tensor places = indices_below(kChunk, steps_, at::kFloat).unsqueeze(1);
    const at::Tensor distances = places.sub(places.t());
    const at::Tensor totals = log_decays().squeeze(2).mm(upper_ones()).unsqueeze(2);
    decays_ = totals.sub(turned(totals));
    layout_.by_chunk(decays_).masked_fill_(distances.gt(positions).bitwise_or_(distances.lt(0)), kNever).exp_();
    entering_ = layout_.by_chunk(totals).masked_fill_(positions.le(places), kNever).exp_().flatten(0, 1);
  }

  // These loops over the chunks are all that runs in sequence.
  void pass_states_on(const at::Tensor& first_state) {
    states_ = new_fp32(first_state, {layout_.chunks() + 1, shape_.value_heads, shape_.key_width, shape_.value_width});
    states_[0].copy_(first_state);
    for (int64_t chunk = 0; chunk < layout_.chunks(); ++chunk) {
      const auto own = [&](const at::Tensor& matrices) { return layout_.by_chunk(matrices)[chunk]; };
      own(updates_).baddbmm_(own(state_weights_), states_[chunk], 1, -1);
      at::Tensor next = states_[chunk + 1];
      at::mul_out(next, states_[chunk], own(entering_).slice(1, -1))
          .baddbmm_(turned(own(leaving_keys_)), own(updates_));
    }
  }

  // Returns the gradient of the state after each chunk, and completes that of the updates.
  at::Tensor pass_states_back(const at::Tensor& incoming, const at::Tensor& of_updates,
                              const at::Tensor& state_gradient) const {
    const at::Tensor gradients = new_like(states_);
    at::Tensor entering = gradients.narrow(0, 0, layout_.chunks()).flatten(0, 1);
    at::bmm_out(entering, turned(queries_.values.mul(entering_)), incoming);
    gradients[-1].copy_(state_gradient);
    for (int64_t chunk = layout_.chunks(); chunk-- > 0;) {
      const auto own = [&](const at::Tensor& matrices) { return layout_.by_chunk(matrices)[chunk]; };
      own(of_updates).baddbmm_(own(leaving_keys_), gradients[chunk + 1]);
      gradients[chunk]
          .addcmul_(gradients[chunk + 1], own(entering_).slice(1, -1))
          .baddbmm_(turned(own(state_weights_)), own(of_updates), 1, -1);
    }
    state_gradient.copy_(gradients[0]);
    return gradients.slice(0, 1).flatten(0, 1);
  }

  void pass_decays_back(const at::Tensor& of_totals, const at::Tensor& result) const {
    const at::Tensor gradient = of_totals.squeeze(2).mm(upper_ones().t()).unsqueeze(2);
    const auto add_by_head = [this](const at::Tensor& total, const at::Tensor& terms) {
      if (total.defined()) total.add_(layout_.by_chunk(terms).sum({0, 2, 3}));
    };
    add_by_head(call_.weight_gradient(), gradient.mul(log_decays()));
    layout_.by_chunk(gradient.mul_(steps_.sigmoid())).mul_(rates_);
    add_by_head(call_.gradient_of(ParameterRole::bias), gradient);
    layout_.store(gradient, result, shape_.value_heads);
  }

  const OperatorCall& call_;
  const ops::DeltaRule& shape_;
  ChunkLayout layout_;
  UnitVectors queries_;
  UnitVectors keys_;
  at::Tensor values_;
  at::Tensor strengths_;
  at::Tensor steps_;  // A token's log decay is its head's rate times the softplus of this.
  at::Tensor rates_;
  at::Tensor decays_;
  at::Tensor entering_;
  at::Tensor key_products_;  // This is L without the strengths.
  at::Tensor attention_;
  at::Tensor inverse_;  // It is the inverse of I + L.
  at::Tensor updates_;
  at::Tensor state_weights_;  // The updates lose this times S.
  at::Tensor leaving_keys_;
  at::Tensor states_;  // This has the state before each chunk, and after the last.
};

}  // namespace

Tensors delta_rule_forward(const OperatorCall& call) {
  const auto& shape = call.op.as<ops::DeltaRule>();
  const at::Tensor output = at::empty({call.batch.tokens(), call.output_widths.front()}, call.inputs[0].options());
  const int64_t slabs = ceil_div(call.batch.tokens(), delta_slab_tokens(call.context));
  const at::Tensor states = new_fp32(output, {slabs, shape.value_heads, shape.key_width, shape.value_width});
  states[0].zero_();
  for (int64_t index = 0; index < slabs; ++index) {
    const Slab slab(call, index, states[index]);
    slab.write_output(output);
    if (index + 1 < slabs) states[index + 1].copy_(slab.last_state());
  }
  return {output, states};
}

Tensors delta_rule_backward(const OperatorCall& call) {
  Tensors results = {new_like(call.inputs[0]), new_like(call.inputs[1]), new_like(call.inputs[2])};
  const at::Tensor& states = call.saved.front();
  const at::Tensor state_gradient = new_like(states[0]).zero_();
  for (int64_t index = states.size(0); index-- > 0;) Slab(call, index, states[index]).backward(state_gradient, results);
  return results;
}

}  // namespace headroom
