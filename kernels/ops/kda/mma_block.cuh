// What the warps of a block share, as it takes some columns of one state through a sequence.
//
// Each state warp keeps 16 channels of those columns. Each group of 16 columns has a solver warp
// and a writer warp. All synchronise twice in a chunk:
//
//   state warps   read the state with q and k  |  decay the next q and k  |  update the state
//   solvers       fetch the next v             |  find the updates        |
//   writers                                    |  add up the readings     |  store the outputs
#pragma once

#include "kernels/lib/mma/planning.cuh"
#include "kernels/ops/kda/chunks.cuh"

namespace kernelserve::kda {

// Products are as accurate as f32, on 16-bit matrix units. An operand is split into bf16 parts,
// each holding what the ones before it left over, and the products of the larger parts are summed.
using Isa = mma::Sm80;
using Block = Isa::Accumulator;  // 16 x 16 values in f32, eight in each lane.

inline constexpr int kStateParts = 3;   // All 24 bits, for whatever reaches the f32 state.
inline constexpr int kOutputParts = 2;  // 16 bits, for what reaches only the 16-bit output.

template <int kParts>
struct Split {
  Isa::Fragment parts[kParts];
};

template <int kParts>
__device__ __forceinline__ Split<kParts> SplitOf(Block rest) {
  Split<kParts> split;
#pragma unroll
  for (Isa::Fragment& part : split.parts) {
    part = rest.Rounded<gpu::BFloat16>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 taken = gpu::Unpack2<gpu::BFloat16>(part.pairs[i / 2][i % 2]);
      rest.values[i / 2][i % 2 * 2] -= taken.x;
      rest.values[i / 2][i % 2 * 2 + 1] -= taken.y;
    }
  }
  return split;
}

// product[i][j] is the sum over l of left[i][l]·right[j][l], to the precision of `right`. The units
// truncate their sums, so the smallest terms go first.
template <int kLeftParts, int kParts>
__device__ __forceinline__ Block SplitMma(const Split<kLeftParts>& left,
                                          const Split<kParts>& right) {
  static_assert(kLeftParts >= kParts);
  Block product = {};
#pragma unroll
  for (int order = kParts - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i <= order; ++i) {
      Isa::Multiply<gpu::BFloat16>(product, left.parts[i], right.parts[order - i]);
    }
  }
  return product;
}

// Takes a [column][channel] block of a state through a chunk. `added` is summed apart from the
// state, which the units' truncation would drain in the long run.
__device__ __forceinline__ void DecayAndAdd(Block& state, const Quad& decay, const Block& added) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float& value = state.values[i / 4][i % 4];
    value = fmaf(value, decay.values[i % 4], added.values[i / 4][i % 4]);
  }
}

// Between f32 and the halves of a word, which are f16 or bf16.
__device__ __forceinline__ float WidenLow(uint32_t word, DType dtype) {
  return dtype == DType::kF16 ? gpu::Unpack2<gpu::Half>(word).x
                              : gpu::Unpack2<gpu::BFloat16>(word).x;
}
__device__ __forceinline__ uint32_t NarrowPair(float low, float high, DType dtype) {
  return dtype == DType::kF16 ? gpu::Pack2<gpu::Half>(low, high)
                              : gpu::Pack2<gpu::BFloat16>(low, high);
}

inline constexpr int kGroups = 2;
inline constexpr int kOtherWarps = 2 * kGroups;  // The solvers and the writers.
inline constexpr int kBlockColumns = kGroups * mma::kBlock;
// A larger block would leave a thread too few registers.
inline constexpr int kMaxWarps = 16;

