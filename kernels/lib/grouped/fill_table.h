// Reads and checks split sizes on the GPU, so that they never travel to the host.
#pragma once

#include "kernels/core/kernel.h"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/params.h"

namespace kernelserve::grouped {

// Enqueues a kernel that fills `table` from `sizes`, or reports them and leaves it with no tiles.
Status LaunchFillTable(const Params& params, const void* sizes, const GroupTable& table,
                       const LaunchArgs& args);

}  // namespace kernelserve::grouped
