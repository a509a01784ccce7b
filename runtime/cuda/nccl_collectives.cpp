#include "runtime/cuda/nccl_collectives.h"

// The newest releases ship only a rewrite of the class.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace headroom {
namespace {

// Without asyncOp, NCCL runs on the caller's stream, which is its lane's.
template <typename Options>
Options on_this_stream() {
  Options options;
  options.asyncOp = false;
  return options;
}

void wait_for(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(const Rendezvous& rendezvous, at::Device device) {
    const auto store = rendezvous.control.store_for(rendezvous.group);
    const auto options = NcclBackend::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = rendezvous.timeout;
    backend_ = c10::make_intrusive<NcclBackend>(store, rendezvous.rank, rendezvous.ranks, options);
    // NCCL takes its memory now, before the allocator does. That for sends and receives comes in the rehearsal.
    backend_->eagerConnectSingleDevice(device);
  }

  ~NcclCollectives() override { backend_->shutdown(); }

  void all_gather(Tensors shares, Tensors wholes) override {
    wait_for(backend_->allgather_into_tensor_coalesced(wholes, shares, on_this_stream<c10d::AllgatherOptions>()));
  }

  void reduce_scatter(Tensors wholes) override {
    Tensors shares;
    for (const at::Tensor& whole : wholes) shares.push_back(whole.view({backend_->getSize(), -1})[backend_->getRank()]);
    wait_for(backend_->reduce_scatter_tensor_coalesced(shares, wholes, on_this_stream<c10d::ReduceScatterOptions>()));
  }

  void all_reduce(Tensors tensors) override {
    wait_for(backend_->allreduce_coalesced(tensors, on_this_stream<c10d::AllreduceCoalescedOptions>()));
  }

  // As torch.distributed.batch_isend_irecv does. Waiting orders the caller's stream after NCCL's own.
  void send_and_receive(const at::Tensor& sent, const at::Tensor& received, int peer) override {
    backend_->startCoalescing();
    if (sent.defined()) {
      Tensors outgoing = {borrowed(sent)};
      backend_->send(outgoing, peer, /*tag=*/0);
    }
    if (received.defined()) {
      Tensors incoming = {borrowed(received)};
      backend_->recv(incoming, peer, /*tag=*/0);
    }
    wait_for(backend_->endCoalescing());
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

std::unique_ptr<Collectives> connect_nccl(const Rendezvous& rendezvous, at::Device device) {
  return std::make_unique<NcclCollectives>(rendezvous, device);
}

}  // namespace headroom
