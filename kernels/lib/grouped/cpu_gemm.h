// The CPU's grouped GEMM, for any operator that can give its operands.
#pragma once

#include <functional>

#include "kernels/core/kernel.h"
#include "kernels/lib/cpu/tiled_gemm.h"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/params.h"

namespace kernelserve::grouped {

struct CpuOperands {
  int split_sizes = 0;  // The input that holds them.
  std::function<GemmOperand(const LaunchArgs&)> x;
  std::function<GemmOperand(const LaunchArgs&, int64_t group)> w;
  // If given, it replaces each result that is not finite.
  std::function<float(const LaunchArgs&, int64_t row, int64_t group, int64_t column)> redo =
      nullptr;
  // If given, it is added to each result before that is rounded.
  std::function<float(const LaunchArgs&, int64_t row, int64_t column)> addend = nullptr;
};

// False after reporting bad sizes.
bool FillTable(const Params& params, const void* sizes, const GroupTable& table, ErrorWord* error);

Plan PlanOnCpu(const Params& params, const CpuOperands& operands, const Cost& cost,
               const DeviceInfo& device, const PlanOptions& options);

}  // namespace kernelserve::grouped
