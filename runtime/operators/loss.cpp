// The output projection and cross-entropy, a chunk of tokens at a time. Each token's weight in the update's mean is
// known beforehand, so a chunk's logits become their own gradient in place, and are gone before the next chunk.
#include <ATen/ops/amax.h>
#include <ATen/ops/div.h>
#include <ATen/ops/gather.h>
#include <ATen/ops/neg.h>
#include <ATen/ops/sum.h>

#include <algorithm>

#include "runtime/operators/cuda_kernels.h"
#include "runtime/operators/kernels.h"

namespace headroom {
namespace {

// The logits become their gradient: weight x (softmax - one-hot). `vectors` is room for three columns.
void add_cross_entropy(const at::Tensor& loss_sum, const at::Tensor& logits, const at::Tensor& labels,
                       const at::Tensor& weights, const at::Tensor& vectors) {
  at::Tensor totals = vectors[0];
  if (takes_own_kernels(logits)) {
    if (cuda::takes(logits)) {
      cuda::run_cross_entropy(logits, labels, weights, totals);
    } else {
      cpu::cross_entropy({logits.size(0), logits.size(1)}, floats_of(logits), labels.data_ptr<int64_t>(),
                         floats_of(weights), floats_of(totals));
    }
    loss_sum.add_(totals.sum());
    return;
  }
  at::Tensor label_logits = vectors[1];
  at::Tensor factors = vectors[2];
  logits.sub_(at::amax_out(totals, logits, 1, /*keepdim=*/true));
  at::gather_out(label_logits, logits, 1, labels);
  at::sum_out(totals, logits.exp_(), 1, /*keepdim=*/true);
  at::div_out(factors, weights, totals);
  loss_sum.addmv_(totals.log_().sub_(label_logits).t(), weights.squeeze(1));
  logits.mul_(factors).scatter_add_(1, labels, at::neg_out(factors, weights));
}

// The same, where a rank has only its part of the vocabulary. The ranks share one number for each token, and the
// loss of a token is added by the rank that has its label.
class PartialCrossEntropy {
 public:
  PartialCrossEntropy(const OperatorCall& call, int64_t chunk_tokens)
      : call_(call),
        real_columns_(std::max<int64_t>(0, call.op.uncut_size - (call.tensor_rank * call.weight.size(0)))),
        labels_(own_rows(call, call.batch.labels(), call.weight.size(0))),
        own_weights_(fp32_copy(call.batch.target_weights()).masked_fill_(labels_.is_foreign, 0)),
        shared_(new_fp32(own_weights_, {(call.context.tensor_ranks + 1) * chunk_tokens})) {}

  void add(int64_t first, const at::Tensor& logits, const at::Tensor& vectors) const {
    // Finite, since a rank may have nothing but padding.
    constexpr double kNeverChosen = -1e30;
    const int64_t count = logits.size(0);
    const int64_t ranks = call_.context.tensor_ranks;
    const auto chunk_of = [&](const at::Tensor& values) { return values.narrow(0, first, count).unsqueeze(1); };
    at::Tensor maxima = vectors[0];
    at::Tensor label_logits = vectors[1];
    at::Tensor totals = vectors[2];
    at::Tensor own = shared_.narrow(0, ranks * count, count).unsqueeze(1);
    const at::Tensor all = shared_.narrow(0, 0, ranks * count).view({ranks, count, 1});

    logits.slice(1, real_columns_).fill_(kNeverChosen);
    at::gather_out(label_logits, logits, 1, chunk_of(labels_.rows));
    logits.sub_(at::amax_out(maxima, logits, 1, /*keepdim=*/true)).exp_();
    at::sum_out(own, logits, 1, /*keepdim=*/true).log_().add_(maxima);
    call_.tensor_group->all_gather({own.view(-1)}, {all.view(-1)});
    all.sub_(at::amax_out(own, all, 0)).exp_();
    at::sum_out(totals, all, 0).log_().add_(own);

    call_.loss_sum.addmv_(label_logits.sub_(totals).t(), own_weights_.narrow(0, first, count), 1, -1);
    logits.mul_(maxima.sub_(totals).exp_().mul_(chunk_of(call_.batch.target_weights())));
    logits.scatter_add_(1, chunk_of(labels_.rows), at::neg_out(totals, chunk_of(own_weights_)));
  }

 private:
  const OperatorCall& call_;
  int64_t real_columns_;
  OwnRows labels_;
  at::Tensor own_weights_;
  at::Tensor shared_;
};

}  // namespace

Tensors run_loss(const OperatorCall& call, bool with_gradients) {
  const at::Tensor& input = call.inputs.front();
  const int64_t tokens = input.size(0);
  const int64_t chunk_tokens = std::min(call.context.loss_chunk_tokens, tokens);
  const at::Tensor input_gradient = with_gradients ? new_like(input) : at::Tensor();
  const at::Tensor all_logits = new_fp32(input, {chunk_tokens, call.weight.size(0)});
  const at::Tensor vectors = new_fp32(input, {3, chunk_tokens, 1});
  const bool needs_narrow_copy = with_gradients && input.scalar_type() != at::kFloat;
  const at::Tensor all_gradients = needs_narrow_copy ? at::empty(all_logits.sizes(), input.options()) : all_logits;
  std::optional<PartialCrossEntropy> partial;
  if (call.op.cut != TensorParallelSplit::none) partial.emplace(call, chunk_tokens);

  for (int64_t first = 0; first < tokens; first += chunk_tokens) {
    const int64_t count = std::min(chunk_tokens, tokens - first);
    const at::Tensor hidden = input.narrow(0, first, count);
    const at::Tensor labels = call.batch.labels().narrow(0, first, count).unsqueeze(1);
    const at::Tensor weights = call.batch.target_weights().narrow(0, first, count).unsqueeze(1);
    const at::Tensor logits = all_logits.narrow(0, 0, count);

    multiply(logits, hidden, call.weight.t(), Product::overwrites);
    if (partial) {
      partial->add(first, logits, vectors.narrow(1, 0, count));
    } else {
      add_cross_entropy(call.loss_sum, logits, labels, weights, vectors.narrow(1, 0, count));
    }
    if (!with_gradients) continue;

    const at::Tensor gradients = all_gradients.narrow(0, 0, count);
    if (needs_narrow_copy) gradients.copy_(logits);
    multiply(input_gradient.narrow(0, first, count), gradients, call.weight, Product::overwrites);
    if (call.weight_gradient.defined()) multiply(call.weight_gradient, gradients.t(), hidden, Product::adds);
  }
  return with_gradients ? Tensors{input_gradient} : Tensors{};
}

}  // namespace headroom
