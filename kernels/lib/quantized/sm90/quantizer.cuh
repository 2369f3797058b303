// The FP8 GEMM's activations, and the quantiser that makes them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/kernel.h"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/quantized/encoder.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/gemm/work_tile.h"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90::gemm::fp8 {

using quantized::kFp8Block;

// The GEMM loads the scales of this many k-blocks at once.
inline constexpr int kSpan = 4;

struct Activations {
  uint8_t* values;  // [rows,k]
  float* scales;    // [spans,rows,kSpan], and then room for a tile that reads past the last row.
  int rows;
  int k_blocks;

  __device__ uint8_t* Block(int row, int block) const {
    return values + (int64_t{row} * k_blocks + block) * kFp8Block;
  }

  __device__ float* Scale(int row, uint32_t block) const {
    return scales + (int64_t{block / kSpan} * rows + row) * kSpan + block % kSpan;
  }
};

// Where they lie in a workspace.
class ActivationBuffers {
 public:
  ActivationBuffers(int64_t rows, int64_t k, BufferLayout& workspace)
      : rows_(rows),
        k_blocks_(k / kFp8Block),
        values_at_(workspace.Add(rows * k)),
        scales_at_(
            workspace.Add((CeilDiv(k_blocks_, kSpan) * rows + kMaxWidth) * kSpan * sizeof(float))) {
  }

  Activations Bind(const LaunchArgs& args) const {
    return {args.workspace_at<uint8_t>(values_at_), args.workspace_at<float>(scales_at_), rows_,
            k_blocks_};
  }

 private:
  int rows_;
  int k_blocks_;
  int64_t values_at_;
  int64_t scales_at_;
};

inline constexpr int kBlockLanes = 4;
inline constexpr int kBlockPacks = kFp8Block / 8;
inline constexpr int kLanePacks = kBlockPacks / kBlockLanes;

// One lane's part of a quantised block: every fourth pack of eight values.
struct BlockPart {
  uint2 packs[kLanePacks];
  float scale;

  __device__ void Store(const Activations& to, int row, int block) const {
    uint2* const first = reinterpret_cast<uint2*>(to.Block(row, block)) + Lane();
#pragma unroll
    for (int i = 0; i < kLanePacks; ++i) first[i * kBlockLanes] = packs[i];
    if (Lane() == 0) *to.Scale(row, block) = scale;
  }

  __device__ static int Lane() { return threadIdx.x % kBlockLanes; }

  // From the same packs in 16 bits. The whole warp must call.
  template <typename T>
  __device__ __forceinline__ static BlockPart Of(const uint4 (&given)[kLanePacks]) {
    using Pair = std::conditional_t<std::is_same_v<T, gpu::Half>, __half2, __nv_bfloat162>;
    const auto& pairs = reinterpret_cast<const Pair(&)[4 * kLanePacks]>(given);
    Pair largest = pairs[0];
#pragma unroll
    for (int i = 1; i < 4 * kLanePacks; ++i) largest = __hmax2(__habs2(largest), __habs2(pairs[i]));
    const quantized::Encoder encode(
        gpu::LaneMax<kBlockLanes>(gpu::ToFloat(__hmax(largest.x, largest.y))));
    const auto word = [&](uint32_t low, uint32_t high) {
      const float2 first = gpu::Unpack2<T>(low);
      const float2 second = gpu::Unpack2<T>(high);
      return __byte_perm(encode(first.x, first.y), encode(second.x, second.y), 0x5410);
    };
    BlockPart part = {.scale = encode.scale()};
#pragma unroll
    for (int i = 0; i < kLanePacks; ++i) {
      part.packs[i] = {word(given[i].x, given[i].y), word(given[i].z, given[i].w)};
    }
    return part;
  }
};

// 16-bit activations, in at most kMaxExtent blocks.
struct Unquantized {
  const uint4* x;
  bool f16;  // Or else bf16.
  uint32_t k_blocks;
  uint32_t blocks;

  static Unquantized Of(const void* x, DType dtype, int64_t rows, int64_t k) {
    const auto k_blocks = static_cast<uint32_t>(k / kFp8Block);
    return {static_cast<const uint4*>(x), dtype == DType::kF16, k_blocks,
            static_cast<uint32_t>(rows * k_blocks)};
  }

  gpu::Grid grid() const {
    return gpu::WithPdl(gpu::StridingGrid(int64_t{blocks} * kBlockLanes), true);
  }

  // The body of a kernel on that grid, or on fewer blocks. It calls store(row, block, BlockPart).
  template <typename Store>
  __device__ __forceinline__ void Quantize(const Store& store) const {
    gpu::PdlBegin();
    const uint32_t step = blockDim.x / kBlockLanes;
    for (uint32_t first = blockIdx.x * step; first < blocks; first += gridDim.x * step) {
      // Lanes past the end repeat the last block without storing, since a whole warp must shuffle.
      const uint32_t block = first + threadIdx.x / kBlockLanes;
      const uint4* const from =
          x + int64_t{min(block, blocks - 1)} * kBlockPacks + BlockPart::Lane();
      uint4 given[kLanePacks];
#pragma unroll
      for (int i = 0; i < kLanePacks; ++i) given[i] = __ldcs(from + i * kBlockLanes);
      const BlockPart part =
          f16 ? BlockPart::Of<gpu::Half>(given) : BlockPart::Of<gpu::BFloat16>(given);
      if (block < blocks) store(block / k_blocks, block % k_blocks, part);
    }
  }
};

}  // namespace kernelserve::sm90::gemm::fp8
