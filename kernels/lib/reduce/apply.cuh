// The second pass of softmax and the norms on any GPU: out = Formula::Of(x, its row's
// Coefficients), then the weight and the bias.
#pragma once

#include "kernels/lib/reduce/coefficients.h"
#include "kernels/lib/reduce/reducer.cuh"

namespace kernelserve::reduction {

template <typename Tile, typename Formula>
__global__ void __launch_bounds__(Tile::kLaunchBound)
    ApplyTilesKernel(const Split split, const ApplyParams p, const CoefficientArrays arrays) {
  gpu::PdlLaunchDependents();
  Tile tile(split, p.x);
  tile.Map([c = arrays[tile.result]](float x) { return Formula::Of(x, c); });
  tile.Store(p.out, p.weight, p.bias);
}

// For any layout and dtype, a thread takes one pack: eight positions of one contiguous row, or one
// position of eight columns.
struct RowPack {
  static gpu::Grid Grid(const ReduceShape& shape) {
    if (shape.elements() == 0) return {};
    return GroupGrid(shape.elements() / shape.width() * CeilDiv(shape.width(), kPack));
  }

  __device__ explicit RowPack(const ReduceShape& shape) : contiguous(shape.contiguous()) {
    const int64_t width = shape.width();
    const int64_t line = gpu::GlobalThread() / CeilDiv(width, kPack);
    const int64_t along = (gpu::GlobalThread() - line * CeilDiv(width, kPack)) * kPack;
    first = line * width + along;
    count = first < shape.elements() ? gpu::PackCount(width - along) : 0;
    const int64_t period = contiguous ? shape.results : shape.length;
    const int64_t outer = line / period;
    result = contiguous ? line - outer * period : outer * width + along;
    position = contiguous ? along : line - outer * period;
  }

  template <typename Formula>
  __device__ Pack Apply(TensorRef x, const CoefficientArrays& arrays) const {
    const auto gather = [&](const float* array) {
      if (!contiguous) return gpu::LoadPack(array, DType::kF32, result, count);
      const float c = array[result];
      return Pack{{c, c, c, c, c, c, c, c}};
    };
    const gpu::PackBits bits = gpu::FetchPack(x.data, x.dtype, first, count);
    const Pack shifts = gather(arrays.shifts);
    const Pack scales = gather(arrays.scales);
    const Pack offsets = gather(arrays.offsets);
    Pack pack = gpu::DecodePack(bits, x.dtype);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const Coefficients c = {shifts.values[i], scales.values[i], offsets.values[i]};
      pack.values[i] = Formula::Of(pack.values[i], c);
    }
    return pack;
  }

  bool contiguous;
  int count;                        // 0 for a thread past the end, which must do nothing.
  int64_t first, result, position;  // Of the first value.
};

template <typename Formula>
__global__ void __launch_bounds__(kThreads)
    ApplyPacksKernel(const ApplyParams p, const CoefficientArrays arrays) {
  const RowPack at(p.shape);
  if (at.count == 0) return;
  Pack pack = at.Apply<Formula>(p.x, arrays);
  const auto load = [&](TensorRef t) {
    return gpu::LoadPack(t.data, t.dtype, at.position, at.count);
  };
  if (p.weight.data != nullptr) ZipPack(pack, load(p.weight), std::multiplies<>());
  if (p.bias.data != nullptr) ZipPack(pack, load(p.bias), std::plus<>());
  gpu::StorePack(p.out.data, p.out.dtype, at.first, at.count, pack);
}

template <typename Formula>
Status LaunchApply(const ApplyParams& p, Access access, const CoefficientArrays& arrays,
                   Stream* stream) {
  if (!p.shape.contiguous() || access == Access::kGeneric) {
    return gpu::Launch(ApplyPacksKernel<Formula>, RowPack::Grid(p.shape), stream, p, arrays);
  }
  const Split split = SplitRows(p.shape, kThreads);
  const auto kernel = DispatchTypedTile(
      access, p.x.dtype, [&]<typename Tile>() { return &ApplyTilesKernel<Tile, Formula>; });
  return gpu::Launch(kernel, RowGrid(split), stream, split, p, arrays);
}

}  // namespace kernelserve::reduction
