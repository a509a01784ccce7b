#include "runtime/collectives/collectives.h"

namespace headroom {
namespace {

class LoneRank final : public Collectives {
 public:
  void all_gather(Tensors shares, Tensors wholes) override {
    for (size_t index = 0; index < wholes.size(); ++index) {
      if (!wholes[index].is_alias_of(shares[index]))
        wholes[index].narrow(0, 0, shares[index].numel()).copy_(shares[index]);
    }
  }

  void reduce_scatter(Tensors /*wholes*/) override {}
  void all_reduce(Tensors /*tensors*/) override {}
  void send_and_receive(const at::Tensor& /*sent*/, const at::Tensor& /*received*/, int /*peer*/) override {}
};

}  // namespace

std::unique_ptr<Collectives> make_lone_rank() { return std::make_unique<LoneRank>(); }

}  // namespace headroom
