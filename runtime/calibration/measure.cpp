// Times the kernels that training runs, on the lanes that it runs them on, and on all ranks at once.
#include "runtime/calibration/measure.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>

#include "runtime/devices/device.h"
#include "runtime/executor/host_inputs.h"
#include "runtime/operators/cpu_values.h"
#include "runtime/operators/operators.h"
#include "runtime/training/clock.h"

namespace headroom {
namespace {

using Work = std::function<void()>;

std::unique_ptr<Device> open_device(const CalibrationRequest& request, int rank) {
  if (request.device == DeviceKind::cpu) return make_cpu_device(request.capacity_bytes, /*poisons=*/false);
  return make_cuda_device(request.capacity_bytes, rank, /*is_deterministic=*/false);
}

// Weights and inputs are random, since a GPU draws less power on zeros, and then runs faster.
class Layer {
 public:
  Layer(const LayerProbe& probe, Device& device)
      : probe_(probe),
        block_(probe.block()),
        batch_(longest_micro_batch(probe.context.samples, probe.context.seq_len)) {
    const RuleContext& context = probe.context;
    const int64_t batch_bytes = BatchLayout{context.tokens(), context.samples}.bytes();
    const at::Tensor staged = device.allocate(batch_bytes, Place::host);
    write_batch(batch_, context.kernels, {static_cast<std::byte*>(staged.data_ptr()), staged.nbytes()});
    batch_bytes_ = device.allocate(batch_bytes, Place::device).copy_(staged);

    const at::ScalarType narrow = context.dtype == DType::bf16 ? at::kBFloat16 : at::kHalf;
    const at::TensorOptions options = batch_bytes_.options().dtype(context.is_16_bit() ? narrow : at::kFloat);
    const auto random = [&options](at::IntArrayRef sizes, double bound) {
      return at::empty(sizes, options).uniform_(-bound, bound);
    };
    for (const Parameter& parameter : probe.model.groups[block_.group].parameters) {
      weights_.push_back(random(parameter.shape, 1 / std::sqrt(parameter.row_elements())));
      weight_gradients_.push_back(at::empty(parameter.shape, options.dtype(at::kFloat)).zero_());
    }
    rope_table_ = random({context.seq_len * block_.find<ops::Rotation>()->as<ops::Rotation>().head_width}, 1);
    input_ = random({context.tokens(), probe.model.hidden_width()}, 1);
  }

  // Goes forward and back as training does, so that the caches and the allocator are in the same state.
  // `run` is given each pass, with its index among the layer's timings.
  void pass(const std::function<void(size_t, const Work&)>& run) const {
    const size_t count = block_.operators.size();
    Tensors values(block_.value_widths.size());
    Tensors statistics(count);
    values[kBlockInput] = input_;
    for (size_t index = 0; index < count; ++index) {
      const Operator& op = block_.operators[index];
      const OperatorCall call = call_of(op, values);
      Tensors results;
      run(2 * index, [&] { results = run_forward(call); });
      for (size_t output = 0; output < op.outputs.size(); ++output) values[op.outputs[output]] = results[output];
      if (results.size() > op.outputs.size()) statistics[index] = results.back();
    }

    Tensors gradients(values.size());
    gradients.back() = input_;
    for (size_t index = count; index-- > 0;) {
      const Operator& op = block_.operators[index];
      OperatorCall call = call_of(op, values);
      call.outputs = {std::move(values[op.outputs.front()])};
      if (statistics[index].defined()) call.saved = {std::move(statistics[index])};
      for (const size_t output : op.outputs) call.output_gradients.push_back(std::move(gradients[output]));
      Tensors results;
      run((2 * index) + 1, [&] { results = run_backward(call); });
      for (size_t input = 0; input < op.inputs.size(); ++input)
        gradients[op.inputs[input]] = results.empty() ? call.output_gradients.front() : results[input];
    }
  }

  size_t passes() const { return 2 * block_.operators.size(); }

