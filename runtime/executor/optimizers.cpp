#include "runtime/executor/optimizers.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>
#include <numeric>

#include "runtime/executor/coded_adamw.h"
#include "runtime/executor/stochastic_rounding.h"
#include "runtime/operators/cpu_values.h"
#include "runtime/operators/operators.h"
#include "support/random.h"

namespace headroom {
namespace {

// Adafactor's settings in transformers, whose Trainer gives it an outside learning rate and no momentum.
constexpr double kAdafactorEpsilon = 1e-30;
constexpr double kAdafactorDecayRate = -0.8;

void add_squares(const at::Tensor& sum, const at::Tensor& values) {
  if (takes_own_kernels(values) || (values.is_cpu() && values.scalar_type() != at::kFloat)) {
    sum.add_(cpu::sum_of_squares(values.numel(), values_of(values)));
    return;
  }
  if (values.scalar_type() != at::kFloat) return;  // Only the dry device's host comes here.
  // A longer fp32 dot product would lose digits.
  constexpr int64_t kLongestDotElements = int64_t{1} << 24U;
  for (const at::Tensor& piece : values.split(kLongestDotElements)) sum.add_(piece.dot(piece));
}

class Update {
 public:
  Update(const Step& step, const BufferTable& buffers, const UpdateSettings& settings, double gradient_norm)
      : step_(step),
        buffers_(buffers),
        settings_(settings),
        values_(settings.hyperparameters),
        parameters_(buffers.model().groups[step.group].parameters),
        weights_(buffers.parts(step, Role::weights)),
        gradients_(buffers.parts(step, Role::gradients)),
        first_(buffers.parts(step, Role::first_moment)),
        second_(buffers.parts(step, Role::second_moment)),
        exchange_(buffers.parts(step, Role::exchange)),
        narrowed_(buffers.parts(step, Role::target)),
        widened_(buffers.tensor(step, Role::widened)),
        // The small term is clip_grad_norm_'s.
        divisor_(settings.loss_scale * (values_.max_grad_norm > 0 && gradient_norm > 0
                                            ? std::max(1.0, (gradient_norm + 1e-6) / values_.max_grad_norm)
                                            : 1)),
        new_share_(std::pow(static_cast<double>(settings.step), kAdafactorDecayRate)) {}

  void adamw() const {
    if (const std::optional<DeviceNorm> norm = device_norm()) return fused_adamw(*norm);
    if (takes_own_kernels(weights_.front()) ||
        (weights_.front().is_cpu() && gradients_.front().scalar_type() != at::kFloat)) {
      adamw_on_cpu();
      return;
    }
    const at::Tensor step_count = scalar(static_cast<double>(settings_.step));
    const std::optional<at::Tensor> divisor = divisor_ == 1 ? std::nullopt : std::optional(scalar(divisor_));
    const auto apply = [&](const std::array<Tensors, 4>& lists, bool decays) {
      if (lists[0].empty()) return;
      at::_fused_adamw_(lists[0], lists[3], lists[1], lists[2], {}, Tensors(lists[0].size(), step_count), settings_.lr,
                        values_.adam_beta1, values_.adam_beta2, decays ? values_.weight_decay : 0, values_.adam_eps,
                        /*amsgrad=*/false, /*maximize=*/false, divisor);
    };
    for (const bool decays : {true, false}) {
      std::array<Tensors, 4> together;
      for (size_t index = 0; index < parameters_.size(); ++index) {
        if (parameters_[index].decays() != decays) continue;
        in_fp32(index, {weights_[index], first_[index], second_[index]}, [&](const Tensors& piece) {
          for (size_t list = 0; list < together.size(); ++list) together.at(list).push_back(piece[list]);
          if (widened_.defined()) apply(std::exchange(together, {}), decays);
        });
      }
      apply(together, decays);
    }
    for (size_t index = 0; index < narrowed_.size(); ++index) narrowed_[index].copy_(weights_[index]);
  }

  void adamw_8bit() const {
    const std::optional<DeviceNorm> norm = device_norm();
    for (size_t index = 0; index < parameters_.size(); ++index) {
      const int64_t count = buffers_.owned_rows(step_.group, index).count * parameters_[index].row_elements();
      const int64_t blocks = buffers_.schedule().placements[step_.group].parameters[index].coded_blocks;
      const CodedAdamW update{rule_of(index),
                              gradients_[index].narrow(0, 0, count),
                              weights_[index].narrow(0, 0, count),
                              narrowed_.empty() ? at::Tensor() : narrowed_[index].narrow(0, 0, count),
                              coded_tensor(first_[index], blocks),
                              coded_tensor(second_[index], blocks),
                              derive_seed({rounding_seed(index), 0}),
                              first_owned_element(index)};
      if (norm) {
        update.launch(*norm);
      } else if (update.master.is_cpu()) {
        update.run_on_cpu();
      } else if (step_.lane == Lane::compute) {
        update.compose();
      }
    }
  }

