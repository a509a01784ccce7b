// A checkpoint stores runs of each tensor's elements, under its name, so that any number of ranks can read it.
#pragma once

#include <map>
#include <span>

#include "models/weights/safetensors.h"
#include "planner/schedule/schedule.h"
#include "run/checkpoints/manifest.h"

namespace headroom {

// As in "second_moment/model.norm.weight".
std::string state_name(Role role, const Parameter& parameter);
// How a file holds a patch: as a vector, or as a matrix if it has only some of the tensor's columns.
TensorShape slice_of(const std::string& state, const Patch& patch, DType dtype);

class Slices {
 public:
  // Reads only headers.
  Slices(const fs::path& checkpoint, const std::vector<StateFile>& files);

  // Both throw InputError unless the files hold all of those elements.
  void read(const std::string& state, int64_t first_element, std::span<float> into) const;
  void write(const std::string& state, int64_t first_element, std::span<const float> from) const;

 private:
  // A state's slices, by their first column and then their first element. Vectors all count as in column 0.
  struct State {
    int64_t row_elements = 0;  // 0 where its slices are vectors
    std::map<int64_t, std::map<int64_t, StoredTensor>> by_column;
  };
  // Elements that lie together both in the tensor and in one slice.
  struct Run {
    const StoredTensor* slice = nullptr;
    int64_t offset = 0;
    int64_t elements = 0;
  };

  Run find(const std::string& state, int64_t element) const;

  fs::path checkpoint_;
  std::map<std::string, State> by_state_;
};

}  // namespace headroom
