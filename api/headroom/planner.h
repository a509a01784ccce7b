// headroom's planner, for C++ programs. This is the only public header: later releases add to it, and change nothing.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace headroom::planner {

// A question, as the command takes it. What is left empty or 0 is left out.
struct Request {
  std::string model;  // The model is a preset, a Hub id, a folder or a config.json.
  std::string gpu;    // a name from `headroom gpus`, or a profile file
  int64_t gpus = 0;
  int64_t seq_len = 0;
  std::vector<std::string> flags;  // any other flags of `headroom fit`, a word each, as in {"--sharding", "zero3"}
};

// With `unknown`, something in the job is not modelled, and the figures leave it out.
enum class Verdict : uint8_t { fits, tight, gpu_oom, host_oom, invalid, unknown };

struct Finding {
  std::string code;
  std::string message;
  std::string fix;
};

// A job that does not fit has the figures that it would need.
struct Answer {
  Verdict verdict = Verdict::invalid;
  int64_t gpu_used_bytes = 0;  // This is the fullest GPU's, with the CUDA context and NCCL.
  int64_t gpu_capacity_bytes = 0;
  int64_t host_bytes = 0;  // This is the fullest node's.
  double step_seconds = 0;
  std::string flags;  // These flags state the strategy, as they would be typed.
  std::vector<Finding> findings;
  std::string text;  // what the command prints
  std::string json;  // what it prints with --json, which has every figure

  bool can_run() const { return verdict == Verdict::fits || verdict == Verdict::tight; }
};

// The request is at fault, and the message says where. Any other failure is some other std::exception.
class BadRequest : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// As the commands of the same names. They print nothing and write no answer to a file, and threads may call them at
// once.
Answer fit(const Request& request);
Answer plan(const Request& request);

// As in "0.1.0".
std::string version();

}  // namespace headroom::planner
