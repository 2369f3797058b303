// kda_backward.sm80: backward.h in chunks on the tensor cores, as accurate as f32.
#ifndef __HIP__  // The scans rely on where mma.sync keeps each element.

#include <algorithm>

#include "kernels/ops/kda/gradients/mma_scan.cuh"
#include "kernels/ops/kda/gradients/mma_sums.cuh"

namespace kernelserve::kda::gradients {
namespace {

template <bool kBackward>
__device__ __forceinline__ void RunScan(const Pass& p, const ChunkProducts* all) {
  const int warp = static_cast<int>(threadIdx.x) / Isa::kLanes;
  const int matrix_warps = static_cast<int>(blockDim.x) / Isa::kLanes - 1;
  if (warp < matrix_warps) return MatrixWarp<kBackward>(p, warp).Run();
  SolverWarp<kBackward>(p, all).Run(matrix_warps);
}

// Even blocks go forward, and odd ones backward.
__global__ void __launch_bounds__(kMaxWarps* Isa::kLanes, 1)
    ScanMmaKernel(const Pass p, const ChunkProducts* all) {
  if (blockIdx.x % 2 == 0) return RunScan<false>(p, all);
  RunScan<true>(p, all);
}

__global__ void __launch_bounds__(Isa::kLanes) SumsMmaKernel(const Pass p, unsigned slabs) {
  __shared__ SumsWarp::Shared shared;
  const auto slab = static_cast<int>(blockIdx.x % slabs);
  SumsWarp(p, blockIdx.x / slabs, slab * SumsWarp::kChannels, shared).Run();
}

Result<Plan> PlanBackwardMma(const Problem& problem, const DeviceInfo& device,
                             const PlanOptions& options) {
  const attention::Params base = Binder(problem).params().base;
  KS_RETURN_IF_ERROR(DeclineSizes(base));
  if (base.head_dim == 0 || base.value_dim == 0) return Decline("it needs D and Dv above 0");
  const int matrix_warps = CeilDiv(base.head_dim, mma::kBlock);
  const int shared_bytes = ScanShared::Bytes(matrix_warps);
  if (shared_bytes > device.shared_memory_bytes) {
    return Decline("D is too large for this device's shared memory");
  }
  const int64_t chunks = Chunks().Count(base) * base.q_heads;
  if (chunks > mma::kMaxTiles) return Decline("it takes at most 2^22 chunks under all heads");
  const int64_t product_bytes = chunks * int64_t{sizeof(ChunkProducts)};
  PlanOptions rest = options;
  rest.workspace_limit -= product_bytes;
  KS_ASSIGN_OR_RETURN(const Passes passes, Passes::Make(problem, rest));
  const int slices = CeilDiv(base.value_dim, kBlockColumns);
  const auto slabs = static_cast<unsigned>(CeilDiv(base.head_dim, SumsWarp::kChannels));
  // A sequence's chunks come one after another.
  constexpr double kChunkSeconds = 4e-6;
  const int64_t steps = std::max(chunks * (2 * slices + 1) / device.processors,
                                 passes.count() * (CeilDiv(base.max_queries, kChunk) + 1));
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const Pass whole = passes.Bind(args);
    auto* const products = args.workspace_at<ChunkProducts>(passes.workspace_bytes());
    KS_RETURN_IF_ERROR(LaunchPadGradients(whole, args.stream));
    KS_RETURN_IF_ERROR(LaunchChunkProducts(whole, products, args.stream));
    return passes.ForEach(args, [&](const Pass& p) -> Status {
      const gpu::Grid scans = {2 * p.base.batch * p.heads * slices,
                               (matrix_warps + 1) * Isa::kLanes, shared_bytes};
      KS_RETURN_IF_ERROR(gpu::Launch(ScanMmaKernel, scans, args.stream, p, products));
      return gpu::Launch(SumsMmaKernel, {p.slots * slabs, Isa::kLanes}, args.stream, p, slabs);
    });
  };
  return Plan{.workspace_bytes = passes.workspace_bytes() + product_bytes,
              .estimated_seconds = EstimateSeconds(problem.cost, device, 1) +
                                   kChunkSeconds * static_cast<double>(steps),
              .launch = launch};
}

const bool kMmaRegistered = mma::RegisterFor<Isa>(
    {.op = "kda_backward",
     .doc = "Chunks of 16 tokens for f16 and bf16, with factors split for accuracy."},
    PlanBackwardMma);

}  // namespace
}  // namespace kernelserve::kda::gradients

#endif
