// The three passes of the Hopper TriMul, which plan.cu strings together:
//   project:  x -> LayerNorm -> the gated, masked projections a and b, stored channel by channel;
//   contract: one matrix product per channel, t = a b^T or a^T b;
//   finish:   t -> LayerNorm -> gate and to_out -> out.
// The first and last work on tiles of 64 neighbouring pairs (i, j..j+63), one per warpgroup.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/sm90/tensor_map.h"
#include "kernels/ops/trimul/fallback.h"
#include "kernels/ops/trimul/op.h"
#include "kernels/ops/trimul/sm90/packed.h"

namespace kernelserve::trimul {

inline constexpr int kTilePairs = 64;
inline constexpr int kMaskSlots = 128;

struct Span {
  int begin = 0;
  int size = 0;
};

// A box of the [B,N,N] pairs.
struct PairWindow {
  Span batches;
  Span rows;
  Span columns;

  KS_HOST_DEVICE int tiles_per_row() const { return CeilDiv(columns.size, kTilePairs); }
  KS_HOST_DEVICE int tiles() const { return batches.size * rows.size * tiles_per_row(); }
  // Of an f16 intermediate with this many channels. Rows are padded to whole tiles.
  int64_t Bytes(int64_t channels) const {
    return int64_t{batches.size} * rows.size * tiles_per_row() * kTilePairs * channels * 2;
  }
};

// An f16 intermediate: for each batch and channel, a matrix over a window. In memory, either
// whole matrices follow each other, or one row of every channel does. The first pass writes the
// second form faster; the middle pass, the first.
struct Planes {
  void* data = nullptr;
  PairWindow window;
  int channels = 0;
  bool interleaved = false;

  // Coordinates are (column, row, channel, batch) within the window, and a box is 64 columns
  // wide. With `padded`, the padding of each row counts as inside; else it reads as zeros.
  Result<CUtensorMap> Map(int box_rows, int box_channels, bool padded) const {
    const int64_t pitch = int64_t{window.tiles_per_row()} * kTilePairs;
    const int64_t plane = pitch * window.rows.size;
    return sm90::MakeTensorMap(
        data, DType::kF16,
        {{padded ? pitch : window.columns.size, 1, kTilePairs},
         {window.rows.size, interleaved ? pitch * channels : pitch, box_rows},
         {channels, interleaved ? pitch : plane, box_channels},
         {window.batches.size, plane * channels, 1}});
  }
};

// What all passes of one launch share.
struct Context {
  Params params;
  PackedLayout layout;
  int processors = 0;
  int64_t cache_bytes = 0;
  DType mask_dtype = DType::kBool;
  bool stores_gate = false;  // Else the last pass computes the output gate again from x.

  Stream* stream = nullptr;
  const void* x = nullptr;
  const void* mask = nullptr;
  const void* packed = nullptr;
  void* out = nullptr;
  FallbackState* fallback = nullptr;
  void* gate = nullptr;          // In fragment order, tile by tile.
  float* mask_maxima = nullptr;  // kMaskSlots partial maxima of |mask|; null for a bool mask.

  // t is stored as the true sum times 2^(kProductExponent - product_bound - this), before the
  // mask's own scale.
  int sum_exponent() const { return std::bit_width(static_cast<uint64_t>(params.n - 1)); }
};

// Fills mask_maxima.
Status MeasureMask(const Context& context);

// Runs some chunks of the input matrix on a window. Left chunks go to `a`, right ones to `b`, and
// those of the gate to context.gate. The launch's first call also clears context.fallback.
Status Project(const Context& context, const PairWindow& window, Span chunks, const Planes& a,
               const Planes& b, bool is_first);

Status Contract(const Context& context, const Planes& a, const Planes& b, const Planes& t);

// Whether Finish has a kernel that needs no stored gate.
bool CanRecomputeGate(const Params& params);

// Writes the output on t's window.
Status Finish(const Context& context, const Planes& t);

}  // namespace kernelserve::trimul
