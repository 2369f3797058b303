// kda.sm80: carries the states on the tensor cores, and keeps them as accurate as f32.
#ifndef __HIP__  // The scans rely on where mma.sync keeps each element.

#include "kernels/lib/mma/planning.cuh"
#include "kernels/ops/kda/mma_solver.cuh"
#include "kernels/ops/kda/mma_state.cuh"

namespace kernelserve::kda {
namespace {

__global__ void __launch_bounds__(kMaxWarps* Isa::kLanes, 1)
    RecurrenceMmaKernel(const Params p, const ChunkMatrices* all) {
  const BlockContext context(p, blockIdx.x, p.base.q_heads);
  const int warp = static_cast<int>(threadIdx.x) / Isa::kLanes;
  if (warp < BlockContext::StateWarps()) return StateWarp(p, context, warp).Run();
  const int other = warp - BlockContext::StateWarps();
  const ChunkCursor first(p, context, other % kGroups, all);
  if (other < kGroups) return RunSolver(p.base, other, first);
  RunWriter(p.base, other - kGroups, first);
}

Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const attention::Params base = Binder(problem).params().base;
  KS_RETURN_IF_ERROR(DeclineSizes(base));
  const int state_warps = CeilDiv(base.head_dim, mma::kBlock);
  if (BlockContext::SharedBytes(state_warps) > device.shared_memory_bytes) {
    return Decline("D is too large for this device's shared memory");
  }
  return PlanChunks(problem, device,
                    {.kernel = RecurrenceMmaKernel,
                     .columns = kBlockColumns,
                     .threads = (state_warps + kOtherWarps) * Isa::kLanes,
                     .shared_bytes = BlockContext::SharedBytes(state_warps),
                     .chunk_seconds = 4e-6});
}

const bool kMmaRegistered = mma::RegisterFor<Isa>(
    {.op = "kda", .doc = "Chunks of 16 tokens for f16 and bf16, with factors split for accuracy."},
    PlanMma);

}  // namespace
}  // namespace kernelserve::kda

#endif
