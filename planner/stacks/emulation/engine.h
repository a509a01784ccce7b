// The state of one emulated PyTorch process: its device, its modes, and its autograd tape.
#pragma once

#include <array>
#include <boost/container/deque.hpp>
#include <deque>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "planner/stacks/emulation/tensor.h"

namespace headroom::emulation {

inline constexpr size_t kMostOutputs = 3;
inline constexpr size_t kMostInputs = 4;

// One node's backward function at work: it reads `grad` and `saved`, and fills in `results`.
struct Backward {
  Engine& engine;
  Node& node;
  std::array<Tensor, kMostInputs> results;

  Tensor& grad(size_t slot = 0) const;
  const Tensor& saved(size_t index) const;
  bool needs(size_t input) const;
  int64_t elements_of(size_t input) const;
  // A new gradient of its input's size, for each input that needs one.
  void make_all();
};

// A non-reentrant checkpoint. Its nodes are recorded without what they save, and the first of them to run refills them.
struct Frame {
  std::vector<Node*> nodes;
  std::function<void()> recompute;
  size_t refilled = 0;
  bool is_refilling = false;  // It stays set once the nodes have been refilled.
};

struct Node {
  struct Input {
    Node* node = nullptr;
    int64_t elements = 0;
    DType dtype{};
    uint8_t slot = 0;
  };

  SmallList<Input, kMostInputs> inputs;  // none for a hook, which always runs
  SmallList<Tensor, 3> saved;
  std::array<Tensor, kMostOutputs> gradients;
  std::function<void(Backward&)> backward;  // empty for a leaf
  std::shared_ptr<Frame> frame;
  MemoryKind kind = MemoryKind::temporaries;
  bool is_offloaded = false;
};

struct Leaf : Node {
  Tensor grad;
  int64_t pending_uses = 0;
  bool is_parameter = false;
  std::function<void()> after_accumulating;
};

struct Modes {
  bool records_graph = true;
  bool is_training = true;
  bool offloads_saved = false;
  bool is_capped = false;  // New tensors stop growing with the model's depth, unless they are the optimizer's state.
  std::optional<DType> autocast;
  MemoryKind kind = MemoryKind::temporaries;  // New tensors count as this kind.
  Stream stream = Stream::compute;
};

// Sets a value until the end of the scope.
template <typename Value>
class Scoped {
 public:
  Scoped(Value& target, std::type_identity_t<Value> value)
      : target_(target), before_(std::exchange(target, std::move(value))) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { target_ = before_; }

 private:
  Value& target_;
  Value before_;
};

// Selective checkpointing keeps these outputs of a layer's first forward pass for its second.
struct KeptOutputs {
  std::deque<Tensor> tensors;
  int64_t products = 0;
  bool is_recomputing = false;
};

class Engine {
 public:
  Engine(RankSchedule& rank, bool device_is_cuda) : recorder(rank), is_cuda(device_is_cuda) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  Tensor empty(int64_t elements, DType dtype) { return empty(elements, dtype, modes.kind); }
  Tensor empty(int64_t elements, DType dtype, MemoryKind kind, Place place = Place::device);
  Tensor empty_on(Stream stream, int64_t elements, DType dtype, MemoryKind kind);
  Tensor empty_on_first_rank(int64_t elements, DType dtype, MemoryKind kind);
  Tensor scratch(int64_t bytes) { return empty(bytes, DType::byte, MemoryKind::workspace); }
  // The result of a kernel that reads about as much as it writes.
  Tensor computed(int64_t elements, DType dtype);
  Tensor computed_from(int64_t read_bytes, int64_t elements, DType dtype);

  // Puts a node on the tape, if any input needs a gradient, and makes it the output's producer.
  Tensor record(Tensor output, std::initializer_list<Tensor> inputs, std::initializer_list<Tensor> saved,
                std::function<void(Backward&)> backward) {
    return record_all(std::move(output), {inputs.begin(), inputs.size()}, {saved.begin(), saved.size()},
                      std::move(backward));
  }
  Tensor record_all(Tensor output, std::span<const Tensor> inputs, std::span<const Tensor> saved,
                    std::function<void(Backward&)> backward);
  // Runs when the backward pass comes back to this point of the forward pass.
  void on_backward(std::function<void()> hook);

  // Runs the nodes from `first_node` on, last first as PyTorch does, and takes them off the tape.
  void backward(Node* root, uint8_t slot, Tensor gradient, size_t first_node = 0);
  // Brings back what the node saved to the host.
  void restore(Node& node);
  size_t tape_length() const { return tape_.size(); }

  Recorder recorder;
  const bool is_cuda;
  Modes modes;
  std::vector<Tensor> autocast_cache;  // 16-bit copies of weights, until the autocast region ends
  KeptOutputs* kept_outputs = nullptr;
  std::shared_ptr<Frame> frame;
  BufferId first_buffer_after_saving = 0;  // This was the first buffer made after anything was last saved.

 private:
  Tensor allocate(int64_t elements, const Buffer& buffer);
  void keep_for_backward(Node& node, Tensor tensor);
  void run(Node& node);
  void conform(const Node::Input& input, Tensor& gradient);
  void add_to(Tensor& sum, Tensor gradient);
  void accumulate(Leaf& leaf);

  // std::deque would allocate once for each node.
  boost::container::deque<Node, void, boost::container::deque_options_t<boost::container::block_size<64>>> tape_;
  Node discarded_{.backward = [](Backward& /*pass*/) {}};  // stands for the graph of a recomputation
};

}  // namespace headroom::emulation
