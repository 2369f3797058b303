// gemm's alpha, c, activation and y, applied to the accumulators in their registers.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/lib/sm90/gemm/epilogue.cuh"
#include "kernels/ops/gemm/epilogue.cuh"

namespace kernelserve::sm90::gemm {

namespace op = kernelserve::gemm;

class FusedEpilogue {
 public:
  FusedEpilogue() = default;  // Leaves the accumulators as they are.

  FusedEpilogue(const op::Params& params, const LaunchArgs& args, bool swapped)
      : params_(params), pointers_(op::PointersOf(args)) {
    if (swapped) {
      std::swap(params_.c.row, params_.c.column);
      std::swap(params_.y.row, params_.y.column);
    }
    const auto in_pairs = [&](const op::Strides& strides, DType dtype) {
      return !swapped && params.n % 2 == 0 && strides.column == 1 && dtype != DType::kF32;
    };
    c_in_pairs_ = params.has_c && in_pairs(params.c, params.c_dtype);
    y_in_pairs_ = params.has_y && in_pairs(params.y, params.y_dtype);
    bias_ = c_in_pairs_ && params.c.row == 0;
    by_subtiles_ = (params.has_c && !bias_) || params.has_y ||
                   (params.activation != kNone && params.activation != kRelu);
    prefetches_ = (c_in_pairs_ || y_in_pairs_) && params.batch == 1 && !params.has_c_index;
    active_ = params.has_c || params.has_y || params.alpha != 1 || params.activation != kNone;
  }

  bool active() const { return active_; }

  // Starts c and y on their way to L2, a tile's time before they are needed. Most batches that
  // have them are folded into one matrix.
  __device__ __forceinline__ void Prefetch(const WarpgroupTile& wg_tile) const {
    if (!prefetches_ || wg_tile.columns == 0) return;
    if (c_in_pairs_) PrefetchRows(pointers_.c, params_.c.row, wg_tile);
    if (y_in_pairs_) PrefetchRows(pointers_.y, params_.y.row, wg_tile);
  }

  __device__ __forceinline__ void Apply(Accumulators& accum, const WarpgroupTile& wg_tile) const {
    if (!active_ || wg_tile.columns == 0) return;
    const op::EpilogueOffsets offsets = op::OffsetsOf(params_, pointers_, wg_tile.matrix);
    if (params_.alpha != 1) {
#pragma unroll
      for (float& sum : accum) sum *= params_.alpha;
    }
    if (bias_ && offsets.c >= 0) AddBias(accum, offsets.c, wg_tile.ForThread(0));
    if (!by_subtiles_) return ActivateIf<kRelu>(accum);
    ForEachSubtile(accum, wg_tile, [&](SubtileAccumulators& x, const WarpgroupTile& mine) {
      SubtileAccumulators other;
      if (!bias_ && offsets.c >= 0) {
        Gather(other, pointers_.c, params_.c_dtype, params_.c, offsets.c, c_in_pairs_, mine);
#pragma unroll
        for (int i = 0; i < kSubtileAccumulators; ++i) x[i] += params_.beta * other[i];
      }
      ActivateIf<kRelu>(x);
      ActivateIf<kGelu, FastGelu>(x);
      ActivateIf<kGeluTanh, FastGeluTanh>(x);
      ActivateIf<kSilu, FastSilu>(x);
      if (params_.has_y) {
        Gather(other, pointers_.y, params_.y_dtype, params_.y, offsets.y, y_in_pairs_, mine);
#pragma unroll
        for (int i = 0; i < kSubtileAccumulators; ++i) x[i] *= 1 + other[i];
      }
    });
  }

 private:
  using enum op::Activation;

