#include "runtime/collectives/control_store.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "support/errors.h"

namespace headroom {
namespace {

constexpr const char* kGaveUp = "gave up";

// Left to itself, the store listens on every interface.
int listen_on_loopback(const RankEnvironment& environment) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(environment.store_port)};
  if (inet_pton(AF_INET, environment.store_host.c_str(), &address.sin_addr) != 1)
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int reuses = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &reuses, sizeof(reuses));
  if (bind(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(descriptor, SOMAXCONN) != 0) {
    throw RunError("cannot listen on port " + std::to_string(environment.store_port) + ": " + std::strerror(errno) +
                   "; set MASTER_PORT to another");
  }
  return descriptor;
}

}  // namespace

struct ControlStore::Connection {
  c10::intrusive_ptr<c10d::Store> store;
  bool is_host = false;

  void check_none_gave_up() const {
    if (store->check({kGaveUp})) throw OtherRankFailed(store->get_to_str(kGaveUp));
  }

  // With no time limit, since rank 0 may be fetching weights for hours. A rank that dies ends the job by other means.
  void await(const std::string& key) const {
    auto pause = std::chrono::microseconds(200);
    while (!store->check({key})) {
      check_none_gave_up();
      std::this_thread::sleep_for(pause);
      pause = std::min(2 * pause, std::chrono::microseconds(50'000));
    }
  }
};

ControlStore::ControlStore(const fs::path& file, int rank, int ranks)
    : connection_(new Connection{c10::make_intrusive<c10d::FileStore>(file, ranks)}), rank_(rank), ranks_(ranks) {}

ControlStore::ControlStore(const RankEnvironment& environment)
    : rank_(static_cast<int>(environment.rank)),
      ranks_(static_cast<int>(environment.ranks)),
      is_on_loopback_(environment.is_on_loopback),
      is_hosted_(true) {
  c10d::TCPStoreOptions options{.port = environment.store_port,
                                .isServer = environment.hosts_store,
                                .waitWorkers = false,
                                .timeout = kCollectiveTimeout};
  const bool keeps_to_loopback = environment.hosts_store && environment.is_on_loopback;
  if (keeps_to_loopback) options.masterListenFd = listen_on_loopback(environment);
  const auto store = c10::make_intrusive<c10d::TCPStore>(environment.store_host, options);
  connection_ = std::make_unique<Connection>(Connection{
      c10::make_intrusive<c10d::PrefixStore>("headroom/" + environment.attempt, store), environment.hosts_store});
}

ControlStore::~ControlStore() = default;

std::vector<std::string> ControlStore::exchange(const std::string& mine) {
  if (ranks_ == 1) return {mine};
  c10d::Store& store = *connection_->store;
  const std::string round = "exchange " + std::to_string(exchanges_++) + "/";
  // The store takes an empty value for none.
  store.set(round + std::to_string(rank_), "=" + mine);
  if (store.add(round + "count", 1) == ranks_) store.set(round + "done", std::string("="));
  connection_->await(round + "done");
  std::vector<std::string> all(static_cast<size_t>(ranks_));
  for (size_t rank = 0; rank < all.size(); ++rank) all[rank] = store.get_to_str(round + std::to_string(rank)).substr(1);
  return all;
}

int64_t ControlStore::heartbeat() const {
  try {
    connection_->check_none_gave_up();
    connection_->store->add("beats " + std::to_string(rank_), 1);
    return connection_->store->add("beats " + std::to_string((rank_ + 1) % ranks_), 0);
  } catch (const c10::DistNetworkError&) {
    throw OtherRankFailed("rank 0 is gone, or its node cannot be reached");
  }
}

void ControlStore::give_up(const std::string& message) const {
  std::thread([store = connection_->store, message] {
    try {
      store->compareSet(kGaveUp, std::string(), message);
    } catch (const std::exception&) {
      return;  // its host went first
    }
  }).detach();
  // Long enough too for those that wait to look once more, before the store goes with its host.
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
}

void ControlStore::leave() {
  if (connection_->store->add("leaving", 1) == ranks_) connection_->store->set("left", std::string("="));
  if (connection_->is_host) connection_->await("left");
}

c10::intrusive_ptr<c10d::Store> ControlStore::store_for(const std::string& group) const {
  return c10::make_intrusive<c10d::PrefixStore>(group, connection_->store->clone());
}

}  // namespace headroom
