// Logs every allocation of PyTorch's CPU allocator, on every thread, between the operators that make them.
// tensor_meter.py compiles this file, loads it and interprets the log.

#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

enum class Action : int64_t { kAllocate, kFree, kEnterOperator, kLeaveOperator, kMark };

struct Event {
  Action action;
  int64_t thread;   // An index into the names.
  int64_t subject;  // An address, or an operator's index into the names.
  int64_t bytes;
};

struct Log {
  std::mutex mutex;
  std::atomic<bool> recording = false;
  std::vector<Event> events;
  std::deque<std::string> names;
  std::unordered_map<std::string, int64_t> operator_indices;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};

// Never destroyed: tensors are still being freed while the process exits.
Log& TheLog() {
  static Log* const log = new Log;
  return *log;
}

int64_t AddName(Log& log, const char* name) {
  log.names.emplace_back(name);
  return static_cast<int64_t>(log.names.size()) - 1;
}

int64_t ThisThread(Log& log) {
  thread_local int64_t index = -1;
  if (index < 0) {
    std::array<char, 32> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    index = AddName(log, name.data());
  }
  return index;
}

void Record(Action action, const void* address = nullptr, size_t bytes = 0) {
  Log& log = TheLog();
  if (!log.recording) return;
  const std::scoped_lock lock(log.mutex);
  const int64_t thread = ThisThread(log);
  // Most operators neither allocate nor free, and leave no trace.
  if (action == Action::kLeaveOperator && !log.events.empty() && log.events.back().action == Action::kEnterOperator &&
      log.events.back().thread == thread) {
    log.events.pop_back();
    return;
  }
  log.events.push_back({action, thread, reinterpret_cast<int64_t>(address), static_cast<int64_t>(bytes)});
}

std::unique_ptr<at::ObserverContext> EnterOperator(const at::RecordFunction& call) {
  std::string name = call.name();
  if (const std::string overload = call.overload_name(); !overload.empty()) name += "." + overload;
  Log& log = TheLog();
  const std::scoped_lock lock(log.mutex);
  const auto [entry, is_new] = log.operator_indices.try_emplace(name);
  if (is_new) entry->second = AddName(log, name.c_str());
  log.events.push_back({Action::kEnterOperator, ThisThread(log), entry->second, 0});
  return nullptr;
}

void LeaveOperator(const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) {
  Record(Action::kLeaveOperator);
}

void Free(void* address) {
  if (address != nullptr) Record(Action::kFree, address);
  c10::free_cpu(address);
}

class LoggingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* address = c10::alloc_cpu(bytes);
    if (address != nullptr) Record(Action::kAllocate, address, bytes);
    return {address, address, &Free, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" {

void meter_start() {
  static auto* const allocator = new LoggingAllocator;
  c10::SetCPUAllocator(allocator, /*priority=*/1);
  Log& log = TheLog();
  log.events.clear();
  log.recording = true;
  log.callback = at::addGlobalCallback(
      at::RecordFunctionCallback(&EnterOperator, &LeaveOperator).scopes({at::RecordScope::FUNCTION}));
}

void meter_mark() { Record(Action::kMark); }

// Returns the number of events.
int64_t meter_stop() {
  Log& log = TheLog();
  at::removeCallback(log.callback);
  log.recording = false;
  const std::scoped_lock lock(log.mutex);
  return static_cast<int64_t>(log.events.size());
}

const void* meter_events() { return TheLog().events.data(); }

const char* meter_name(int64_t index) { return TheLog().names.at(index).c_str(); }

bool meter_owns(const c10::StorageImpl* storage) { return storage->data_ptr().get_deleter() == &Free; }

}  // extern "C"
