// The FP8 GEMM for groups, as grouped_gemm and moe use it.
#pragma once

#include "kernels/lib/grouped/sm90/scheduler.cuh"
#include "kernels/lib/mxfp8/sm90/gemm.cuh"
#include "kernels/lib/quantized/gemm.h"
#include "kernels/lib/quantized/sm90/fp8_kernel.cuh"

namespace kernelserve::sm90::gemm::fp8 {

// Cuts an expert's rows into whole units, since part of one costs as much.
template <typename Base>
struct InUnits : Base {
  __device__ __forceinline__ WorkTile At(int index) const {
    return Base::template At<kConsumerRows>(index);
  }
};

// Declines sizes and dtypes that the kernel does not take.
Status CheckSizes(const grouped::Params& shape);

struct GroupedCall {
  GroupedGrid grid;
  grouped::GroupTable table;
  Activations x;
  quantized::Weights w;

  // What every grouped kernel has, but for the weights' operand, the stages and the scheduler.
  template <typename Kernel>
  Status Describe(Kernel& kernel) const {
    const grouped::Params& shape = grid.params;
    KS_ASSIGN_OR_RETURN(kernel.loader.b, MakeOperand(x.values, 1, shape.rows, shape.k,
                                                     BoxRowsFor(grid), grid.cluster_size()));
    kernel.cluster_size = grid.cluster_size();
    kernel.scales = Scales::Of(x, w);
    return {};
  }

  GroupedScheduler Scheduler() const { return grid.Scheduler(table, kFp8Block / kBlockK); }

  // The table must be filled.
  Status Launch(void* out, Stream* stream) const;
};

}  // namespace kernelserve::sm90::gemm::fp8
