// Each thread takes a run of eight elements.
#include <algorithm>

#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/elementwise/exact.h"
#include "kernels/ops/elementwise/functions.h"
#include "kernels/ops/elementwise/gpu.h"
#include "kernels/ops/elementwise/unary16.cuh"

namespace kernelserve::elementwise {
namespace {

using gpu::kPack;
using gpu::Pack;

constexpr int kThreads = 256;

// A run never crosses the end of the innermost axis, so its operands are dense or one element.
__host__ __device__ int64_t RunsPerRow(const BroadcastLayout& layout) {
  return CeilDiv(layout.axes[0].size, kPack);
}

__device__ Pack Operand(const gpu::PackBits& bits, DType dtype, int64_t stride) {
  Pack pack = gpu::DecodePack(bits, dtype);
  if (stride == 0) {
#pragma unroll
    for (float& value : pack.values) value = pack.values[0];
  }
  return pack;
}

// Raises a to the power b through an approximate logarithm, if that is close enough for 16-bit
// results: its error grows with b. powf is too slow to keep up with memory.
__device__ bool TryFastPow(Pack& a, const Pack& b) {
  constexpr float kLargestPower = 64;
  bool usual = true;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    usual &= a.values[i] > 0 && a.values[i] < INFINITY && fabsf(b.values[i]) <= kLargestPower;
  }
  if (!usual) return false;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    float& x = a.values[i];
    x = b.values[i] == 2 ? x * x : __expf(b.values[i] * __logf(x));
  }
  return true;
}

// Where a thread's run lies.
struct Run {
  int64_t index;  // In the output.
  int count;
  BroadcastLayout::Offsets at;
};

__device__ Run LocateRun(const BroadcastLayout& layout, int64_t run) {
  const BroadcastLayout::Axis inner = layout.axes[0];
  const int64_t row = layout.rank == 1 ? 0 : run / RunsPerRow(layout);
  const int64_t column = (run - row * RunsPerRow(layout)) * kPack;
  const int64_t index = row * inner.size + column;
  BroadcastLayout::Offsets at = {column * inner.stride.a, column * inner.stride.b};
  if (layout.rank == 2) {
    at = {at.a + row * layout.axes[1].stride.a, at.b + row * layout.axes[1].stride.b};
  } else if (layout.rank > 2) {
    at = layout.Locate(index);
  }
  return {index, gpu::PackCount(inner.size - column), at};
}

// The first `whole_runs` are whole, and lie at the same place in every tensor. For 16-bit values,
// finding where a run lies and testing it would take as long as most functions do.
__global__ void __launch_bounds__(kThreads)
    PointwiseKernel(const Pointwise p, int64_t runs, int64_t whole_runs, const void* first,
                    const void* second, void* out) {
  gpu::PdlBegin();
  const BroadcastLayout& layout = p.layout;
  const bool binary = p.b_source == Pointwise::SourceOfB::kInput;
  const bool whole = gpu::GlobalThread() < whole_runs;
  Run run = {gpu::GlobalThread() * kPack, kPack};
  Pack a;
  Pack b = {};
  if (whole) {
    const gpu::PackBits left = gpu::FetchWholePack(first, layout.dtype, run.index);
    if (binary)
      b = gpu::DecodePack(gpu::FetchWholePack(second, layout.dtype, run.index), layout.dtype);
    a = gpu::DecodePack(left, layout.dtype);
  } else {
    if (gpu::GlobalThread() >= runs) return;
    run = LocateRun(layout, gpu::GlobalThread());
    const BroadcastLayout::Offsets stride = layout.axes[0].stride;
    const gpu::PackBits left =
        gpu::FetchPack(first, layout.dtype, run.at.a, stride.a == 0 ? 1 : run.count);
    if (binary) {
      b = Operand(gpu::FetchPack(second, layout.dtype, run.at.b, stride.b == 0 ? 1 : run.count),
                  layout.dtype, stride.b);
    }
    a = Operand(left, layout.dtype, stride.a);
  }
  if (p.b_source == Pointwise::SourceOfB::kDropout) {
    const uint64_t seed = SeedOf(p.dropout, second);
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      DropoutFactors(p.dropout, seed, run.index / 2 + i / 2, b.values[i], b.values[i + 1]);
    }
  }
  const bool done =
      p.function == Function::kPow && layout.out_dtype != DType::kF32 && TryFastPow(a, b);
  WithFunction(done ? Function::kIdentity : p.function, p.bounds, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) a.values[i] = function(a.values[i], b.values[i]);
  });
  if (whole) return gpu::StoreWholePack(out, layout.out_dtype, run.index, a);
  gpu::StorePack(out, layout.out_dtype, run.index, run.count, a);
}

__global__ void IntegerCastKernel(const void* x, DType from, void* out, DType to,
                                  int64_t elements) {
  gpu::PdlBegin();
#pragma unroll 1
  for (int64_t i = gpu::GlobalThread(); i < elements; i += gpu::GridThreads()) {
    CastElement<gpu::DeviceElements>(x, from, out, to, i);
  }
}

