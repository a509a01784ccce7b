#include "run/launch/resumption.h"

#include <fmt/format.h>

#include <charconv>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "models/weights/checkpoint.h"
#include "support/checksum.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

constexpr const char* kModel = "--model";
constexpr const char* kData = "--data";
constexpr const char* kStarted = "started";

// Negative where it is not a number.
double number_in(std::string_view text) { return parse_number(text, 0.0, 1e9).value_or(-1e18); }

// sbatch's --time: minutes, minutes:seconds, hours:minutes:seconds, or days- and then hours first.
double slurm_seconds(std::string_view text) {
  const size_t dash = text.find('-');
  const bool has_days = dash != std::string_view::npos;
  const std::vector<std::string_view> parts = split(has_days ? text.substr(dash + 1) : text, ':');
  if (parts.empty() || parts.size() > 3) return -1;
  double seconds = has_days ? 86'400 * number_in(text.substr(0, dash)) : 0;
  double unit_seconds = has_days || parts.size() == 3 ? 3600 : 60;
  for (const std::string_view part : parts) seconds += std::exchange(unit_seconds, unit_seconds / 60) * number_in(part);
  return seconds;
}

// The ranks name the damaged ones, when they look for one to restore.
std::optional<std::pair<fs::path, Manifest>> newest_readable(const fs::path& checkpoints) {
  for (const fs::path& checkpoint : list_checkpoints(checkpoints)) {
    try {
      return std::pair(checkpoint, read_manifest(checkpoint));
    } catch (const NewerFormat&) {
      throw;
    } catch (const std::runtime_error&) {
      continue;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string model_fingerprint(const std::string& config_text, const Model& model, const fs::path& weights) {
  constexpr int64_t kSampledElements = 256;
  std::string sampled = parse_json(config_text, "config.json").dump();
  if (weights.empty()) return checksum_of(sampled);
  for (const auto& [name, tensor] : locate_parameters(model, weights)) {
    std::vector<float> values(static_cast<size_t>(std::min(kSampledElements, tensor.elements())));
    read_elements(tensor, 0, values);
    for (const std::byte byte : std::as_bytes(std::span(values))) sampled += static_cast<char>(byte);
  }
  return checksum_of(sampled);
}

RunIdentity identity_of(const RunSpec& spec, const std::string& data_fingerprint, int64_t started_unix_seconds) {
  const Strategy& strategy = spec.strategy;
  RunIdentity identity = {{kModel, model_fingerprint(spec.model_config, *spec.job.model, spec.paths.weights)},
                          {kData, data_fingerprint},
                          {kStarted, std::to_string(started_unix_seconds)},
                          {"--global-batch", std::to_string(spec.job.workload.global_batch)},
                          {"--seed", std::to_string(spec.hyperparameters.seed)},
                          {"--no-shuffle", spec.hyperparameters.shuffles ? "off" : "on"},
                          {"--optimizer", name_of(strategy.optimizer)},
                          {"--tuning", name_of(strategy.tuning)}};
  if (strategy.tuning == Tuning::full) return identity;
  identity.insert({{"--lora-rank", std::to_string(strategy.lora.rank)},
                   {"--lora-alpha", fmt::format("{}", strategy.lora.alpha)},
                   {"--lora-targets", strategy.lora.targets}});
  return identity;
}

int64_t first_start_of(const fs::path& checkpoints) {
  auto newest = newest_readable(checkpoints);
  return newest ? std::strtoll(newest->second.identity[kStarted].c_str(), nullptr, 10)
                : static_cast<int64_t>(unix_seconds());
}

void check_can_resume(const RunSpec& spec) {
  const auto newest = newest_readable(spec.paths.checkpoints);
  if (!newest) return;
  const auto& [checkpoint, manifest] = *newest;
  for (const auto& [flag, value] : manifest.identity) {
    const auto now = spec.identity.find(flag);
    if (now == spec.identity.end() || now->second == value) continue;
    if (flag == kModel || flag == kData) {
      throw InputError(fmt::format("{}: {} that {} was trained on; restore {}, or name a new --output", flag,
                                   flag == kModel ? "this is not the model" : "these are not the tokens",
                                   checkpoint.string(),
                                   flag == kModel ? "it" : "the data and --seq-len, --packing and --chat-template"));
    }
    throw InputError(fmt::format("{}: is {}, but was {} for {}; restore it, or name a new --output", flag, now->second,
                                 value, checkpoint.string()));
  }
  if (manifest.progress.step <= spec.hyperparameters.steps) return;
  throw InputError(
      fmt::format("--steps: {} is already past update {}", checkpoint.string(), spec.hyperparameters.steps));
}

std::string with_resume_hint(const std::string& failure, const fs::path& checkpoints) {
  const std::vector<fs::path> kept = list_checkpoints(checkpoints);
  if (kept.empty()) return failure;
  return fmt::format("{}. {} is kept, and --resume goes on from it", failure, kept.front().string());
}

double parse_duration_seconds(const std::string& text, const char* flag) {
  constexpr std::array kUnits = {std::pair('s', 1.0), std::pair('m', 60.0), std::pair('h', 3600.0),
                                 std::pair('d', 86'400.0)};
  double seconds = slurm_seconds(text);
  for (const auto& [letter, unit_seconds] : kUnits) {
    if (text.ends_with(letter))
      seconds = unit_seconds * number_in(trim(std::string_view(text).substr(0, text.size() - 1)));
  }
  if (seconds > 0) return seconds;
  throw InputError(fmt::format("{}: '{}' is not a time, as in 90s, 30m, 12h or 1-06:00:00", flag, text));
}

double deadline_of(const std::optional<std::string>& time_limit) {
  if (time_limit) return unix_seconds() + parse_duration_seconds(*time_limit, "--time-limit");
  return std::strtod(environment_variable("SLURM_JOB_END_TIME").value_or("0").c_str(), nullptr);
}

}  // namespace headroom
