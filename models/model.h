// A model, described once: blocks of typed operators over [tokens, width] values.
// The planner has one rule for each kind of operator, and the runtime one forward and one backward.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "models/operator.h"
#include "models/quantization.h"
#include "models/weights/block_codes.h"
#include "support/dtype.h"

namespace headroom {

namespace tracing {
struct Trace;
}

enum class InitialValue : uint8_t { normal, zeros, ones, uniform };

// How tensor parallelism divides a parameter. Each of the whole's equal pieces, as Q, K and V are in one matrix, is
// divided by itself. What the last ranks hold past a piece's end is padding, and stays zero.
struct ParameterCut {
  size_t dimension = 0;
  int64_t whole_size = 0;
  int64_t pieces = 1;
};

struct Parameter {
  std::string name;  // transformers saves it under this name.
  std::vector<int64_t> shape;
  InitialValue initial_value = InitialValue::normal;
  double initial_deviation = 0;  // For `uniform`, this is the bound.
  bool trainable = true;
  std::vector<std::string> tied_names;  // The other modules that share it have these names for it.
  std::optional<ParameterCut> cut;      // `shape` is then one rank's part
  std::optional<Nf4Record> nf4;         // A frozen matrix may be stored so, with its outputs as its rows.
  bool is_transposed = false;           // The model's files then have it the other way round.
  std::string source_name;              // A trainable copy of a frozen parameter starts as the one of this name.
  // Published checkpoints hold it under these names, one after another. "{}" stands for each expert in turn.
  std::vector<std::string> stored_names;
  std::optional<bool> is_decayed;

  // All experts' rows count together, so that ranks can share a few experts evenly.
  int64_t rows() const {
    return is_matrix() ? std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies()) : shape.front();
  }
  int64_t row_elements() const { return is_matrix() ? shape.back() : 1; }
  int64_t elements() const { return rows() * row_elements(); }
  bool is_matrix() const { return shape.size() > 1; }
  int64_t nf4_records() const { return (elements() + Nf4Record::kElements - 1) / Nf4Record::kElements; }
  // As in Trainer, all is decayed but biases and norms.
  bool decays() const { return is_decayed.value_or(is_matrix()); }
};

// Parameters that are gathered, reduced and updated together. Blocks with tied weights share one group.
struct ParameterGroup {
  std::vector<Parameter> parameters;
  bool has_8_bit_moments = false;

  bool is_trainable() const { return parameters.front().trainable; }
};

enum class BlockRole : uint8_t { embedding, positions, layer, final_norm, head };
constexpr auto names_of(BlockRole /*tag*/) {
  return spellings("embedding", "positions", "layer", "final norm", "head");
}

inline constexpr size_t kBlockInput = 0;

// A value that is some of another's columns, and has no memory of its own.
struct View {
  size_t value = 0;
  size_t parent = 0;
  int64_t first_column = 0;

  bool operator==(const View&) const = default;
};

// A value that an earlier block made, such as keys that layers share. Its gradient goes back to that block.
struct SideValue {
  size_t value = 0;
  size_t source_block = 0;
  size_t source_value = 0;

  bool operator==(const SideValue&) const = default;
};

struct Block {
  std::string name;
  BlockRole role{};
  int64_t layer = 0;  // It counts the blocks whose role is `layer`.
  size_t group = 0;
  size_t adapter_group = kNone;
  std::vector<int64_t> value_widths;  // value kBlockInput comes from the block before, and the last goes to the next
  std::vector<Operator> operators;
  std::vector<View> views;
  std::vector<SideValue> imports;
  std::vector<size_t> exports;  // Later blocks import these values.
  std::string stored_factor;    // This names a number in the checkpoint that is never trained.

  // Returns the first operator of a family, or null.
  template <typename Attributes>
  const Operator* find() const {
    for (const Operator& op : operators) {
      if (op.try_as<Attributes>() != nullptr) return &op;
    }
    return nullptr;
  }
};

// Part of an image or audio encoder, which a job on text loads and never runs.
struct TowerModule {
  std::string name;      // It is the last part of the module's path, by which LoRA's targets are matched.
  int64_t in_width = 0;  // It is 0 for whatever is no linear layer, and `out_width` then counts the elements.
  int64_t out_width = 0;
  int64_t copies = 1;
  bool has_bias = false;

  int64_t elements() const { return copies * out_width * (std::max<int64_t>(1, in_width) + (has_bias ? 1 : 0)); }
};

// All of a model but its blocks and their parameters.
struct ModelFacts {
  std::string name;         // transformers saves it under this name.
  std::string family;       // config.json's model_type
  std::string base_prefix;  // some checkpoints leave this off their tensors' names
  int64_t layers = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  bool max_positions_is_hard = false;  // false for RoPE that merely was not trained further
  std::optional<DType> checkpoint_dtype;
  std::string why_not_native;                   // what the runtime lacks to train it; empty if nothing
  bool is_approximate = false;                  // The family is unknown, and is described as the nearest Llama.
  int64_t undescribed_parameters = 0;           // The checkpoint has these, and no operator uses them.
  std::string why_not_traced;                   // It is set where a trace was wanted, and could not be made.
  std::shared_ptr<const tracing::Trace> trace;  // It is null for a model that is described here.
  bool has_traced_towers = false;
  bool can_checkpoint = true;  // transformers cannot checkpoint the layers of a few traced families.
  std::vector<TowerModule> towers;
  std::optional<Quantization> quantization;  // It is set for a checkpoint that is already quantised.
  std::vector<std::string> unread_keys;      // These keys of config.json may bear on shapes, and are not understood.

  bool has_towers() const { return !towers.empty() || has_traced_towers; }
  bool is_stored_in_nf4() const { return quantization && quantization->is_nf4; }
};

struct Model : ModelFacts {
  std::vector<ParameterGroup> groups;
  std::vector<Block> blocks;

  Model without_blocks() const { return {static_cast<const ModelFacts&>(*this)}; }
  int64_t parameter_count() const;
  int64_t trainable_parameter_count() const;
  const Parameter& parameter_of(const Block& block, const ParameterUse& use) const {
    return groups[use.is_in_adapter_group() ? block.adapter_group : block.group].parameters[use.index];
  }
  int64_t hidden_width() const;
  bool has_side_values() const;
  // Whether a checkpoint must hold more than the parameters, which a trained one then takes over from its base.
  bool has_untrained_tensors() const;
  // Returns each different value that the attributes of a family of operators have in this model.
  template <typename Attributes>
  std::vector<Attributes> all() const {
    std::vector<Attributes> found;
    for (const Block& block : blocks) {
      for (const Operator& op : block.operators) {
        const auto* attributes = op.try_as<Attributes>();
        if (attributes != nullptr && std::ranges::count(found, *attributes) == 0) found.push_back(*attributes);
      }
    }
    return found;
  }
  // Whether two blocks have the same operators on parameters of the same shapes, and so cost the same.
  bool are_alike(const Block& left, const Block& right) const;
};

}  // namespace headroom
