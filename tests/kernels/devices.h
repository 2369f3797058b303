// For tests that run once on the CPU and once on a GPU.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "kernels/backends/open_device.h"
#include "kernels/harness/selftest.h"

namespace kernelserve {

// The parameter is "cpu", "gpu" or "emulator". Without that device, its tests show as skipped.
class OnDevice : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const bool wants_gpu = GetParam().starts_with("gpu");
    std::string why_no_gpu;
    const bool emulated = GetParam() == "emulator";
    const char* const otherwise = emulated ? "emulator:wave32" : "cpu";
    Result<std::unique_ptr<Device>> opened =
        OpenDevice(wants_gpu ? "auto" : otherwise, &why_no_gpu);
    if (emulated && !opened.ok()) GTEST_SKIP() << opened.status();
    ASSERT_TRUE(opened.ok()) << opened.status();
    device_ = *std::move(opened);
    if (wants_gpu && device_->info().backend == Backend::kCpu) GTEST_SKIP() << why_no_gpu;
  }

  Device& device() { return *device_; }

  // Nothing fails, and the kernel that takes every problem on this device really ran.
  void ExpectSuitePasses(const OpSuite& suite) {
    const Result<SelftestResult> result = RunSuites(device(), {&suite, 1}, {});
    ASSERT_TRUE(result.ok()) << result.status();
    const bool on_cpu = device().info().backend == Backend::kCpu;
    const std::string fallback = suite.op + (on_cpu ? ".cpu" : ".portable");
    int passes = 0;
    for (const CaseOutcome& outcome : result->outcomes) {
      EXPECT_NE(outcome.kind, CaseOutcome::Kind::kFailed) << outcome;
      if (outcome.kernel == fallback && outcome.kind == CaseOutcome::Kind::kPassed) ++passes;
    }
    EXPECT_GT(passes, 0) << fallback << " did not run";
  }

 private:
  std::unique_ptr<Device> device_;
};

inline std::string ParameterAsName(const ::testing::TestParamInfo<std::string>& info) {
  return info.param;
}

}  // namespace kernelserve