  __device__ static void PrefetchRows(const void* data, int64_t row_stride,
                                      const WarpgroupTile& wg_tile) {
    const int thread = threadIdx.x % kWarpgroupSize;
    const int row = thread / 2;
    if (row >= (row_stride == 0 ? 1 : wg_tile.rows)) return;
    const uint16_t* const first =
        static_cast<const uint16_t*>(data) + (wg_tile.row + row) * row_stride + wg_tile.column;
#pragma unroll 1
    for (int column = thread % 2 * kSubtile; column < wg_tile.columns; column += 2 * kSubtile) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first + column));
    }
  }

  // Calls use(i, two floats) for each of the pairs.
  template <int kCount, typename Use>
  __device__ __forceinline__ static void Unpack(const uint32_t (&pairs)[kCount], DType dtype,
                                                Use use) {
    if (dtype == DType::kF16) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) use(i, gpu::Unpack2<gpu::Half>(pairs[i]));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) use(i, gpu::Unpack2<gpu::BFloat16>(pairs[i]));
    }
  }

  // The usual addend, for the whole warpgroup tile at once.
  __device__ __forceinline__ void AddBias(Accumulators& accum, int64_t offset,
                                          const WarpgroupTile& mine) const {
    const uint32_t* const first =
        static_cast<const uint32_t*>(pointers_.c) + (offset + mine.column) / 2;
    uint32_t pairs[kAccumulators / 4];
#pragma unroll
    for (int i = 0; i < kAccumulators / 4; ++i)
      pairs[i] = 8 * i < mine.columns ? __ldg(first + 4 * i) : 0;
    Unpack(pairs, params_.c_dtype, [&](int i, float2 bias) {
#pragma unroll
      for (int j = 0; j < 4; ++j) accum[4 * i + j] += params_.beta * (j % 2 == 0 ? bias.x : bias.y);
    });
  }

  template <op::Activation kActivation, float (*kFast)(float) = nullptr, int kCount>
  __device__ __forceinline__ void ActivateIf(float (&x)[kCount]) const {
    if (params_.activation != kActivation) return;
    if constexpr (kActivation == kRelu) {
#pragma unroll
      for (float& value : x) value = op::Activate(kRelu, value);
    } else if (params_.out_dtype != DType::kF32) {
#pragma unroll
      for (float& value : x) value = kFast(value);
    } else {
      // The exact forms are long, so they are compiled for a few registers, and the rest rotate in.
      constexpr int kAtOnce = 4;
#pragma unroll 1
      for (int done = 0; done < kCount; done += kAtOnce) {
        float results[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) results[i] = op::Activate(kActivation, x[i]);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          x[i] = i + kAtOnce < kCount ? x[(i + kAtOnce) % kCount] : results[i % kAtOnce];
        }
      }
    }
  }

  // All loads are issued before any is used.
  __device__ __forceinline__ static void Gather(SubtileAccumulators& values, const void* data,
                                                DType dtype, const op::Strides& strides,
                                                int64_t offset, bool in_pairs,
                                                const WarpgroupTile& mine) {
    offset += mine.row * strides.row + mine.column * strides.column;
    const auto load = [&]<typename Bits>(const Bits* first, int i) -> uint32_t {
      const Bits* at = first + WarpgroupTile::RowOf(i) * strides.row +
                       WarpgroupTile::ColumnOf(i) * strides.column;
      return mine.Holds(i) ? __ldg(at) : 0;
    };
    if (dtype == DType::kF32) {
#pragma unroll
      for (int i = 0; i < kSubtileAccumulators; ++i) {
        values[i] = __uint_as_float(load(static_cast<const uint32_t*>(data) + offset, i));
      }
      return;
    }
    const uint16_t* const first = static_cast<const uint16_t*>(data) + offset;
    uint32_t pairs[kSubtileAccumulators / 2];
    if (in_pairs) {
#pragma unroll
      for (int i = 0; i < kSubtileAccumulators; i += 2) {
        const uint16_t* at =
            first + WarpgroupTile::RowOf(i) * strides.row + WarpgroupTile::ColumnOf(i);
        pairs[i / 2] = mine.Holds(i) ? __ldg(reinterpret_cast<const uint32_t*>(at)) : 0;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSubtileAccumulators; i += 2)
        pairs[i / 2] = load(first, i) | load(first, i + 1) << 16;
    }
    Unpack(pairs, dtype, [&](int i, float2 pair) {
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    });
  }

  bool active_ = false;
  bool bias_ = false;         // c is one row, read in pairs.
  bool by_subtiles_ = false;  // There is more to do than alpha, that bias and relu.
  bool c_in_pairs_ = false;   // Of 16-bit values, two of which make an aligned word.
  bool y_in_pairs_ = false;
  bool prefetches_ = false;
  op::Params params_;  // With the strides of c and y along a tile's rows and columns.
  op::Pointers pointers_ = {};
};

}  // namespace kernelserve::sm90::gemm
