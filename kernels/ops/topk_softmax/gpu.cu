#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/core/registry.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/topk_softmax/op.h"

namespace kernelserve::topk_softmax {
namespace {

constexpr int kLanes = 32;  // For each row.
constexpr int kThreads = 128;
constexpr int kRowsPerBlock = kThreads / kLanes;

// One row, as seen by one of its lanes. Every lane calls each function.
struct Row {
  const Params& params;
  const void* logits;
  int64_t first;
  int lane;

  __device__ float Logit(int64_t expert) const {
    return gpu::LoadFloat(logits, params.dtype, first + expert);
  }

  // The greatest key below `bound`. There is one unless the logits change meanwhile, as they can
  // in shared memory; the search starts from the last expert's least key to stay in the row.
  __device__ uint64_t NextKey(uint64_t bound) const {
    uint64_t best = RankKey(-INFINITY, params.experts - 1);
    for (int64_t expert = lane; expert < params.experts; expert += kLanes) {
      const uint64_t key = RankKey(Logit(expert), expert);
      if (key < bound && key > best) best = key;
    }
    return gpu::LaneReduce<kLanes>(best, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
  }

  __device__ float SumOfAll(float greatest) const {
    float sum = 0;
    for (int64_t expert = lane; expert < params.experts; expert += kLanes) {
      sum += expf(Logit(expert) - greatest);
    }
    return gpu::LaneSum<kLanes>(sum);
  }
};

__global__ void __launch_bounds__(kThreads)
    RouteKernel(const Params params, const void* logits, uint32_t* ids, void* weights) {
  for (int64_t turn = blockIdx.x; turn * kRowsPerBlock < params.rows; turn += gridDim.x) {
    // Lanes past the last row repeat it without storing, since a whole warp must shuffle.
    const int64_t index = turn * kRowsPerBlock + threadIdx.x / kLanes;
    const bool stores = index < params.rows;
    const Row row = {params, logits, min(index, params.rows - 1) * params.experts,
                     static_cast<int>(threadIdx.x % kLanes)};
    float greatest = 0;
    float sum = 0;
    uint64_t key = ~uint64_t{0};
    for (int64_t j = 0; j < params.k; ++j) {
      key = row.NextKey(key);
      const float logit = row.Logit(ExpertOfKey(key));
      if (j == 0) greatest = logit;
      sum += expf(logit - greatest);
      if (stores && j % kLanes == row.lane) ids[index * params.k + j] = ExpertOfKey(key);
    }
    if (!params.renormalize) sum = row.SumOfAll(greatest);
    for (int64_t j = row.lane; stores && j < params.k; j += kLanes) {
      const int64_t at = index * params.k + j;
      const int64_t expert = min(int64_t{ids[at]}, params.experts - 1);
      gpu::StoreFloat(weights, params.out_dtype, at, expf(row.Logit(expert) - greatest) / sum);
    }
  }
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  constexpr double kSecondsPerStep = 3e-7;  // A lane's load and comparison, on a busy processor.
  constexpr int kRowsPerProcessor = 32;
  const Params params = ParamsOf(problem);
  const double steps = static_cast<double>(params.k + 1) * (CeilDiv(params.experts, kLanes) + 2);
  return Plan{
      .estimated_seconds =
          CeilDiv(params.rows, kRowsPerProcessor * device.processors) * steps * kSecondsPerStep,
      .launch =
          [=](const LaunchArgs& args) {
            return gpu::Launch(RouteKernel, gpu::StridingGrid(params.rows * kLanes, kThreads),
                               args.stream, params, args.inputs[kLogits],
                               static_cast<uint32_t*>(args.outputs[kIds]), args.outputs[kWeights]);
          },
  };
}

const bool kRegistered = RegisterKernel({
    .op = "topk_softmax",
    .name = "topk_softmax.portable",
    .doc = "32 threads for each row, which find the next greatest logit k times.",
    .backend = gpu::kBackend,
    .plan = PlanPortable,
});

}  // namespace
}  // namespace kernelserve::topk_softmax
