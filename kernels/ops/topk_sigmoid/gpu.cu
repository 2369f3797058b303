#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/topk_sigmoid/op.h"

namespace kernelserve::topk_sigmoid {
namespace {

struct BlockTeam : gpu::DeviceElements {
  template <typename Body>
  __device__ void ForEach(int count, const Body& body) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
    __syncthreads();
  }

  template <typename Body>
  __device__ void ForGreatest(const uint64_t* keys, int count, int k, const Body& body) const {
    ForEach(count, [&](int i) {
      const int rank = keys[i] == 0 ? k : CountGreater(keys, count, keys[i]);
      if (rank < k) body(rank, keys[i]);
    });
  }
};

__global__ void RouteKernel(const Params p) {
  gpu::PdlBegin();
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    Route(p, row, gpu::DynamicShared<uint64_t>(), BlockTeam());
  }
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  const int threads = std::min(RoundUp(p.experts, 64), 256);
  gpu::Grid grid =
      gpu::WithPdl(gpu::StridingGrid(p.rows * threads, threads), gpu::SupportsPdl(device));
  grid.shared_bytes = p.scratch_keys() * int{sizeof(uint64_t)};
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.002),
              .launch = [=](const LaunchArgs& args) {
                return gpu::Launch(RouteKernel, grid, args.stream, p.Bind(args));
              }};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "topk_sigmoid", "One launch, in which a block ranks each token's experts.", PlanPortable);

}  // namespace
}  // namespace kernelserve::topk_sigmoid
