// The warps that find the updates and the outputs of 16 columns. Their blocks are [column][token].
#pragma once

#include "kernels/ops/kda/mma_block.cuh"

namespace kernelserve::kda {

__device__ __forceinline__ bool AllFinite(const Block& block) {
  float zero = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) zero = fmaf(block.values[i / 4][i % 4], 0, zero);
#ifdef KS_EMULATOR
  return gpu::LaneSum<Isa::kLanes>(zero) == 0;
#else
  return __all_sync(~0U, zero == 0);
#endif
}

// Multiplies by a lower triangle. Zero times NaN would reach earlier tokens, so values that are
// not finite stay out of the product, and make NaN of their own token and all later ones.
template <int kParts>
__device__ __forceinline__ Block CausalMma(Block x, const Split<kParts>& triangle) {
  if (AllFinite(x)) return SplitMma(SplitOf<kParts>(x), triangle);
  float first_bad[Isa::kRows] = {kChunk, kChunk};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float& value = x.values[i / 4][i % 4];
    if (fabsf(value) < INFINITY) continue;
    first_bad[i / 4] = fminf(first_bad[i / 4], static_cast<float>(TokenOfColumn(i % 4)));
    value = 0;
  }
  Block product = SplitMma(SplitOf<kParts>(x), triangle);
#pragma unroll
  for (int r = 0; r < Isa::kRows; ++r) {
    const float first = Isa::ReduceRow(first_bad[r], [](float a, float b) { return fminf(a, b); });
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (static_cast<float>(TokenOfColumn(c)) >= first) product.values[r][c] = NAN;
    }
  }
  return product;
}

// One group of columns in one chunk.
class ChunkCursor {
 public:
  __device__ ChunkCursor(const Params& p, const BlockContext& context, int group,
                         const ChunkMatrices* all)
      : base_(p.base),
        matrices_(all + FirstMatrices(p.base, context.sequence, context.head)),
        left_(static_cast<int>(context.sequence.queries)) {
    const int column = context.first_column + group * mma::kBlock + Isa::Row(0);
    columns_ = base_.value_dim - column;
    at_ = context.sequence.QueryOffset(base_.out_strides, TokenOfColumn(0), context.head) + column;
  }

  __device__ bool exists() const { return left_ > 0; }
  __device__ const ChunkMatrices& matrices() const { return *matrices_; }

  __device__ __forceinline__ void Advance() {
    left_ -= kChunk;
    at_ += kChunk * base_.out_strides.token;
    matrices_ += base_.q_heads;
  }

  // Calls visit(r, c, element) for this lane's part of v or out.
  template <typename Element, typename Visit>
  __device__ __forceinline__ void ForEach(Element* tensor, const Visit& visit) const {
    Element* row = tensor + at_;
#pragma unroll
    for (int token = 0; token < 4; ++token, row += base_.out_strides.token) {
      const int c = token % 2 * 2 + token / 2;
#pragma unroll
      for (int r = 0; r < Isa::kRows; ++r) {
        if (TokenOfColumn(c) < left_ && 8 * r < columns_) visit(r, c, row[8 * r]);
      }
    }
  }

 private:
  const attention::Params& base_;
  const ChunkMatrices* matrices_;
  int left_;     // Tokens from the chunk's start on.
  int columns_;  // From this lane's first on.
  int64_t at_;   // Of this lane's first element.
};

// Indexed [t][s].
__device__ __forceinline__ Block LoadTriangle(const float (&matrix)[kChunk][kChunk]) {
  Block block;
#pragma unroll
  for (int r = 0; r < Isa::kRows; ++r) {
    const Quad quad = *reinterpret_cast<const Quad*>(&matrix[TokenOfRow(r)][TokenOfColumn(0)]);
#pragma unroll
    for (int c = 0; c < 4; ++c) block.values[r][c] = quad.values[c % 2 * 2 + c / 2];
  }
  return block;
}

using Shares = AccumulatorExchange (StateWarpShared::*)[kGroups];

__device__ __forceinline__ Block SumOverStateWarps(Shares shares, int group) {
  Block sum = {};
#pragma unroll 4
  for (int state_warp = 0; state_warp < BlockContext::StateWarps(); ++state_warp) {
    const Block share = (BlockContext::OfStateWarp(state_warp).*shares)[group].Get();
#pragma unroll
    for (int i = 0; i < 8; ++i) sum.values[i / 4][i % 4] += share.values[i / 4][i % 4];
  }
  return sum;
}

__device__ __forceinline__ void RunSolver(const attention::Params& base, int group,
                                          ChunkCursor next) {
  Block triangle;
  uint32_t bits[Isa::kRows][4];
  const auto fetch = [&] {
    triangle = LoadTriangle(next.matrices().solve);
#pragma unroll
    for (int i = 0; i < 8; ++i) bits[i / 4][i % 4] = 0;
    next.ForEach(static_cast<const uint16_t*>(base.v),
                 [&](int r, int c, const uint16_t& value) { bits[r][c] = value; });
  };
  if (next.exists()) fetch();
#pragma unroll 1
  while (next.exists()) {
    const auto solve = SplitOf<kStateParts>(triangle);
    Block residual;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      residual.values[i / 4][i % 4] = WidenLow(bits[i / 4][i % 4], base.dtype);
    }
    next.Advance();
    if (next.exists()) fetch();
    BlockContext::Sync();
    const Block predicted = SumOverStateWarps(&StateWarpShared::by_key, group);
#pragma unroll
    for (int i = 0; i < 8; ++i) residual.values[i / 4][i % 4] -= predicted.values[i / 4][i % 4];
    const Block updates = CausalMma(residual, solve);
    BlockContext::OfSolvers().updates[group].Put(updates);
    BlockContext::OfSolvers().split_updates[group].Put(SplitOf<kStateParts>(updates));
    BlockContext::Sync();
  }
}

__device__ __forceinline__ void RunWriter(const attention::Params& base, int group,
                                          ChunkCursor chunk) {
#pragma unroll 1
  for (; chunk.exists(); chunk.Advance()) {
    const Block triangle = LoadTriangle(chunk.matrices().read);
    BlockContext::Sync();
    const Block recalled = SumOverStateWarps(&StateWarpShared::by_query, group);
    BlockContext::Sync();
    const Block recent =
        CausalMma(BlockContext::OfSolvers().updates[group].Get(), SplitOf<kOutputParts>(triangle));
    uint32_t bits[Isa::kRows][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto value = [&](int c) {
        return (recalled.values[i / 2][c] + recent.values[i / 2][c]) * base.scale;
      };
      const float low = value(i % 2 * 2);
      const float high = value(i % 2 * 2 + 1);
      bits[i / 2][i % 2] = NarrowPair(low, high, base.dtype);
    }
    chunk.ForEach(static_cast<uint16_t*>(base.out), [&](int r, int c, uint16_t& out) {
      out = static_cast<uint16_t>(bits[r][c / 2] >> (c % 2 * 16));
    });
  }
}

}  // namespace kernelserve::kda
