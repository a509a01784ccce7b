// Gloo's own all-gather and reduce-scatter each allocate a whole copy, so they are built from ones that work in place.
#include <ATen/ops/from_blob.h>

#include "runtime/collectives/gloo_backend.h"

namespace headroom {
namespace {

class GlooCollectives final : public Collectives {
 public:
  explicit GlooCollectives(const Rendezvous& rendezvous) : backend_(make_gloo_backend(rendezvous)) {}

  void all_gather(Tensors shares, Tensors wholes) override {
    Pending pending;
    for (size_t index = 0; index < wholes.size(); ++index) {
      const at::Tensor by_rank = borrowed(wholes[index]).view({backend_->getSize(), -1});
      const at::Tensor own = by_rank[backend_->getRank()];
      if (own.data_ptr() != shares[index].data_ptr()) own.copy_(shares[index]);
      c10d::BroadcastOptions options;
      for (options.rootRank = 0; options.rootRank < backend_->getSize(); ++options.rootRank) {
        Tensors share = {by_rank[options.rootRank]};
        pending.push_back(backend_->broadcast(share, options));
      }
    }
    wait_for(pending);
  }

  void reduce_scatter(Tensors wholes) override { all_reduce(std::move(wholes)); }

  void all_reduce(Tensors tensors) override {
    Pending pending;
    for (const at::Tensor& tensor : tensors) {
      Tensors one = {borrowed(tensor)};
      pending.push_back(backend_->allreduce(one));
    }
    wait_for(pending);
  }

  // Gloo sends only from the host, which matters to ranks that share one card.
  void send_and_receive(const at::Tensor& sent, const at::Tensor& received, int peer) override {
    Tensors outgoing = {sent.defined() ? borrowed(sent).cpu() : sent};
    Tensors incoming = {received.defined() ? borrowed(received).cpu() : received};
    Pending pending;
    if (received.defined()) pending.push_back(backend_->recv(incoming, peer, /*tag=*/0));
    if (sent.defined()) pending.push_back(backend_->send(outgoing, peer, /*tag=*/0));
    wait_for(pending);
    if (received.defined() && !received.is_cpu()) received.copy_(incoming.front());
  }

 private:
  using Pending = std::vector<c10::intrusive_ptr<c10d::Work>>;

  static void wait_for(const Pending& pending) {
    for (const auto& work : pending) work->wait();
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

at::Tensor borrowed(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.options());
}

std::unique_ptr<Collectives> connect_gloo(const Rendezvous& rendezvous) {
  return std::make_unique<GlooCollectives>(rendezvous);
}

}  // namespace headroom
