// The CPU's grouped product, for any operator that can give its factors.
#pragma once

#include <functional>

#include "kernels/core/kernel.h"
#include "kernels/lib/cpu/tiled_gemm.h"
#include "kernels/ops/grouped_gemm/group_table.h"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {

struct CpuFactors {
  int split_sizes = kSplitSizes;  // The input that holds them.
  std::function<GemmOperand(const LaunchArgs&)> x;
  std::function<GemmOperand(const LaunchArgs&, int64_t group)> w;
  // If given, it replaces each result that is not finite.
  std::function<float(const LaunchArgs&, int64_t row, int64_t group, int64_t column)> redo =
      nullptr;
};

// False after reporting bad sizes.
bool FillTable(const Params& params, const void* sizes, const GroupTable& table, ErrorWord* error);

Plan PlanOnCpu(const Params& params, const CpuFactors& factors, const Cost& cost,
               const DeviceInfo& device, const PlanOptions& options);

}  // namespace kernelserve::grouped_gemm
