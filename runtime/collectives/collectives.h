#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "runtime/collectives/control_store.h"

namespace headroom {

using Tensors = std::vector<at::Tensor>;

// One group of the job's ranks, and this rank's place in it.
struct Rendezvous {
  const ControlStore& control;
  std::string group;
  int rank = 0;
  int ranks = 1;
  std::chrono::milliseconds timeout = kCollectiveTimeout;
};

// Each works in place, allocates nothing, and is ordered with the rest of the calling lane's work.
// A whole tensor is the ranks' equal shares, end to end.
class Collectives {
 public:
  Collectives() = default;
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  virtual void all_gather(Tensors shares, Tensors wholes) = 0;
  // Afterwards only this rank's share of each tensor is defined.
  virtual void reduce_scatter(Tensors wholes) = 0;
  virtual void all_reduce(Tensors tensors) = 0;
  // Both at once. Either may be undefined.
  virtual void send_and_receive(const at::Tensor& sent, const at::Tensor& received, int peer) = 0;
};

// This serves a rank with no others to meet, on one device or on the dry device. It takes no memory, as NCCL would.
std::unique_ptr<Collectives> make_lone_rank();

// The same memory, without a claim on it. c10d may keep a tensor a while after its work is done, and so put off its
// being freed.
at::Tensor borrowed(const at::Tensor& tensor);

// Listens on loopback only, unless the job spans machines.
std::unique_ptr<Collectives> connect_gloo(const Rendezvous& rendezvous);

}  // namespace headroom