 private:
  OperatorCall call_of(const Operator& op, const Tensors& values) const {
    OperatorCall call{.op = op, .context = probe_.context, .batch = {&batch_, batch_bytes_}};
    for (const size_t input : op.inputs) call.inputs.push_back(values[input]);
    call.rope_table = rope_table_;
    for (const size_t output : op.outputs) call.output_widths.push_back(block_.value_widths[output]);
    for (const ParameterUse& use : op.parameters) {
      call.parameters.push_back(weights_[use.index]);
      call.parameter_gradients.push_back(weight_gradients_[use.index]);
    }
    return call;
  }

  const LayerProbe& probe_;
  const Block& block_;
  MicroBatch batch_;
  at::Tensor batch_bytes_;
  Tensors weights_;
  Tensors weight_gradients_;
  at::Tensor rope_table_;
  at::Tensor input_;
};

// An optimizer's four buffers, in one place.
class StateBuffers {
 public:
  StateBuffers(Device& device, int64_t bytes, Place place) {
    for (at::Tensor& buffer : buffers_) buffer = device.allocate(bytes, place).view(at::kFloat).zero_();
    step_count_ = device.allocate(4, place).view(at::kFloat).fill_(1).squeeze();
  }

  Tensors parts(size_t buffer, const TransferProbe& probe) const {
    return buffers_.at(buffer).narrow(0, 0, probe.tensors * probe.tensor_elements).split(probe.tensor_elements);
  }

  void update(const TransferProbe& probe) const {
    if (takes_own_kernels(step_count_)) {
      for (int64_t first = 0; first < probe.tensors * probe.tensor_elements; first += probe.tensor_elements) {
        const auto part = [&](size_t buffer) { return floats_of(buffers_.at(buffer)) + first; };
        cpu::adamw({1e-5, 0.9, 0.999, 1e-8}, {probe.tensor_elements, part(0), part(2), part(3), {part(1)}});
      }
      return;
    }
    at::_fused_adamw_(parts(0, probe), parts(1, probe), parts(2, probe), parts(3, probe), {},
                      Tensors(static_cast<size_t>(probe.tensors), step_count_), /*lr=*/1e-5, /*beta1=*/0.9,
                      /*beta2=*/0.999, /*weight_decay=*/0, /*eps=*/1e-8, /*amsgrad=*/false, /*maximize=*/false);
  }

 private:
  std::array<at::Tensor, 4> buffers_;
  at::Tensor step_count_;
};

Lane lane_of(Transfer transfer) {
  if (is_collective(transfer)) return Lane::network;
  if (transfer == Transfer::to_device) return Lane::to_device;
  if (transfer == Transfer::to_host) return Lane::to_host;
  return transfer == Transfer::update ? Lane::compute : Lane::host;
}

class Rank {
 public:
  Rank(const CalibrationRequest& request, const Rendezvous& rendezvous, const FailureHandler& on_failure)
      : request_(request),
        probes_(choose_probes(request)),
        rank_(rendezvous.rank),
        device_(open_device(request, rank_)),
        collectives_(request.ranks == 1 ? make_lone_rank() : device_->connect(rendezvous)),
        lanes_(make_threaded_lanes(*device_, on_failure)) {
    on_lane(Lane::compute, [this] {
      for (const LayerProbe& probe : probes_.layers) layers_.emplace_back(probe, *device_);
      const int64_t bytes = std::ranges::max(probes_.transfers, {}, &TransferProbe::bytes).bytes();
      for (const Place place : {Place::device, Place::pinned}) states_.emplace_back(*device_, bytes, place);
    });
  }

  Timings measure_round() {
    Timings timings;
    for (const Layer& layer : layers_) {
      const size_t first = timings.operators.size();
      timings.operators.resize(first + layer.passes());
      meet();
      on_lane(Lane::compute, [&] {
        layer.pass([&](size_t index, const Work& work) {
          timings.operators[first + index] = seconds_of(Lane::compute, work);
        });
      });
    }
    for (const TransferProbe& probe : probes_.transfers) {
      const Lane lane = lane_of(probe.transfer);
      meet();
      on_lane(lane, [&] { timings.transfers.push_back(seconds_of(lane, [&] { transfer(probe); })); });
    }
    if (request_.ranks > 1)
      timings.overlap = {overlap_seconds(true, false), overlap_seconds(false, true), overlap_seconds(true, true)};
    return timings;
  }