  // SGD, which is LOMO's rule too, and Adafactor's once its gradients have become steps.
  void descend(bool is_adafactor) const {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      // Adafactor's steps have a root mean square of at most 1.
      if (is_adafactor)
        gradients_[index].div_(
            exchange_[index].narrow(0, 0, 1).div_(parameters_[index].elements()).sqrt_().clamp_min_(1));
      in_fp32(index, {weights_[index]}, [&](const Tensors& piece) {
        if (parameters_[index].decays() && values_.weight_decay > 0)
          piece[0].mul_(1 - (settings_.lr * values_.weight_decay));
        piece[0].add_(piece[1], -settings_.lr / (is_adafactor ? 1 : divisor_));
      });
    }
  }

  // A vector is a matrix of one column, whose rows' averages are all that it needs.
  void average_rows() const {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      at::Tensor column_sums = exchange_[index].zero_();
      const at::Tensor gradient = real_rows(index, gradients_);
      if (gradient.numel() == 0) continue;
      if (divisor_ != 1) gradient.div_(divisor_);
      at::Tensor squares = at::empty({gradient.size(0)}, gradient.options());
      at::linalg_vector_norm_out(squares, gradient, 2, 1);
      add_to_average(first_[index].narrow(0, 0, gradient.size(0)), squares.mul_(squares).div_(gradient.size(1)));
      if (parameters_[index].is_matrix()) at::linalg_vector_norm_out(column_sums, gradient, 2, 0).mul_(column_sums);
    }
  }

