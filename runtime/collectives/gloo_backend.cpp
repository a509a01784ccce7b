// The only file that sees gloo_declarations/.
#include "runtime/collectives/gloo_backend.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace headroom {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Rendezvous& rendezvous) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(rendezvous.timeout);
  if (rendezvous.control.is_on_loopback()) {
    options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  } else if (const std::optional<std::string> interface = environment_variable("GLOO_SOCKET_IFNAME")) {
    options->devices.push_back(Gloo::createDeviceForInterface(*interface));
  } else {
    options->devices.push_back(Gloo::createDefaultDevice());
  }
  return c10::make_intrusive<Gloo>(rendezvous.control.store_for(rendezvous.group), rendezvous.rank, rendezvous.ranks,
                                   options);
}

}  // namespace headroom
