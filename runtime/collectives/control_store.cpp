#include "runtime/collectives/control_store.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "support/errors.h"

namespace headroom {
namespace {

constexpr const char* kGaveUp = "gave up";
// Ranks start together, but loading LibTorch from a busy file server can take minutes.
constexpr std::chrono::milliseconds kJoinTimeout = std::chrono::minutes(10);

// Left to itself, the store listens on every interface.
int listen_on_loopback(const std::string& host, uint16_t& port) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port)};
  if (inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int reuses = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &reuses, sizeof(reuses));
  if (bind(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(descriptor, SOMAXCONN) != 0) {
    throw RunError("cannot listen on port " + std::to_string(port) + ": " + std::strerror(errno) +
                   "; set MASTER_PORT to another");
  }
  socklen_t size = sizeof(address);
  getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size);
  port = ntohs(address.sin_port);
  return descriptor;
}

using StorePointer = c10::intrusive_ptr<c10d::Store>;

// A server that is given port 0 takes a free one.
c10::intrusive_ptr<c10d::TCPStore> open_store(const std::string& host, uint16_t port, bool is_server,
                                              bool is_on_loopback) {
  c10d::TCPStoreOptions options{.port = port, .isServer = is_server, .waitWorkers = false, .timeout = kJoinTimeout};
  if (is_server && is_on_loopback) options.masterListenFd = listen_on_loopback(host, options.port);
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

// The agent's store keeps the keys of every earlier try, and nodes do not agree on the number of this one. So each rank
// leaves a random word there, and rank 0 answers every word that it sees with its port, until all ranks have come.
StorePointer meet_through(c10d::Store& agent, const RankEnvironment& environment) {
  const std::string host = environment.is_on_loopback ? "127.0.0.1" : environment.store_host;
  if (environment.rank > 0) {
    const std::string word = std::to_string(std::random_device()()) + "-" + std::to_string(getpid());
    agent.set("hello " + std::to_string(environment.rank), word);
    const auto port = static_cast<uint16_t>(std::stoi(agent.get_to_str("port for " + word)));
    const StorePointer store = open_store(host, port, /*is_server=*/false, environment.is_on_loopback);
    store->set("joined " + std::to_string(environment.rank), word);
    return store;
  }
  const auto store = open_store(host, 0, /*is_server=*/true, environment.is_on_loopback);
  std::vector<int64_t> awaited(static_cast<size_t>(environment.ranks - 1));
  std::iota(awaited.begin(), awaited.end(), 1);
  for (const auto deadline = std::chrono::steady_clock::now() + kJoinTimeout; !awaited.empty();) {
    if (std::chrono::steady_clock::now() > deadline)
      throw RunError("rank " + std::to_string(awaited.front()) + " never joined the job");
    for (const int64_t rank : awaited) {
      if (const std::string key = "hello " + std::to_string(rank); agent.check({key}))
        agent.set("port for " + agent.get_to_str(key), std::to_string(store->getPort()));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::erase_if(awaited, [&store](int64_t rank) { return store->check({"joined " + std::to_string(rank)}); });
  }
  return store;
}

}  // namespace

struct ControlStore::Connection {
  StorePointer store;
  bool is_host = false;
  StorePointer agent;  // It is null without torchrun.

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
    : connection_(new Connection{ranks == 1 ? StorePointer(c10::make_intrusive<c10d::HashStore>())
                                            : StorePointer(c10::make_intrusive<c10d::FileStore>(file, ranks))}),
      rank_(rank),
      ranks_(ranks) {}

ControlStore::ControlStore(const RankEnvironment& environment)
    : rank_(static_cast<int>(environment.rank)),
      ranks_(static_cast<int>(environment.ranks)),
      is_on_loopback_(environment.is_on_loopback),
      is_hosted_(true) {
  const bool is_host = environment.rank == 0;
  const StorePointer named = c10::make_intrusive<c10d::PrefixStore>(
      "headroom", open_store(environment.store_host, environment.store_port, is_host && !environment.has_agent_store,
                             environment.is_on_loopback));
  connection_ = std::make_unique<Connection>(environment.has_agent_store
                                                 ? Connection{meet_through(*named, environment), is_host, named}
                                                 : Connection{named, is_host});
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

ControlStore::Counts ControlStore::heartbeat(int64_t new_steps) const {
  try {
    connection_->check_none_gave_up();
    connection_->store->add("beats " + std::to_string(rank_), 1);
    return {connection_->store->add("beats " + std::to_string((rank_ + 1) % ranks_), 0),
            connection_->store->add("steps", new_steps)};
  } catch (const c10::DistNetworkError&) {
    throw OtherRankFailed("rank 0 is gone, or its node cannot be reached");
  }
}

void ControlStore::leave_note(const std::string& key) const {
  try {
    if (connection_->agent) connection_->agent->set(key, std::string("="));
  } catch (const c10::DistNetworkError&) {
    return;  // The agent has gone, so there will be no restart.
  }
}

bool ControlStore::has_note(const std::string& key) const {
  return connection_->agent && connection_->agent->check({key});
}

void ControlStore::give_up(const std::string& message) const {
  std::thread([store = connection_->store, message] {
    try {
      store->compareSet(kGaveUp, std::string(), message);
    } catch (const std::exception&) {
      return;  // The store's host has already ended.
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
