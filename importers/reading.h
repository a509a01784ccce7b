// Gives facts their meaning: headroom's flags for the job that the files describe, each with where it came from.
#pragma once

#include "importers/facts.h"
#include "planner/job/job.h"
#include "planner/stacks/emulation/versions.h"

namespace headroom::setup {

struct ReadSetting {
  std::string flag;  // "--micro-batch", or "--set"
  std::string value;
  Origin origin;
  std::string default_of;  // This names who chose it. `origin` is then where the files could say it.

  // "--micro-batch", or "zero_init"
  std::string name() const { return flag == "--set" ? value.substr(0, value.find('=')) : flag; }
};

// A flag that the user has to give.
struct Need {
  std::string flag;  // "--seq-len", or "--set eval_samples=N"
  std::string cause;
  Origin origin;

  // "--seq-len", or "eval_samples"
  std::string name() const { return flag.starts_with("--set ") ? flag.substr(6, flag.find('=') - 6) : flag; }
  std::string text() const { return flag + ": " + cause; }
};

struct Reading {
  std::vector<ReadSetting> settings;
  std::vector<Need> missing;
  std::vector<Finding> findings;
  int64_t processes = 0;  // 0 where the launcher takes every GPU
  int64_t nodes = 0;
  int64_t gpus_at_hand = 0;  // 0 where unknown
  // Without one, a single process drives all of `processes`, which then counts GPUs.
  bool has_process_group = false;

  void add(const std::string& flag, const std::string& value, const Fact& fact);
  void assume(const std::string& flag, const std::string& value, const std::string& whose, const Facts& facts);
  void set(Setting setting, int64_t value, const Fact& fact) { add("--set", format_setting(setting, value), fact); }
  // Each flag is asked for once.
  void ask(const std::string& flag, std::string cause, Origin origin = {});
  void ask(const std::string& flag, const Fact& unknown);
  const ReadSetting* find(std::string_view name) const;
  std::string value_of(std::string_view name) const;
};

// Holds the facts that come from flags and from this machine, and not from the files.
struct Surroundings {
  Settings settings;  // These are the user's, with the versions that the files give.
  std::optional<Objective> objective;
  std::optional<DType> checkpoint_dtype;
  int64_t layers = 0;            // 0 with no model
  std::optional<Tuning> tuning;  // It is set where a flag gives it.
  bool has_bf16 = true;
  bool is_cpu = false;
  int64_t gpus = 0;  // 0 where unknown
  int64_t nodes = 0;
  int64_t gpus_per_node_here = 0;  // It is set where the card is taken to be this machine's.

  emulation::Versions versions() const { return emulation::versions_of(settings); }
};

enum class Wrapping : uint8_t { none, deepspeed, fsdp };
Wrapping wrapping_of(const Facts& facts);

// Versions, the card and the host.
void read_surroundings(Facts& facts, Reading& reading);
// Reads all the rest. It completes the facts with the framework's defaults, and `surroundings` with its version.
void read_job(Facts& facts, Surroundings& surroundings, Reading& reading);

// Mistakes that need no simulation to be found.
void find_mistakes(const Facts& facts, const Surroundings& surroundings, Reading& reading);
// Returns all that the job holds which may change its memory and is not modelled.
std::vector<Unmodelled> find_unmodelled(const Facts& facts, const Reading& reading);
// Returns whether this is one of Trainer's options, in the config of a framework that passes over it.
bool is_dropped_by_framework(const Facts& facts, const std::string& option);
// These need no model. They say what a set-up does, and what is wrong with it whatever the model.
std::vector<std::string> explain(const Reading& reading);
void find_mistakes_without_model(const Surroundings& surroundings, Reading& reading);

// The count that the launcher is given, and where; or 0 where it takes all that it sees.
std::pair<int64_t, const Fact*> stated_processes(const Facts& facts, int64_t nodes);
// Returns the 4 of "gpu:a100:4".
int64_t last_number_in(Fact fact);

// The variable that a name is a slip of the fingers for, or nothing.
std::string intended_variable(const std::string& name);
// The same for an option that bears on memory.
std::string intended_option(const Facts& facts, const std::string& name);

}  // namespace headroom::setup
