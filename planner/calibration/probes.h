// Lists the probes that `headroom calibrate` times. The planner and the runtime both derive them from the request.
#pragma once

#include <vector>

#include "planner/operators/operator_rules.h"

namespace headroom {

struct CalibrationRequest {
  DeviceKind device{};
  int compute_capability = 0;
  int64_t ranks = 1;
  int64_t threads = 1;  // Each rank has so many.
  int64_t capacity_bytes = 0;
  int64_t rounds = 1;
};

// One Llama layer, whose operators are each timed going forward and then going back.
struct LayerProbe {
  Model model;
  RuleContext context;
  bool is_for_products = false;  // It runs in the device's less usual type, and only the products' rate is kept.

  const Block& block() const;
};

struct TransferProbe {
  Transfer transfer{};
  int64_t tensors = 0;
  int64_t tensor_elements = 0;  // fp32, and a multiple of the ranks

  int64_t bytes() const { return 4 * tensors * tensor_elements; }
};

struct Probes {
  std::vector<LayerProbe> layers;
  std::vector<TransferProbe> transfers;
  // With several ranks, these two are also timed side by side.
  size_t overlapped_layer = 0;
  TransferProbe overlapped_collective;
  int64_t overlapped_repeats = 6;  // The collective runs so many times beside the layer.
};

Probes choose_probes(const CalibrationRequest& request);

// In seconds. Each of a layer's operators has two entries, forward and then backward.
struct Timings {
  std::vector<double> operators;
  std::vector<double> transfers;
  std::vector<double> overlap;  // the layer alone, the collective alone, and both; empty on one rank
};

// One time for each probe, from each rank's rounds: that of the slower rank in a typical round.
Timings typical_timings(const Probes& probes, const std::vector<std::vector<Timings>>& rounds_by_rank);

// These are the two programs' messages, which have no stable format.
std::string encode_calibration_request(const CalibrationRequest& request);
CalibrationRequest decode_calibration_request(const std::string& message);
std::string encode_timings(const std::vector<Timings>& rounds);
std::vector<Timings> decode_timings(const std::string& message);

}  // namespace headroom
