// A warp that finds the updates and the outputs of 16 columns. Its blocks are [column][token].
#pragma once

#include "kernels/ops/kda/mma_walk.cuh"

namespace kernelserve::kda {

// Multiplies by a lower triangle. Zero times NaN would reach earlier tokens, so values that are
// not finite stay out of the product, and make NaN of their own token and all later ones.
template <int kParts>
__device__ __forceinline__ Block CausalProduct(Block x, const Split<kParts>& triangle) {
  float first_bad[Isa::kRows] = {kChunk, kChunk};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float& value = x.values[i / 4][i % 4];
    const bool bad = !(fabsf(value) < INFINITY);
    const auto token = static_cast<float>(TokenOfColumn(i % 4));
    first_bad[i / 4] = bad ? fminf(first_bad[i / 4], token) : first_bad[i / 4];
    value = bad ? 0 : value;
  }
  Block product = Product(SplitOf<kParts>(x), triangle);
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

class SolverWarp {
 public:
  __device__ SolverWarp(const Params& p, const Walk& walk, int solver, const ChunkMatrices* all)
      : base_(p.base),
        solver_(solver),
        matrices_(all + FirstMatrices(p.base, walk.sequence, walk.head)),
        left_(static_cast<int>(walk.sequence.queries)) {
    const int column = walk.first_column + solver * mma::kBlock + Isa::Row(0);
    columns_ = base_.value_dim - column;
    at_ = walk.sequence.QueryOffset(base_.out_strides, TokenOfColumn(0), walk.head) + column;
  }

  __device__ void Run() {
    if (left_ > 0) Fetch(0);
#pragma unroll 1
    for (; left_ > 0; left_ -= kChunk, at_ += kChunk * base_.out_strides.token) {
      const auto solve = SplitOf<kStateParts>(solve_);
      const auto read = SplitOf<kOutputParts>(read_);
      Block residual = DecodeValues();
      if (left_ > kChunk) Fetch(kChunk);
      Walk::Meet();
      const Block predicted = SumOverCarriers(&CarrierShared::by_key);
#pragma unroll
      for (int i = 0; i < 8; ++i) residual.values[i / 4][i % 4] -= predicted.values[i / 4][i % 4];
      const Block updates = CausalProduct(residual, solve);
      Walk::OfSolvers().updates[solver_].Put(SplitOf<kStateParts>(updates));
      const Block recalled = SumOverCarriers(&CarrierShared::by_query);
      Walk::Meet();
      Store(recalled, CausalProduct(updates, read));
    }
  }

 private:
  // Calls visit(r, c, offset in v and out) for the elements of the chunk that is `ahead` tokens on.
  template <typename Visit>
  __device__ __forceinline__ void ForEachElement(int ahead, const Visit& visit) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int64_t at = at_ + (ahead + c % 2 * 2 + c / 2) * base_.out_strides.token;
#pragma unroll
      for (int r = 0; r < Isa::kRows; ++r) {
        if (ahead + TokenOfColumn(c) < left_ && 8 * r < columns_) visit(r, c, at + 8 * r);
      }
    }
  }

  __device__ __forceinline__ static Block LoadTriangle(const float (&matrix)[kChunk][kChunk]) {
    Block block;
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      const Quad quad = *reinterpret_cast<const Quad*>(&matrix[TokenOfRow(r)][TokenOfColumn(0)]);
#pragma unroll
      for (int c = 0; c < 4; ++c) block.values[r][c] = quad.values[c % 2 * 2 + c / 2];
    }
    return block;
  }

  __device__ __forceinline__ void Fetch(int ahead) {
    solve_ = LoadTriangle(matrices_->solve);
    read_ = LoadTriangle(matrices_->read);
    matrices_ += base_.q_heads;
#pragma unroll
    for (int i = 0; i < 8; ++i) value_bits_[i / 4][i % 4] = 0;
    ForEachElement(ahead, [&](int r, int c, int64_t at) {
      value_bits_[r][c] = static_cast<const uint16_t*>(base_.v)[at];
    });
  }

  __device__ __forceinline__ Block DecodeValues() const {
    Block values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t bits = value_bits_[i / 4][i % 4];
      values.values[i / 4][i % 4] = base_.dtype == DType::kF16
                                        ? gpu::Unpack2<gpu::Half>(bits).x
                                        : gpu::Unpack2<gpu::BFloat16>(bits).x;
    }
    return values;
  }

  __device__ __forceinline__ Block
  SumOverCarriers(Handover<Block> (CarrierShared::*shares)[kSolvers]) const {
    Block sum = {};
#pragma unroll 4
    for (int carrier = 0; carrier < Walk::Carriers(); ++carrier) {
      const Block share = (Walk::OfCarrier(carrier).*shares)[solver_].Get();
#pragma unroll
      for (int i = 0; i < 8; ++i) sum.values[i / 4][i % 4] += share.values[i / 4][i % 4];
    }
    return sum;
  }

  __device__ __forceinline__ void Store(const Block& recalled, const Block& recent) const {
    ForEachElement(0, [&](int r, int c, int64_t at) {
      const float value = (recalled.values[r][c] + recent.values[r][c]) * base_.scale;
      const uint32_t bits = base_.dtype == DType::kF16 ? gpu::Pack2<gpu::Half>(value, 0)
                                                       : gpu::Pack2<gpu::BFloat16>(value, 0);
      static_cast<uint16_t*>(base_.out)[at] = static_cast<uint16_t>(bits);
    });
  }

  const attention::Params& base_;
  int solver_;
  const ChunkMatrices* matrices_;  // The next to fetch.
  int left_;                       // Tokens from this chunk's start on.
  int columns_;                    // From this lane's first on.
  int64_t at_;                     // Of this lane's first element in this chunk.
  Block solve_, read_;             // As fetched, and indexed [t][s].
  uint32_t value_bits_[Isa::kRows][4];
};

}  // namespace kernelserve::kda
