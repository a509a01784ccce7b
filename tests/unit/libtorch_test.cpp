#include "run/launch/libtorch.h"

#include <gmock/gmock.h>

namespace headroom {
namespace {

TEST(LibTorch, KernelsServeLaterCardsOfTheirGenerationAndPtxAllLaterOnes) {
  const std::string built =
      "  - NVCC architecture flags: -gencode;arch=compute_75,code=sm_75;-gencode;arch=compute_86,code=sm_86";
  for (const int capability : {75, 86, 89}) EXPECT_TRUE(has_kernels_for(capability, built)) << capability;
  for (const int capability : {70, 80, 90}) EXPECT_FALSE(has_kernels_for(capability, built)) << capability;
  EXPECT_TRUE(has_kernels_for(90, built + ";-gencode;arch=compute_86,code=compute_86"));
  EXPECT_TRUE(has_kernels_for(70, "a build that does not say"));
}

}  // namespace
}  // namespace headroom
