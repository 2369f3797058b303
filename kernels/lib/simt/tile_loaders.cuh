// Loaders and stores for MultiplyTile.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/simt/gemm.cuh"

namespace kernelserve::gpu {

// An operand in memory, of f32, f16 or bf16. The dtype and the layout are chosen at run time, at
// the price of a uniform branch for each k-block, so that one kernel serves them all.
class DenseLoader {
 public:
  // Value l of the tile's line i is element first + i * line_stride + l * depth_stride, for
  // i < lines and l < k. One stride must be 1.
  __device__ DenseLoader(const void* data, DType dtype, int64_t first, int64_t line_stride,
                         int64_t depth_stride, int64_t lines, int64_t k)
      : along_depth(depth_stride == 1),
        dtype_(dtype),
        lines_(static_cast<int>(lines < kManyLines ? lines : kManyLines)),
        k_(k),
        stride_(along_depth ? line_stride : depth_stride),
        data_(static_cast<const char*>(data) + first * (dtype == DType::kF32 ? 4 : 2)),
        aligned_((first | stride_) % 4 == 0) {}

  __device__ uint4 Fetch(int line, int64_t l) const {
    if (line >= lines_ || l >= k_) return {};
    const int64_t index = along_depth ? line * stride_ + l : l * stride_ + line;
    const int64_t left = along_depth ? k_ - l : lines_ - line;
    const bool whole = aligned_ && left >= 4;
    if (dtype_ == DType::kF32) {
      const auto* at = reinterpret_cast<const uint32_t*>(data_) + index;
      return whole ? *reinterpret_cast<const uint4*>(at) : FetchEach(at, left);
    }
    const auto* at = reinterpret_cast<const uint16_t*>(data_) + index;
    if (whole) {
      const uint2 pairs = *reinterpret_cast<const uint2*>(at);
      return {pairs.x, pairs.y, 0, 0};
    }
    const uint4 each = FetchEach(at, left);
    return {each.x | each.y << 16, each.z | each.w << 16, 0, 0};
  }

  __device__ Quad Decode(uint4 bits) const {
    if (dtype_ == DType::kF32) {
      return {{__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
               __uint_as_float(bits.w)}};
    }
    return dtype_ == DType::kF16 ? DecodePairs<Half>(bits) : DecodePairs<BFloat16>(bits);
  }

  const bool along_depth;

 private:
  static constexpr int64_t kManyLines = 1 << 16;  // More than any tile has.

  template <typename Bits>
  __device__ static uint4 FetchEach(const Bits* at, int64_t left) {
    return {at[0], left > 1 ? at[1] : 0U, left > 2 ? at[2] : 0U, left > 3 ? at[3] : 0U};
  }

  template <typename T>
  __device__ static Quad DecodePairs(uint4 bits) {
    const float2 low = Unpack2<T>(bits.x);
    const float2 high = Unpack2<T>(bits.y);
    return {{low.x, low.y, high.x, high.y}};
  }

  DType dtype_;
  int lines_;
  int64_t k_;
  int64_t stride_;
  const char* data_;
  bool aligned_;
};

// The four values from element 4 * quad on of an f32, f16 or bf16 tensor.
__device__ inline Quad LoadQuad(const void* data, DType dtype, int64_t quad) {
  if (dtype == DType::kF32) return static_cast<const Quad*>(data)[quad];
  const auto unpack = [&](uint32_t pair) {
    return dtype == DType::kF16 ? Unpack2<Half>(pair) : Unpack2<BFloat16>(pair);
  };
  const uint2 pairs = static_cast<const uint2*>(data)[quad];
  const float2 low = unpack(pairs.x);
  const float2 high = unpack(pairs.y);
  return {{low.x, low.y, high.x, high.y}};
}

// Stores the first `count` values, or all four if it is more, at element `index` of an f32, f16
// or bf16 tensor.
__device__ inline void StoreQuad(void* data, DType dtype, int64_t index, int64_t count,
                                 const Quad& quad) {
  const float (&v)[4] = quad.values;
  if (count < 4 || index % 4 != 0) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < count) StoreFloat(data, dtype, index + j, v[j]);
    }
  } else if (dtype == DType::kF32) {
    static_cast<Quad*>(data)[index / 4] = quad;
  } else if (dtype == DType::kF16) {
    static_cast<uint2*>(data)[index / 4] = {Pack2<Half>(v[0], v[1]), Pack2<Half>(v[2], v[3])};
  } else {
    static_cast<uint2*>(data)[index / 4] = {Pack2<BFloat16>(v[0], v[1]),
                                            Pack2<BFloat16>(v[2], v[3])};
  }
}

}  // namespace kernelserve::gpu
