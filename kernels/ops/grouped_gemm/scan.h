// Reads and checks split sizes on the GPU, so that they never travel to the host.
#pragma once

#include "kernels/core/kernel.h"
#include "kernels/ops/grouped_gemm/group_table.h"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {

// Enqueues a kernel that fills `table` from `sizes`, or reports them and leaves it with no tiles.
Status LaunchFillTable(const Params& params, const void* sizes, const GroupTable& table,
                       const LaunchArgs& args);

}  // namespace kernelserve::grouped_gemm
