// A tensor with a size and no contents. Its storage is freed with the last reference to it, as in PyTorch, so code that
// holds what the Python code holds frees memory when that does.
#pragma once

#include <boost/smart_ptr/intrusive_ptr.hpp>
#include <boost/smart_ptr/intrusive_ref_counter.hpp>

#include "planner/stacks/emulation/recorder.h"

namespace headroom::emulation {

class Engine;
struct Node;

class Storage : public boost::intrusive_ref_counter<Storage, boost::thread_unsafe_counter> {
 public:
  Storage(Recorder& recorder, const Buffer& buffer) : recorder_(recorder), id_(recorder.allocate(buffer)) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() { recorder_.free(id_, is_used_on_another_stream_); }

  BufferId id() const { return id_; }
  Buffer& buffer() { return recorder_.buffer(id_); }
  void record_stream() { is_used_on_another_stream_ = true; }

 private:
  Recorder& recorder_;
  BufferId id_;
  bool is_used_on_another_stream_ = false;
};

struct Tensor {
  Engine* engine = nullptr;
  boost::intrusive_ptr<Storage> storage;  // null for a parameter, whose memory its owner manages
  int64_t elements = 0;
  Node* producer = nullptr;  // null where no gradient is needed
  DType dtype{};
  uint8_t slot = 0;  // This is its place among the producer's outputs.
  bool is_view = false;

  explicit operator bool() const { return engine != nullptr; }
  int64_t bytes() const { return elements * bytes_of(dtype); }
  bool requires_grad() const { return producer != nullptr; }
  bool is_sole_owner() const { return storage && storage->use_count() == 1; }

  // A buffer is reported as what it turns out to be for.
  void count_as(MemoryKind kind) const {
    if (storage) storage->buffer().kind = kind;
  }
  // Says whether it stops growing with the model's depth. By default only the device's buffers for transfers do.
  void cap(bool is_capped = true) const {
    if (storage) storage->buffer().is_capped = is_capped;
  }
  // Once freed, its block is not reused until the other stream is known to be done with it.
  void record_stream() const {
    if (storage) storage->record_stream();
  }
};

}  // namespace headroom::emulation