// Passes for the problems that the kernels take, forward and backward.
inline Status DeclineSizes(const attention::Params& base) {
  constexpr int kMaxDim = (kMaxWarps - kOtherWarps) * mma::kBlock;
  if (base.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (base.head_dim % Quad::kSize != 0 || base.head_dim > kMaxDim) {
    return Decline("it needs D that is a multiple of 4, up to ", kMaxDim);
  }
  if (base.max_queries > mma::kMaxDepth) return Decline("it takes at most 2^30 tokens at a time");
  return {};
}

// Tokens and channels may lie in a block in any order, as long as all operands agree. These orders
// give a lane neighbours, which it can load and scan cheaply.
__device__ inline int Lane() { return static_cast<int>(threadIdx.x) % Isa::kLanes; }
__device__ inline int TokenOfRow(int r) { return Lane() / 4 * 2 + r; }
__device__ inline int TokenOfColumn(int c) { return Lane() % 4 * 4 + c % 2 * 2 + c / 2; }
__device__ inline int ChannelOfColumn(int c) { return Lane() % 4 * 4 + c; }

// These pass registers to the same lanes of other warps. Each 16 bytes are the four registers that
// one mma.sync gives or takes, so none has to be moved.
class AccumulatorExchange {
 public:
  __device__ __forceinline__ void Put(const Block& block) {
    const auto& [top, bottom] = block.values;
    halves_[0][Lane()] = {top[0], top[1], bottom[0], bottom[1]};
    halves_[1][Lane()] = {top[2], top[3], bottom[2], bottom[3]};
  }

  __device__ __forceinline__ Block Get() const {
    const float4 left = halves_[0][Lane()];
    const float4 right = halves_[1][Lane()];
    return {{{left.x, left.y, right.x, right.y}, {left.z, left.w, right.z, right.w}}};
  }

 private:
  float4 halves_[2][Isa::kLanes];
};

class SplitExchange {
 public:
  __device__ __forceinline__ void Put(const Split<kStateParts>& split) {
#pragma unroll
    for (int i = 0; i < kStateParts; ++i) {
      const auto& [top, bottom] = split.parts[i].pairs;
      parts_[i][Lane()] = {top[0], bottom[0], top[1], bottom[1]};
    }
  }

  __device__ __forceinline__ Split<kStateParts> Get() const {
    Split<kStateParts> split;
#pragma unroll
    for (int i = 0; i < kStateParts; ++i) {
      const uint4 part = parts_[i][Lane()];
      split.parts[i] = {{{part.x, part.z}, {part.y, part.w}}};
    }
    return split;
  }

 private:
  uint4 parts_[kStateParts][Isa::kLanes];
};

// Exchanged blocks are indexed [column][token].
struct StateWarpShared {
  AccumulatorExchange by_key[kGroups];  // These channels' share of Sᵀ(k·d).
  AccumulatorExchange by_query[kGroups];
  // k[s]·d(s,15) on its way to being transposed. Even and odd chunks take a half each.
  mma::Tile<kChunk, 2 * mma::kBlock> late_keys[kStateParts];
};

struct SolversShared {
  AccumulatorExchange updates[kGroups];
  SplitExchange split_updates[kGroups];
};

class BlockContext {
 public:
  // Blocks are numbered by sequence, then over `head_count` heads, and then by columns.
  __device__ BlockContext(const Params& p, unsigned block, const int64_t& head_count) {
    const auto value_slices = static_cast<unsigned>(CeilDiv(p.base.value_dim, kBlockColumns));
    const auto heads = static_cast<unsigned>(head_count);
    sequence = ResolveSequence(p.base, block / value_slices / heads);
    head = block / value_slices % heads;
    first_column = static_cast<int>(block % value_slices) * kBlockColumns;
  }

  __device__ static int StateWarps() {
    return static_cast<int>(blockDim.x) / Isa::kLanes - kOtherWarps;
  }
  __device__ static SolversShared& OfSolvers() { return *gpu::DynamicShared<SolversShared>(); }
  __device__ static StateWarpShared& OfStateWarp(int state_warp) {
    return reinterpret_cast<StateWarpShared*>(&OfSolvers() + 1)[state_warp];
  }
  static int SharedBytes(int state_warps) {
    return static_cast<int>(sizeof(SolversShared) + state_warps * sizeof(StateWarpShared));
  }

  // Unlike __syncthreads, warps may reach it from different code.
  __device__ static void Sync() {
#ifdef KS_EMULATOR
    __syncthreads();
#else
    asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x) : "memory");
#endif
  }

  Sequence sequence;
  int64_t head;
  int first_column;
};

}  // namespace kernelserve::kda
