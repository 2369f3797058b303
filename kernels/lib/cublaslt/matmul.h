// cuBLASLt's GEMM. The library is loaded on first use, so that the CUDA back end
// starts with nothing but the driver.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/core/device.h"

namespace kernelserve {

// Only two limits, so that a changing budget changes neither the cache's keys nor the bits.
inline int64_t LtWorkspaceWithin(int64_t budget) {
  constexpr int64_t kAdvised = int64_t{32} << 20;  // By NVIDIA, for Hopper and Blackwell.
  return budget >= kAdvised ? kAdvised : 0;
}

enum class LtAddend : uint8_t { kNone, kMatrix, kBias };

// Row-major out[batch,m,n] = alpha·a·b + addend, with sizes from 1 to 2^31-1.
struct LtProblem {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t a_batch_stride = 0;
  int64_t b_batch_stride = 0;
  int64_t c_batch_stride = 0;
  DType dtype = DType::kF32;      // E4M3 means MXFP8, which needs Blackwell and only trans_b.
  DType out_dtype = DType::kF32;  // Also of c.
  LtAddend addend = LtAddend::kNone;
  bool trans_a = false;
  bool trans_b = false;
  bool allow_tf32 = false;
  int64_t workspace_limit = 0;

  auto operator<=>(const LtProblem&) const = default;
};

struct LtOperands {
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;
  void* out = nullptr;
  void* workspace = nullptr;
  float alpha = 1;
  float beta = 0;  // Scales an addend of kind kMatrix.
  // Of MXFP8 operands, in the layout cublas_blocked.
  const void* a_scales = nullptr;
  const void* b_scales = nullptr;
};

struct LtPlan {
  int64_t workspace_bytes = 0;
  std::function<Status(const LtOperands&, Stream*)> launch;
};

// Sums in f32 and rounds once, with the same bits on every run. Declines, with the reason, when
// the library is missing or has no such algorithm.
Result<LtPlan> PlanLt(const LtProblem& problem, const DeviceInfo& device);

}  // namespace kernelserve
