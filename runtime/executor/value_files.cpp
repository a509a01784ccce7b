#include "runtime/executor/value_files.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/weights/checkpoint.h"
#include "support/random.h"

namespace headroom {
namespace {

double unit_interval(uint64_t bits) { return static_cast<double>((bits & UINT32_MAX) + 1) * 0x1p-32; }

// Box and Muller's transform, from the two halves of one seed.
double standard_normal(uint64_t seed) {
  return std::sqrt(-2 * std::log(unit_interval(seed >> 32U))) * std::cos(2 * std::numbers::pi * unit_interval(seed));
}

void draw_initial_values(const Parameter& parameter, uint64_t seed, int64_t first_element, std::span<float> into) {
  const InitialValue initial = parameter.initial_value;
  if (initial == InitialValue::zeros || initial == InitialValue::ones) {
    std::ranges::fill(into, initial == InitialValue::ones ? 1.0F : 0.0F);
    return;
  }
  seed = derive_seed(seed, parameter.name);
  auto element = static_cast<uint64_t>(first_element);
  for (float& value : into) {
    const uint64_t bits = derive_seed({seed, element++});
    value =
        static_cast<float>(parameter.initial_deviation *
                           (initial == InitialValue::normal ? standard_normal(bits) : (2 * unit_interval(bits)) - 1));
  }
}

// Files are read and written as fp32, so 16-bit values go through a small buffer.
void transfer_run(const ValueFiles& files, const Use& use, const Parameter& parameter, int64_t first_element,
                  const at::Tensor& values) {
  constexpr int64_t kChunkElements = int64_t{1} << 18U;
  const bool is_wide = values.scalar_type() == at::kFloat;
  for (const at::Tensor& piece : values.split(is_wide ? values.numel() : kChunkElements)) {
    const at::Tensor wide = is_wide ? piece : at::empty(piece.sizes(), at::TensorOptions(at::kFloat));
    const std::span<float> floats(wide.data_ptr<float>(), static_cast<size_t>(wide.numel()));
    if (use.access == Access::write) {
      files.read(use.role, parameter, first_element, floats);
      piece.copy_(wide);
    } else {
      wide.copy_(piece);
      files.write(use.role, parameter, first_element, floats);
    }
    first_element += piece.numel();
  }
}

}  // namespace

WeightFiles::WeightFiles(const RunSpec& spec) : seed_(derive_seed({spec.hyperparameters.seed, kInitialWeightsStream})) {
  if (!spec.paths.weights.empty()) sources_ = locate_parameters(*spec.job.model, spec.paths.weights);
  if (spec.paths.saved_weights.empty()) return;
  const Model& model = *spec.job.model;
  targets_ = locate_parameters(
      spec.strategy.tuning == Tuning::full ? model : trainable_part(with_adapters(model, spec.strategy.lora)),
      spec.paths.saved_weights);
}

void WeightFiles::read(Role /*role*/, const Parameter& parameter, int64_t first_element, std::span<float> into) const {
  if (const auto source = sources_.find(parameter.name); source != sources_.end()) {
    read_elements(source->second, first_element, into);
  } else {
    draw_initial_values(parameter, seed_, first_element, into);
  }
}

void WeightFiles::write(Role /*role*/, const Parameter& parameter, int64_t first_element,
                        std::span<const float> from) const {
  write_elements(targets_.at(parameter.name), first_element, from);
}

Holding holding_of(const Schedule& schedule, int64_t rank, size_t group, size_t index, Rows rows) {
  const Mesh& mesh = schedule.mesh;
  const Parameter& parameter = schedule.model->groups[group].parameters[index];
  const int64_t shard = mesh.index_of(rank, MeshAxis::shard);
  const bool is_writer = mesh.index_of(rank, MeshAxis::replica) == 0 && is_first_holder(parameter, mesh, rank);
  if (rows == Rows::value_per_column) return {{{0, 0, parameter.row_elements()}}, is_writer && shard == 0};
  const RowRange owned = owned_rows(parameter, schedule.placements[group].parameters[index], shard);
  return {patches_of(rows == Rows::value_per_row ? Parameter{.shape = {parameter.rows()}} : parameter, owned,
                     mesh.index_of(rank, MeshAxis::tensor)),
          is_writer};
}

void transfer_values(const Schedule& schedule, int64_t rank, const Step& step, const std::vector<at::Tensor>& parts,
                     const ValueFiles& files) {
  const Use& use = step.uses.front();
  const bool reads = use.access == Access::write;
  for (size_t index = 0; index < parts.size(); ++index) {
    const Parameter& parameter = schedule.model->groups[step.group].parameters[index];
    const Holding holding = holding_of(schedule, rank, step.group, index, use.rows);
    if (!reads && !holding.is_writer) continue;
    const bool starts_whole =
        holding.patches.size() == 1 && holding.patches[0].runs == 1 && holding.patches[0].own_first == 0;
    if (reads) parts[index].slice(0, starts_whole ? holding.patches[0].run_elements : 0).zero_();
    for (const Patch& patch : holding.patches) {
      for (int64_t run = 0; run < patch.runs; ++run) {
        transfer_run(files, use, parameter, patch.whole_first + (run * patch.whole_stride),
                     parts[index].narrow(0, patch.own_first + (run * patch.own_stride), patch.run_elements));
      }
    }
  }
}

}  // namespace headroom