// A cast from floats to bool or u8, whose single bytes would make slow stores.
__global__ void __launch_bounds__(kThreads)
    ByteCastKernel(const void* x, DType from, uint8_t* out, DType to, int64_t elements) {
  gpu::PdlBegin();
  const int64_t first = gpu::GlobalThread() * kPack;
  const int count = gpu::PackCount(elements - first);
  const Pack pack = gpu::LoadPack(x, from, first, count);
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    bytes |= static_cast<uint64_t>(ToInteger(pack.values[i], to == DType::kBool ? to : DType::kU8))
             << (8 * i);
  }
  if (count == kPack) {
    *reinterpret_cast<uint64_t*>(out + first) = bytes;
    return;
  }
  for (int i = 0; i < count; ++i) out[first + i] = static_cast<uint8_t>(bytes >> (8 * i));
}

struct UpdateTensors {
  void* data[kUpdateInputs];
};

__global__ void __launch_bounds__(kThreads)
    UpdateKernel(const Update u, const UpdateTensors tensors, EarlierErrors earlier,
                 ErrorWord* error) {
  const int64_t first = gpu::GlobalThread() * kPack;
  const int count = gpu::PackCount(u.elements - first);
  if (count == 0 || earlier.Skip(error)) return;
  gpu::PackBits bits[kUpdateInputs] = {};
  Pack packs[kUpdateInputs];
#pragma unroll
  for (int input = 0; input < kUpdateInputs; ++input) {
    if (input >= u.inputs) continue;
    bits[input] = gpu::FetchPack(tensors.data[input], u.dtypes[input], first, count);
  }
#pragma unroll
  for (int input = 0; input < kUpdateInputs; ++input) {
    packs[input] = gpu::DecodePack(bits[input], u.dtypes[input]);
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    Step(u, packs[kParam].values[i], packs[kGrad].values[i], packs[kFirstMoment].values[i],
         packs[kSecondMoment].values[i]);
  }
#pragma unroll
  for (int input = 0; input < kUpdateInputs; ++input) {
    if (input == kGrad || input >= u.inputs) continue;
    gpu::StorePack(tensors.data[input], u.dtypes[input], first, count, packs[input]);
  }
}

Status LaunchPointwise(const Pointwise& p, bool pdl, const LaunchArgs& args) {
  const BroadcastLayout& layout = p.layout;
  if (IsFloat(layout.dtype) &&
      (layout.out_dtype == DType::kBool || layout.out_dtype == DType::kU8)) {
    const gpu::Grid grid = {CeilDiv(layout.elements, kThreads * kPack), kThreads};
    return gpu::Launch(ByteCastKernel, gpu::WithPdl(grid, pdl), args.stream, args.inputs[0],
                       layout.dtype, static_cast<uint8_t*>(args.outputs[0]), layout.out_dtype,
                       layout.elements);
  }
  if (!p.floating()) {
    return gpu::Launch(IntegerCastKernel, gpu::WithPdl(gpu::StridingGrid(layout.elements), pdl),
                       args.stream, args.inputs[0], layout.dtype, args.outputs[0], layout.out_dtype,
                       layout.elements);
  }
  if (unary16::Suits(p)) return unary16::Launch(p, pdl, args);
  const int64_t runs = layout.elements / layout.axes[0].size * RunsPerRow(layout);
  const int64_t whole_runs = layout.same_shape() ? layout.elements / kPack : 0;
  return gpu::Launch(PointwiseKernel, gpu::WithPdl({CeilDiv(runs, kThreads), kThreads}, pdl),
                     args.stream, p, runs, whole_runs, args.inputs[0], args.inputs[1],
                     args.outputs[0]);
}

Status LaunchUpdate(const Update& u, const LaunchArgs& args) {
  UpdateTensors tensors;
  std::copy_n(args.inputs.begin(), kUpdateInputs, tensors.data);
  return gpu::Launch(UpdateKernel, {CeilDiv(u.elements, kThreads * kPack), kThreads}, args.stream,
                     u, tensors, args.earlier, args.error);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  if (IsUpdate(problem)) {
    return Plan{
        .estimated_seconds = EstimateSeconds(problem.cost, device, 0.02),
        .launch = [u = UpdateOf(problem)](const LaunchArgs& args) { return LaunchUpdate(u, args); },
        .skips_after_error = true};
  }
  return IsExact(problem) ? PlanExactOnGpu(problem, device) : PlanPointwiseOnGpu(problem, device);
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return gpu::RegisterPortableKernel(op, "16-byte loads and stores, for any GPU.", PlanPortable);
});

}  // namespace

Plan PlanPointwiseOnGpu(const Problem& problem, const DeviceInfo& device) {
  const Pointwise p = PointwiseOf(problem);
  // A short innermost axis leaves most of each run idle.
  const auto filled = static_cast<double>(std::min<int64_t>(p.layout.axes[0].size, kPack)) / kPack;
  return {.estimated_seconds = EstimateSeconds(problem.cost, device, 0.004 * filled),
          .launch = [p, pdl = gpu::SupportsPdl(device)](const LaunchArgs& args) {
            return LaunchPointwise(p, pdl, args);
          }};
}

}  // namespace kernelserve::elementwise
