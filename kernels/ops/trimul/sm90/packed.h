// The weights as the Hopper passes want them: in f16, swizzled, with the input norm folded in,
// and scaled by powers of two so that no f16 intermediate can overflow.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/ops/trimul/op.h"

namespace kernelserve::trimul {

inline constexpr int kMaxD = 768;
inline constexpr int kMaxH = 384;

// A weight matrix is cut into chunks of 128 rows, each of which fills one accumulator, and a
// chunk into stages of 64 columns, each a swizzled tile.
inline constexpr int kChunkRows = 128;
inline constexpr int kStageColumns = 64;
inline constexpr int kStageBytes = kChunkRows * kStageColumns * 2;

// A chunk of the left or right side holds 64 channels: their projections, then their gates.
inline constexpr int kSideChannels = kChunkRows / 2;
inline constexpr int kMaxInputChunks = 2 * kMaxH / kSideChannels + kMaxD / kChunkRows;

// Scaled, no value of a or b passes 2^kOperandExponent, and none of t passes 2^kProductExponent.
inline constexpr int kOperandExponent = 14;
inline constexpr int kProductExponent = 15;

// The float vectors are in the order of TableSlot.
struct alignas(16) Tables {
  float input_bias[kMaxInputChunks * kChunkRows];
  float output_bias[kMaxD];
  float norm_weight[kMaxH];  // Of to_out_norm.
  float norm_bias[kMaxH];
  // Unscaled, channel c of side s stays below 2^bound[s][c].
  int16_t bound[2][kMaxH];
  int product_bound;  // The largest bound[0][c] + bound[1][c].
  // 1 + tanh(g/2) takes one special-function instruction, but the sigmoid's error is then absolute,
  // about 2^-18. Weights whose gates can nearly close get the form with two, whose error is
  // relative.
  bool precise_gates;
};

// The input matrix is the left side's chunks, the right side's, then the output gate's. The
// output matrix follows it, and then the tables.
struct PackedLayout {
  int d;
  int h;
  int gate_width;

  explicit PackedLayout(const Params& params)
      : d(static_cast<int>(params.d)),
        h(static_cast<int>(params.h)),
        gate_width(params.gate_after ? d : h) {}

  KS_HOST_DEVICE int side_chunks() const { return h / kSideChannels; }
  KS_HOST_DEVICE int gate_chunk() const { return 2 * side_chunks(); }
  KS_HOST_DEVICE int input_chunks() const { return gate_chunk() + CeilDiv(gate_width, kChunkRows); }
  KS_HOST_DEVICE int output_chunks() const { return CeilDiv(d, kChunkRows); }

  KS_HOST_DEVICE int input_offset(int chunk) const {
    return chunk * (d / kStageColumns) * kStageBytes;
  }
  KS_HOST_DEVICE int output_offset(int chunk) const {
    return input_offset(input_chunks()) + chunk * (h / kStageColumns) * kStageBytes;
  }
  KS_HOST_DEVICE int tables_offset() const { return output_offset(output_chunks()); }
  int64_t bytes() const { return tables_offset() + int64_t{sizeof(Tables)}; }

  const Tables* tables(const void* packed) const {
    return reinterpret_cast<const Tables*>(static_cast<const std::byte*>(packed) + tables_offset());
  }
};

// In a fragment, a thread holds columns 2q and 2q+1 of every eight, where q is its lane modulo 4.
// In memory it would rather have `run` columns in a row, for 16-byte accesses. A product does not
// care how its weights' rows are ordered, so they are packed such that fragment
// column `index` stands for this column in memory.
KS_HOST_DEVICE constexpr int MemoryColumn(int index, int run) {
  const int q = index % 8 / 2;
  const int held = index / 8 * 2 + index % 2;
  return held / run * 4 * run + q * run + held % run;
}

// The column of x behind a column of z. A lane normalises 16 bytes of every 128 of x, and writes
// 16 bytes of z at a time, which for f32 puts two separate runs of four side by side.
KS_HOST_DEVICE constexpr int NormalizedColumn(int index, int element_bytes) {
  if (element_bytes == 2) return index;
  return index / 64 * 64 + index % 8 / 4 * 32 + index % 64 / 8 * 4 + index % 4;
}

// Where a table keeps the value for a fragment column: a thread's four of each 16 are one float4.
KS_HOST_DEVICE constexpr int TableSlot(int index) { return MemoryColumn(index, 4); }

Packing MakePacking(const Problem& problem);

}  // namespace kernelserve::trimul
