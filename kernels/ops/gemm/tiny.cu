// gemm for problems so small that their time is a launch and a trip to memory. The launch needs no
// library, descriptor or workspace. The code and its arguments also come from memory, so both are
// short: epilogues are left to other kernels.
#include <bit>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/core/registry.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 8;  // The values of K that one thread multiplies.
constexpr int kMaxTeam = 32;
constexpr int kMaxDepth = kMaxTeam * kRun;
constexpr int kMaxThreads = 1 << 15;  // With more, the matrix units catch up.

// An output has 2^team_bits neighbouring threads. Strides are in elements.
struct TinyShape {
  uint32_t outputs;
  uint32_t n;
  uint32_t k;
  uint32_t team_bits;
  uint32_t a_row;
  uint32_t a_depth;
  uint32_t b_column;
  uint32_t b_depth;
  float alpha;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    TinyKernel(const T* a, const T* b, T* out, const TinyShape shape) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t team = 1U << shape.team_bits;
  const uint32_t member = thread & (team - 1);
  // Spare threads repeat the last output, since a shuffle needs every lane.
  const uint32_t output = min(thread >> shape.team_bits, shape.outputs - 1);
  const uint32_t row = output / shape.n;
  const uint32_t column = output - row * shape.n;
  // All loads start before any is used.
  T left[kRun] = {};
  T right[kRun] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t depth = member + i * team;
    if (depth < shape.k) left[i] = a[row * shape.a_row + depth * shape.a_depth];
    if (depth < shape.k) right[i] = b[column * shape.b_column + depth * shape.b_depth];
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) sum += gpu::ToFloat(left[i]) * gpu::ToFloat(right[i]);
#pragma unroll 1
  for (uint32_t lanes = team / 2; lanes > 0; lanes /= 2) {
    sum += gpu::ShuffleXor<kMaxTeam>(sum, static_cast<int>(lanes));
  }
  if (thread == output << shape.team_bits) out[output] = gpu::FromFloat<T>(shape.alpha * sum);
}

Result<Plan> PlanTiny(const Problem& problem, const DeviceInfo& device,
                      const PlanOptions& /*options*/) {
  KS_RETURN_IF_ERROR(quantized::DeclineIfGiven(problem, kBScale));
  const Params params = FoldBatchIntoRows(ParamsOf(problem));
  if (params.has_c || params.has_c_index || params.has_y ||
      params.activation != Activation::kNone || params.out_dtype != params.dtype) {
    return Decline("it needs a plain GEMM, in the operands' dtype");
  }
  if (params.empty() || params.batch > 1 || params.k == 0 || params.k > kMaxDepth) {
    return Decline("it needs one matrix of outputs, and K from 1 to ", kMaxDepth);
  }
  const int team_bits = std::bit_width(static_cast<uint64_t>(params.k - 1) / kRun);
  const int64_t outputs = params.m * params.n;
  if (outputs > kMaxThreads >> team_bits) return Decline("it needs a smaller problem");
  const auto narrow = [](int64_t size) { return static_cast<uint32_t>(size); };
  const TinyShape shape = {narrow(outputs),         narrow(params.n),     narrow(params.k),
                           narrow(team_bits),       narrow(params.a.row), narrow(params.a.column),
                           narrow(params.b.column), narrow(params.b.row), params.alpha};
  const gpu::Grid grid = {CeilDiv(outputs << team_bits, kThreads), kThreads};
  return gpu::DispatchFloat(params.dtype, [&]<typename T>() {
    return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 1),
                .launch = [=](const LaunchArgs& args) {
                  return gpu::Launch(TinyKernel<T>, grid, args.stream,
                                     static_cast<const T*>(args.inputs[kA]),
                                     static_cast<const T*>(args.inputs[kB]),
                                     static_cast<T*>(args.outputs[0]), shape);
                }};
  });
}

const bool kRegistered = RegisterKernel({
    .op = "gemm",
    .name = "gemm.tiny",
    .doc = "The cheapest launch, for the smallest plain GEMMs.",
    .backend = gpu::kBackend,
    .priority = kTunedPriority + 1,
    .plan = PlanTiny,
});

}  // namespace
}  // namespace kernelserve::gemm
