#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/mxfp8/convert.cuh"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::mxfp8 {
namespace {

// A thread moves a piece of 16 floating bytes at a time, and loads several before using any.
constexpr int kThreads = 256;
constexpr int kPiecesPerThread = 4;
constexpr int kPiecesPerTurn = kThreads * kPiecesPerThread;

template <typename T>
struct Piece {
  using Values = gpu::Vector<T>;
  static constexpr int kSize = Values::kSize;
  static constexpr int kPerBlock = kBlock / kSize;
  using Elements = gpu::Vector<uint32_t, kSize / 4>;
};

template <typename T>
gpu::Grid GridFor(const Layout& layout) {
  return gpu::StridingGrid(CeilDiv(layout.blocks() * Piece<T>::kPerBlock, kPiecesPerThread),
                           kThreads);
}

// All lanes must call: those that hold one block agree on its scale, which is returned.
template <typename T>
__device__ uint8_t EncodePiece(const typename Piece<T>::Values& piece, bool round_up,
                               typename Piece<T>::Elements& elements) {
  uint32_t largest = 0;
#pragma unroll
  for (const T value : piece.values) largest = max(largest, MagnitudeBits(gpu::ToFloat(value)));
  largest = gpu::LaneReduce<Piece<T>::kPerBlock>(largest,
                                                 [](uint32_t a, uint32_t b) { return max(a, b); });
  const uint8_t scale = ChooseScale(largest, round_up);
  const auto scaled = [&](int i) { return gpu::ToFloat(piece.values[i]) * InverseScale(scale); };
#pragma unroll
  for (int i = 0; i < Piece<T>::kSize; i += 4) {
    elements.values[i / 4] = gpu::PackE4M3(scaled(i), scaled(i + 1)) |
                             uint32_t{gpu::PackE4M3(scaled(i + 2), scaled(i + 3))} << 16;
  }
  return scale;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    QuantizeKernel(const Layout layout, bool round_up, const void* x, void* out, uint8_t* scales) {
  using P = Piece<T>;
  const int64_t pieces = layout.blocks() * P::kPerBlock;
  for (int64_t turn = blockIdx.x; turn * kPiecesPerTurn < pieces; turn += gridDim.x) {
    const int64_t first = turn * kPiecesPerTurn + threadIdx.x;
    typename P::Values values[kPiecesPerThread];
#pragma unroll
    for (int i = 0; i < kPiecesPerThread; ++i) {
      values[i] = static_cast<const typename P::Values*>(x)[min(first + i * kThreads, pieces - 1)];
    }
#pragma unroll
    for (int i = 0; i < kPiecesPerThread; ++i) {
      const int64_t piece = first + i * kThreads;
      typename P::Elements elements;
      const uint8_t scale = EncodePiece<T>(values[i], round_up, elements);
      if (piece >= pieces) continue;
      static_cast<typename P::Elements*>(out)[piece] = elements;
      if (piece % P::kPerBlock == 0) scales[layout.ScaleOfBlock(piece / P::kPerBlock)] = scale;
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) DequantizeKernel(const Dequantization task) {
  gpu::PdlLaunchDependents();
  using P = Piece<T>;
  const int64_t pieces = task.layout.blocks() * P::kPerBlock;
  for (int64_t turn = blockIdx.x; turn * kPiecesPerTurn < pieces; turn += gridDim.x) {
    const int64_t first = turn * kPiecesPerTurn + threadIdx.x;
    typename P::Elements elements[kPiecesPerThread];
    uint8_t scales[kPiecesPerThread];
#pragma unroll
    for (int i = 0; i < kPiecesPerThread; ++i) {
      const int64_t piece = min(first + i * kThreads, pieces - 1);
      elements[i] = static_cast<const typename P::Elements*>(task.elements)[piece];
      scales[i] =
          static_cast<const uint8_t*>(task.scales)[task.layout.ScaleOfBlock(piece / P::kPerBlock)];
    }
#pragma unroll
    for (int i = 0; i < kPiecesPerThread; ++i) {
      typename P::Values values;
#pragma unroll
      for (int j = 0; j < P::kSize; j += 4) {
        const uint32_t four = elements[i].values[j / 4];
        auto decoded = DecodeElements(four, ScaleValue(scales[i]));
        if ((task.inexact != nullptr || task.misfits_as_nan) && !FitsBf16(four, scales[i])) {
          if (task.inexact != nullptr) *task.inexact = 1;
          if (task.misfits_as_nan) decoded = {{NAN, NAN, NAN, NAN}};
        }
#pragma unroll
        for (int v = 0; v < 4; ++v) values.values[j + v] = gpu::FromFloat<T>(decoded.values[v]);
      }
      const int64_t piece = first + i * kThreads;
      if (piece < pieces) static_cast<typename P::Values*>(task.out)[piece] = values;
    }
  }
}

Result<Plan> PlanQuantize(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Layout layout = LayoutOf(problem, kX);
  const DType dtype = problem.input(kX).dtype;
  const bool round_up = problem.GetString("rounding") == "ceil";
  return Plan{
      .estimated_seconds = EstimateSeconds(problem.cost, device, 0.01),
      .launch = [=](const LaunchArgs& args) -> Status {
        auto* scales = static_cast<uint8_t*>(args.outputs[kScales]);
        if (layout.scale_bytes() > layout.blocks()) {
          KS_RETURN_IF_ERROR(args.stream->FillBytes(scales, 0, layout.scale_bytes()));
        }
        return gpu::DispatchFloat(dtype, [&]<typename T>() {
          return gpu::Launch(QuantizeKernel<T>, GridFor<T>(layout), args.stream, layout, round_up,
                             args.inputs[kX], args.outputs[kElements], scales);
        });
      },
  };
}

Result<Plan> PlanDequantize(const Problem& problem, const DeviceInfo& device,
                            const PlanOptions& /*options*/) {
  const Layout layout = LayoutOf(problem, kX);
  const DType dtype = problem.output(0).dtype;
  return Plan{
      .estimated_seconds = EstimateSeconds(problem.cost, device, 0.01),
      .launch =
          [=](const LaunchArgs& args) {
            return LaunchDequantize(
                {layout, args.inputs[kX], args.inputs[kXScale], args.outputs[0], dtype},
                args.stream);
          },
  };
}

const bool kQuantizeRegistered = gpu::RegisterPortableKernel(
    "quantize_mxfp8", "One pass of 16-byte loads, for any GPU.", PlanQuantize);

const bool kDequantizeRegistered = gpu::RegisterPortableKernel(
    "dequantize_mxfp8", "One pass of 16-byte stores, for any GPU.", PlanDequantize);

}  // namespace

Status LaunchDequantize(const Dequantization& task, Stream* stream) {
  return gpu::DispatchFloat(task.dtype, [&]<typename T>() {
    gpu::Grid grid = GridFor<T>(task.layout);
    if (task.max_blocks > 0) grid.blocks = std::min(grid.blocks, task.max_blocks);
    return gpu::Launch(DequantizeKernel<T>, grid, stream, task);
  });
}

}  // namespace kernelserve::mxfp8
