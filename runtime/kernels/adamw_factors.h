#pragma once

namespace headroom {

// One update's constants, with PyTorch's bias corrections folded in. NVRTC compiles this too, so it includes nothing.
struct AdamWFactors {
  float gradient;  // It undoes the loss's scale, and clips.
  float decay;
  float first_share;
  float second_share;
  float second_kept;
  float step;
  float root;
  float epsilon;
};

}  // namespace headroom
