// The passes before and after the Hopper core, which treat each pair on its own.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/tensor_ref.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {

inline constexpr int kChunkWidth = 64;  // The passes take the H*D values of a pair in such chunks.
inline constexpr int kMaxHeads = 8;

// The last pass projects the gate itself, if it has room for the weights.
KS_HOST_DEVICE constexpr bool StoresGate(int64_t channels) { return channels > 128; }

// Some rows of some batch entries. For the ending node, a row is a column of x.
struct Slice {
  int64_t first_batch;
  int64_t first_row;
  int64_t batches;
  int64_t rows;
};

// All but the bias are bf16 [batches,rows,H,N,D].
struct Intermediates {
  void* projected;  // q, k, v and, if it is stored, the gate's logits, with no gaps. May be null.
  float* bias;      // [batches,H,N,N], from a slice with all rows. May be null.
  void* attended;
};

struct Passes {
  Params p;
  Operands operands;
  int processors;

  Packing PackWeights() const;
  // Normalises x, and writes those of `projected` and `bias` that are not null.
  Status Project(const LaunchArgs& args, const Slice& slice, const Intermediates& buffers) const;
  // Gates `attended`, projects it and adds the residual.
  Status Finish(const LaunchArgs& args, const Slice& slice, const Intermediates& buffers) const;
};

}  // namespace kernelserve::triangle_attention
