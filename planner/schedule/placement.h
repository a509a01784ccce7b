// Where parameters live: which rank owns which rows, and where they sit in a group's flat buffers.
#pragma once

#include <cstdint>
#include <vector>

#include "models/model.h"

namespace headroom {

// `data` is replica and shard together: the ranks that see different samples. `ends` joins the first stage and the
// last.
enum class MeshAxis : uint8_t { replica, shard, data, tensor, pipeline, ends };
constexpr auto names_of(MeshAxis /*tag*/) {
  return spellings("replica", "shard", "data", "tensor", "pipeline", "ends");
}

// Ranks are numbered with the tensor axis innermost, so that its groups stay within a node.
struct Mesh {
  int64_t replicas = 1;
  int64_t shards = 1;
  int64_t tensor = 1;
  int64_t pipeline = 1;

  int64_t ranks() const { return replicas * shards * tensor * pipeline; }
  int64_t size_of(MeshAxis axis) const;
  // How far apart neighbours on an axis are numbered.
  int64_t stride_of(MeshAxis axis) const;
  int64_t index_of(int64_t rank, MeshAxis axis) const { return rank / stride_of(axis) % size_of(axis); }
  // The axis along which tied weights meet. Two stages need no group apart from the pipeline's.
  MeshAxis axis_of_ends() const { return pipeline > 2 ? MeshAxis::ends : MeshAxis::pipeline; }
  // The groups of ranks that a rank of the first stage is in.
  int64_t groups(bool has_tied_weights) const;
};

// Every shard holds the same number of whole rows. Rows past the parameter's end are padding, and stay zero.
struct ParameterPlacement {
  int64_t share_rows = 0;
  int64_t share_elements = 0;
  int64_t share_offset_elements = 0;  // This is for a buffer of one rank's rows of each parameter.
  int64_t whole_offset_elements = 0;  // This is for a buffer of all rows.
  int64_t row_offset = 0;             // This is for a buffer of one value for each of a rank's rows.
  int64_t column_offset = 0;          // This is for a buffer of one value for each column.
  // In a buffer of 8-bit moments the share has its codes and then its blocks' scales, or else its values in fp32.
  int64_t coded_offset_bytes = 0;
  int64_t coded_bytes = 0;
  int64_t coded_blocks = 0;
};

struct GroupPlacement {
  std::vector<ParameterPlacement> parameters;
  int64_t share_elements = 0;
  int64_t whole_elements = 0;
  int64_t share_rows = 0;
  int64_t columns = 0;
  int64_t runs = 1;  // Padding divides a share into this many unbroken runs.
  int64_t coded_bytes = 0;
};

// A weight in NF4 has its records for rows, and takes as many elements of `dtype` as have their bytes.
GroupPlacement place_group(const ParameterGroup& group, const Mesh& mesh, DType dtype);

// The real rows of one shard; the last shards may have few or none.
struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
};
RowRange owned_rows(const Parameter& parameter, const ParameterPlacement& placement, int64_t shard);

// A parameter that is not cut is on every rank of a tensor group, and a tied one on two stages.
bool is_first_holder(const Parameter& parameter, const Mesh& mesh, int64_t rank);

// Equal runs of a tensor's elements, as they lie in a rank's buffer and in the whole tensor.
struct Patch {
  int64_t own_first = 0;
  int64_t whole_first = 0;
  int64_t run_elements = 0;
  int64_t runs = 1;
  int64_t own_stride = 0;
  int64_t whole_stride = 0;  // 0 unless the tensor is cut by its columns
};
// Where some rows of a rank's part of a parameter belong. Padding is in no patch.
std::vector<Patch> patches_of(const Parameter& parameter, const RowRange& rows, int64_t tensor_rank);

}  // namespace headroom
