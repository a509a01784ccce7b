#include "runtime/training/checkpoints.h"

#include <cstdio>

#include "support/checksum.h"

namespace headroom {
namespace {

std::vector<TensorShape> slices_to_write(const Executor& executor, int64_t rank) {
  const Schedule& schedule = executor.schedule();
  std::vector<TensorShape> slices;
  for (const Step& step : executor.programs().checkpoint.steps) {
    if (step.action != Action::write_state) continue;
    const Use& use = step.uses.front();
    const std::vector<Parameter>& parameters = schedule.model->groups[step.group].parameters;
    for (size_t index = 0; index < parameters.size(); ++index) {
      const Holding holding = holding_of(schedule, rank, step.group, index, use.rows);
      if (!holding.is_writer) continue;
      for (const Patch& patch : holding.patches)
        slices.push_back(
            slice_of(state_name(use.role, parameters[index]), patch, executor.programs().buffers[use.buffer].dtype));
    }
  }
  return slices;
}

std::string file_of(size_t rank) { return "rank-" + std::to_string(rank) + ".safetensors"; }

// Each rank reads some of the files. Returns the first damage that any finds.
std::string find_damage(const fs::path& checkpoint, Manifest& manifest, ControlStore& control) {
  std::string damage;
  try {
    manifest = read_manifest(checkpoint);
  } catch (const std::runtime_error& error) {
    damage = error.what();
  }
  const std::vector<StateFile> files = manifest.all_files();
  for (auto index = static_cast<size_t>(control.rank()); index < files.size() && damage.empty();
       index += static_cast<size_t>(control.ranks()))
    damage = damage_to(checkpoint, files[index]);
  for (const std::string& found : control.exchange(damage)) {
    if (!found.empty()) return found;
  }
  return "";
}

}  // namespace

Watchdog::Task flushing(Watchdog& watchdog, const fs::path& file) {
  constexpr double kSlowestBytesPerSecond = 10e6;  // a 100 Mbit/s link to the file server
  return {watchdog, Lane::host, "flush to disk", static_cast<double>(fs::file_size(file)) / kSlowestBytesPerSecond};
}

void save_checkpoint(const RunSpec& spec, const Progress& progress, Executor& executor, ControlStore& control) {
  const fs::path folder = unfinished_checkpoint(spec.paths.checkpoints);
  std::string checksum;
  if (const std::vector<TensorShape> slices = slices_to_write(executor, control.rank()); !slices.empty()) {
    const std::string name = file_of(static_cast<size_t>(control.rank()));
    fs::create_directories(folder);
    create_safetensors(folder / name, slices);
    const CheckpointFiles files(folder, {{name}});
    executor.run(executor.programs().checkpoint, {.files = &files});
    const Watchdog::Task task = flushing(executor.watchdog(), folder / name);
    File(folder / name, File::Mode::write).sync();
    checksum = checksum_of_file(folder / name);
  }
  const std::vector<std::string> checksums = control.exchange(checksum);
  if (control.rank() == 0) {
    Manifest manifest{progress, spec.identity};
    for (size_t rank = 0; rank < checksums.size(); ++rank) {
      if (!checksums[rank].empty()) manifest.files.push_back({file_of(rank), checksums[rank]});
    }
    manifest.companions = add_companions(folder, spec.paths.companions);
    publish_checkpoint(spec.paths.checkpoints, manifest, spec.hyperparameters.kept_checkpoints);
  }
  control.exchange("");
}

std::optional<Progress> restore_checkpoint(const RunSpec& spec, Executor& executor, ControlStore& control) {
  const std::vector<fs::path> checkpoints = list_checkpoints(spec.paths.checkpoints);
  std::string damage;
  for (size_t index = 0; index < checkpoints.size(); ++index) {
    Manifest manifest;
    damage = find_damage(checkpoints[index], manifest, control);
    const std::string news =
        damage.empty() ? "Resuming from " + checkpoints[index].string() : "Damaged, and passed over: " + damage;
    if (control.rank() == 0) std::fputs((news + "\n").c_str(), stderr);
    if (!damage.empty()) continue;
    for (size_t newer = 0; newer < index && control.rank() == 0; ++newer) set_aside(checkpoints[newer]);
    const CheckpointFiles files(checkpoints[index], manifest.files);
    executor.run(executor.programs().restore, {.files = &files});
    return manifest.progress;
  }
  if (checkpoints.empty()) return std::nullopt;
  throw RunError("every checkpoint is damaged (" + damage + "); to start again, name a new --output");
}

}  // namespace headroom
