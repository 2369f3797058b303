#include "kernels/backends/cuda/architectures.h"

#include <gtest/gtest.h>

namespace kernelserve::gpu {
namespace {

TEST(CudaArchitectures, OnlyMachineCodeIsPreloaded) {
  EXPECT_TRUE(HasMachineCode("75-virtual 90-real", "sm_90"));
  EXPECT_FALSE(HasMachineCode("75-virtual 90-real", "sm_75"));
  EXPECT_FALSE(HasMachineCode("75-virtual 90-real", "sm_86"));
  EXPECT_TRUE(HasMachineCode("75 120", "sm_75"));
  EXPECT_FALSE(HasMachineCode("120", "sm_12"));
  EXPECT_TRUE(HasMachineCode("native", "sm_89"));
}

}  // namespace
}  // namespace kernelserve::gpu