 private:
  void on_lane(Lane lane, Work work) {
    lanes_->enqueue(lane, std::move(work));
    lanes_->synchronize();
  }

  void meet() {
    on_lane(Lane::network, [this] { transfer({Transfer::all_reduce, 1, request_.ranks}); });
  }

  // Call on the lane's own thread. A GPU's work is repeated, so that waiting for it is a small part of the time.
  double seconds_of(Lane lane, const Work& work) {
    const int repeats = request_.device == DeviceKind::cpu || lane == Lane::host ? 1 : 8;
    const Clock::time_point start = Clock::now();
    for (int repeat = 0; repeat < repeats; ++repeat) work();
    if (const LaneBackend::Marker marker = device_->mark(lane)) device_->await(Lane::host, marker);
    return seconds_since(start) / repeats;
  }

  double overlap_seconds(bool computes, bool reduces) {
    meet();
    const Clock::time_point start = Clock::now();
    if (computes) {
      lanes_->enqueue(Lane::compute, [this] {
        layers_[probes_.overlapped_layer].pass([](size_t /*index*/, const Work& work) { work(); });
      });
    }
    for (int64_t repeat = 0; reduces && repeat < probes_.overlapped_repeats; ++repeat)
      lanes_->enqueue(Lane::network, [this] { transfer(probes_.overlapped_collective); });
    lanes_->synchronize();
    return seconds_since(start);
  }

  void transfer(const TransferProbe& probe) {
    const StateBuffers& on_device = states_.front();
    const StateBuffers& on_host = states_.back();
    const auto each = [](const Tensors& targets, const Tensors& sources, const auto& apply) {
      for (size_t index = 0; index < targets.size(); ++index) apply(targets[index], sources[index]);
    };
    const auto copy = [](const at::Tensor& to, const at::Tensor& from) { to.copy_(from, /*non_blocking=*/true); };
    switch (probe.transfer) {
      case Transfer::all_gather: {
        const Tensors wholes = on_device.parts(0, probe);
        Tensors shares;
        for (const at::Tensor& whole : wholes) shares.push_back(whole.view({request_.ranks, -1})[rank_]);
        return collectives_->all_gather(shares, wholes);
      }
      case Transfer::reduce_scatter:
        return collectives_->reduce_scatter(on_device.parts(1, probe));
      case Transfer::all_reduce:
        return collectives_->all_reduce(on_device.parts(2, probe));
      case Transfer::to_device:
        return each(on_device.parts(3, probe), on_host.parts(0, probe), copy);
      case Transfer::to_host:
        return each(on_host.parts(1, probe), on_device.parts(0, probe), copy);
      case Transfer::update:
        return on_device.update(probe);
      case Transfer::host_update:
        return on_host.update(probe);
      case Transfer::host_pass:
        break;
    }
    each(on_host.parts(0, probe), on_host.parts(1, probe),
         [](const at::Tensor& sum, const at::Tensor& term) { sum.add_(term); });
  }

  const CalibrationRequest request_;
  const Probes probes_;
  const int rank_;
  const std::unique_ptr<Device> device_;
  const std::unique_ptr<Collectives> collectives_;
  std::vector<Layer> layers_;
  std::vector<StateBuffers> states_;  // The device has one, and the host another.
  const std::unique_ptr<Lanes> lanes_;
};

}  // namespace

std::vector<Timings> measure_machine(const CalibrationRequest& request, const fs::path& store, int rank,
                                     const FailureHandler& on_failure) {
  const ControlStore control(store, rank, static_cast<int>(request.ranks));
  Rank timed(request, {control, "all", rank, control.ranks()}, on_failure);
  // The first round loads kernels and touches pages. The others each visit every probe, so that a slow spell spoils
  // one time of many probes, and not all the times of one.
  timed.measure_round();
  std::vector<Timings> rounds;
  while (std::ssize(rounds) < request.rounds) rounds.push_back(timed.measure_round());
  return rounds;
}

}  // namespace headroom
