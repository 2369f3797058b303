#include <algorithm>
#include <utility>

#include "kernels/ops/trimul/fallback.h"
#include "kernels/ops/trimul/pipeline.h"
#include "kernels/ops/trimul/raw_weights.cuh"
#include "kernels/ops/trimul/steps.cuh"

namespace kernelserve::trimul {
namespace {

// Runs a pipeline inside one kernel. Every block walks through all of the steps, and claims their
// work items in order. So it only ever waits for blocks that are already running, and needs neither
// a barrier over the grid nor room for all blocks at once.
class PersistentSteps {
 public:
  __device__ explicit PersistentSteps(FallbackState* state) : state_(state) { Claim(); }

  // Not inlined: the pipeline has five GEMM steps, which share this code.
  template <typename Step>
  __device__ __attribute__((noinline)) void Run(const Step& step) {
    const int64_t begin = std::exchange(end_, end_ + BlocksOf(step));
    for (; item_ < end_; Claim()) {
      AwaitFinished(begin);
      RunBlock(step, item_ - begin);
      __threadfence();
      __syncthreads();
      if (threadIdx.x == 0) atomicAdd(&state_->finished, 1ULL);
    }
  }

 private:
  __device__ void Claim() {
    __shared__ int64_t claimed;
    if (threadIdx.x == 0) claimed = static_cast<int64_t>(atomicAdd(&state_->claimed, 1ULL));
    __syncthreads();
    item_ = claimed;
  }

  __device__ void AwaitFinished(int64_t items) const {
    const volatile FallbackState& state = *state_;
    while (threadIdx.x == 0 && static_cast<int64_t>(state.finished) < items) {
    }
    __syncthreads();
    __threadfence();
  }

  FallbackState* state_;
  int64_t item_ = 0;  // This block's next.
  int64_t end_ = 0;   // The number of items up to the end of the present step.
};

__global__ void __launch_bounds__(kStepThreads, 1)
    F32FallbackKernel(const __grid_constant__ Pipeline pipeline,
                      const __grid_constant__ LaunchArgs args, FallbackState* state,
                      const uint32_t* weights_unfit) {
  static_assert(gpu::LargeTile::kThreads == kStepThreads);
  const uint32_t unfit = *weights_unfit;
  gpu::PdlWait();
  if ((unfit | static_cast<const volatile FallbackState*>(state)->needed) == 0) return;
  PersistentSteps steps(state);
  pipeline.Run(args, steps);
}

constexpr int kRowLanes = 32;

// Whether a row of a layer on the normalised x, with the norm's weight folded in, is short enough.
__device__ bool InputRowFits(const RawWeights& w, int input, int row, float limit) {
  float squares = 0;
  for (int k = threadIdx.x; k < w.d; k += kRowLanes) {
    const float folded = w(input, int64_t{row} * w.d + k) * w(kNormWeight, k);
    squares += folded * folded;
  }
  return gpu::LaneSum<kRowLanes>(squares) <= limit * limit;
}

// The normalised t must stay within f16. The output gate is right to 2^-18, so the values that it
// multiplies must stay small enough for that error not to show.
__device__ bool OutputRowFits(const RawWeights& w, int row) {
  constexpr float kMaxNormalized = 0x1p15F;
  constexpr float kMaxTypicalOutput = 0x1p9F;
  float squares = 0;
  float largest = 0;
  for (int c = threadIdx.x; c < w.h; c += kRowLanes) {
    const float weight = w(kToOutWeight, int64_t{row} * w.h + c);
    const float gamma = w(kToOutNormWeight, c);
    const float beta = w(kToOutNormBias, c);
    squares += weight * weight * (1 + gamma * gamma + beta * beta);
    largest = fmaxf(largest, fabsf(gamma) * sqrtf(static_cast<float>(w.h)) + fabsf(beta));
  }
  const float typical = sqrtf(gpu::LaneSum<kRowLanes>(squares)) + fabsf(w(kToOutBias, row));
  return gpu::LaneMax<kRowLanes>(largest) <= kMaxNormalized && typical <= kMaxTypicalOutput;
}

// A block for each row of each matrix.
__global__ void CheckWeightsKernel(const RawWeights w, uint32_t* unfit) {
  // Rounding to f16 moves a logit by about 2^-11 of its row's length. Projections are scaled to
  // fit, as long as their bounds' products stay within f32.
  constexpr float kMaxGate = 32;
  constexpr float kMaxProjection = 0x1p40F;
  const int row = blockIdx.x;
  const int past_sides = row - 4 * w.h;
  bool fits = false;
  if (past_sides < 0) {
    const int input = kLeftProjWeight + 2 * (row / w.h);
    fits = InputRowFits(w, input, row % w.h, input < kLeftGateWeight ? kMaxProjection : kMaxGate);
  } else if (past_sides < w.gate_width) {
    fits = InputRowFits(w, kOutGateWeight, past_sides, kMaxGate);
  } else {
    fits = OutputRowFits(w, past_sides - w.gate_width);
  }
  if (!fits && threadIdx.x == 0) *unfit = 1;
}

uint32_t* UnfitFlag(const LaunchArgs& args, int64_t offset) {
  return reinterpret_cast<uint32_t*>(static_cast<std::byte*>(args.packed) + offset);
}

// Adds the verdict on the weights after the packed ones, and returns its offset.
int64_t AddWeightCheck(const Problem& problem, Packing& packing) {
  const RawWeights weights(problem);
  const int64_t offset = RoundUp(packing.bytes, kAlignment);
  packing.bytes = offset + int64_t{sizeof(uint32_t)};
  packing.pack = [weights, offset, pack = std::move(packing.pack)](const LaunchArgs& args) {
    uint32_t* unfit = UnfitFlag(args, offset);
    KS_RETURN_IF_ERROR(args.stream->FillBytes(unfit, 0, sizeof(*unfit)));
    KS_RETURN_IF_ERROR(gpu::Launch(CheckWeightsKernel, {weights.rows(), kRowLanes}, args.stream,
                                   weights.Bind(args), unfit));
    return pack(args);
  };
  return offset;
}

}  // namespace

Result<Plan> WithF32Fallback(const Problem& problem, const DeviceInfo& device, Plan plan,
                             F16Launch launch) {
  if (!plan.packing) return Internal("an f16 TriMul has no packed weights");
  const int64_t flag_offset = AddWeightCheck(problem, *plan.packing);
  KS_ASSIGN_OR_RETURN(const Pipeline pipeline,
                      Pipeline::Make(problem, plan.workspace_bytes, ChunkFor(device)));
  const int64_t state_offset = std::max(plan.workspace_bytes, pipeline.workspace_bytes());
  plan.workspace_bytes = state_offset + kFallbackBytes;
  const gpu::Grid grid = {
      .blocks = device.processors, .threads = kStepThreads, .pdl = gpu::SupportsPdl(device)};
  plan.launch = [=, launch = std::move(launch)](const LaunchArgs& args) {
    auto* state = args.workspace_at<FallbackState>(state_offset);
    KS_RETURN_IF_ERROR(launch(args, state));
    return gpu::Launch(F32FallbackKernel, grid, args.stream, pipeline, args, state,
                       UnfitFlag(args, flag_offset));
  };
  return plan;
}

}  // namespace kernelserve::trimul
