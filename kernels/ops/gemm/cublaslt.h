// cuBLASLt's GEMM. The library is loaded on first use, so that the CUDA back end
// starts with nothing but the driver.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "kernels/core/device.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {

enum class LtAddend : uint8_t { kNone, kMatrix, kBias };

// How the library can do the whole epilogue, if it can. Its activations are left alone, as they
// approximate and drop NaN; so is an alpha of 0, with which it skips the GEMM and its NaN.
std::optional<LtAddend> FusedAddend(const Params& params);

// Row-major out[batch,m,n] = alpha·a·b + addend, with sizes from 1 to 2^31-1.
struct LtProblem {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t a_batch_stride = 0;
  int64_t b_batch_stride = 0;
  int64_t c_batch_stride = 0;
  DType dtype = DType::kF32;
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
};

struct LtPlan {
  int64_t workspace_bytes = 0;
  std::function<Status(const LtOperands&, Stream*)> launch;
};

// Sums in f32 and rounds once, with the same bits on every run. Declines, with the reason, when
// the library is missing or has no such algorithm.
Result<LtPlan> PlanLt(const LtProblem& problem, const DeviceInfo& device);

}  // namespace kernelserve::gemm