  void scale_gradients() const {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      const at::Tensor gradient = real_rows(index, gradients_);
      const at::Tensor& exchange = exchange_[index];
      const at::Tensor row_factors =
          at::empty({gradient.size(0)}, gradient.options()).copy_(first_[index].narrow(0, 0, gradient.size(0)));
      if (parameters_[index].is_matrix()) {
        add_to_average(second_[index], exchange.div_(parameters_[index].rows()));
        // The mean over all shards' rows is the mean over the columns, which every shard has.
        row_factors.div_(second_[index].mean());
        gradient.mul_(exchange.copy_(second_[index]).rsqrt_());
      }
      gradient.mul_(row_factors.rsqrt_().unsqueeze(1));
      add_squares(exchange.zero_().narrow(0, 0, 1), gradient.flatten());
    }
  }

 private:
  // Returns nothing unless the step is a kernel that reads the norm on the device.
  std::optional<DeviceNorm> device_norm() const {
    const at::Tensor square_sum = buffers_.tensor(step_, Role::square_sum);
    if (!square_sum.defined()) return std::nullopt;
    // Each replica added the same squares.
    const double replicas = real(buffers_.schedule().mesh.replicas);
    return DeviceNorm{square_sum, 1 / (std::sqrt(replicas) * settings_.loss_scale), values_.max_grad_norm};
  }

  cpu::AdamW rule_of(size_t index) const {
    return {settings_.lr,
            values_.adam_beta1,
            values_.adam_beta2,
            values_.adam_eps,
            parameters_[index].decays() ? values_.weight_decay : 0,
            divisor_,
            settings_.step};
  }

  // Stochastic rounding draws from the seed, the update, the parameter and the element, and so not from the plan.
  uint64_t rounding_seed(size_t index) const {
    return derive_seed(derive_seed({values_.seed, kRoundingStream, static_cast<uint64_t>(settings_.step)}),
                       parameters_[index].name);
  }
  int64_t first_owned_element(size_t index) const {
    return buffers_.owned_rows(step_.group, index).first * parameters_[index].row_elements();
  }

  // Parameters that are neighbours in every buffer, and decay alike, take one launch.
  void fused_adamw(const DeviceNorm& norm) const {
    std::vector<size_t> order(parameters_.size());
    std::iota(order.begin(), order.end(), size_t{0});
    std::ranges::sort(order, {}, [this](size_t index) { return weights_[index].storage_offset(); });
    std::vector<std::pair<size_t, Tensors>> runs;
    for (const size_t index : order) {
      Tensors own = {gradients_[index], weights_[index], first_[index], second_[index]};
      if (weights_[index].scalar_type() != at::kFloat) {
        launch_narrow_adamw(cpu::factors_of(rule_of(index)), norm, own, rounding_seed(index),
                            first_owned_element(index));
        continue;
      }
      if (!narrowed_.empty()) own.push_back(narrowed_[index]);
      Tensors longer;
      if (!runs.empty() && parameters_[runs.back().first].decays() == parameters_[index].decays())
        std::ranges::transform(runs.back().second, own, std::back_inserter(longer), joined);
      if (!longer.empty() && std::ranges::all_of(longer, [](const at::Tensor& both) { return both.defined(); })) {
        runs.back().second = std::move(longer);
      } else {
        runs.emplace_back(index, std::move(own));
      }
    }
    for (const auto& [index, tensors] : runs) launch_adamw(cpu::factors_of(rule_of(index)), norm, tensors);
  }

  void adamw_on_cpu() const {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      in_fp32(index, {weights_[index], first_[index], second_[index]}, [&](const Tensors& piece) {
        const at::Tensor narrowed = narrowed_.empty() ? at::Tensor() : narrowed_[index];
        cpu::adamw(rule_of(index), {piece[0].numel(), floats_of(piece[0]), floats_of(piece[1]), floats_of(piece[2]),
                                    values_of(piece[3]), values_of(narrowed)});
      });
    }
  }

  at::Tensor scalar(double value) const { return at::empty({}, gradients_.front().options()).fill_(value); }

  at::Tensor real_rows(size_t index, const Tensors& parts) const {
    return parts[index]
        .view({-1, parameters_[index].row_elements()})
        .narrow(0, 0, buffers_.owned_rows(step_.group, index).count);
  }

  void add_to_average(const at::Tensor& average, const at::Tensor& squares) const {
    average.mul_(1 - new_share_).add_(squares.add_(kAdafactorEpsilon), new_share_);
  }

  // Calls `apply` with the state and then the gradient: whole if the state is fp32, or else piece by piece.
  template <typename Apply>
  void in_fp32(size_t index, Tensors state, const Apply& apply) const {
    const at::Tensor& gradient = gradients_[index];
    if (!widened_.defined()) {
      state.push_back(gradient);
      apply(state);
      return;
    }
    const int64_t room = widened_.numel() / std::ssize(state);
    for (int64_t first = 0; first < gradient.numel(); first += room) {
      const int64_t count = std::min(room, gradient.numel() - first);
      Tensors piece;
      for (const at::Tensor& narrow : state)
        piece.push_back(widened_.narrow(0, std::ssize(piece) * room, count).copy_(narrow.narrow(0, first, count)));
      piece.push_back(gradient.narrow(0, first, count));
      apply(piece);
      // The gradient has been used, so its memory can hold the noise.
      for (size_t kind = 0; kind < state.size(); ++kind) {
        round_stochastically(state[kind].narrow(0, first, count), piece[kind], piece.back(),
                             derive_seed({rounding_seed(index), kind}), first_owned_element(index) + first);
      }
    }
  }

  const Step& step_;
  const BufferTable& buffers_;
  const UpdateSettings& settings_;
  const Hyperparameters& values_;
  const std::vector<Parameter>& parameters_;
  Tensors weights_;
  Tensors gradients_;
  Tensors first_;
  Tensors second_;
  Tensors exchange_;
  Tensors narrowed_;  // They are set where the same pass is to write 16-bit weights.
  at::Tensor widened_;
  double divisor_;
  double new_share_;  // A new value has this share in Adafactor's running averages.
};

}  // namespace

void add_squared_gradients(const Step& step, const BufferTable& buffers, const KernelSet& kernels) {
  const at::Tensor sum = buffers.tensor(step, Role::square_sum).narrow(0, 0, 1);
  const Tensors gradients = buffers.parts(step, Role::gradients);
  Tensors counted;
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (buffers.is_first_holder(step.group, index)) counted.push_back(gradients[index]);
  }
  if (step.lane == Lane::compute && kernels.has(Kernel::gradient_norm)) {
    for (const at::Tensor& run : join_neighbours(in_memory_order(counted))) launch_square_sum(sum, run);
  } else {
    for (const at::Tensor& gradient : counted) add_squares(sum, gradient);
  }
}

void run_optimizer(Optimizer optimizer, const Step& step, const BufferTable& buffers, const UpdateSettings& settings,
                   double gradient_norm) {
  const Update update(step, buffers, settings, gradient_norm);
  if (step.action == Action::average_rows) return update.average_rows();
  if (step.action == Action::scale_gradients) return update.scale_gradients();
  switch (optimizer) {
    case Optimizer::adamw:
      return update.adamw();
    case Optimizer::adamw_8bit:
      return update.adamw_8bit();
    case Optimizer::adafactor:
    case Optimizer::sgd:
    case Optimizer::lomo:
      return update.descend(optimizer == Optimizer::adafactor);
    case Optimizer::adamw_4bit:
    case Optimizer::paged_adamw:
    case Optimizer::adalomo:
      break;
  }
  throw std::logic_error("the runtime has no update for " + name_of(optimizer));
}

}  // namespace headroom
