// The gradients of attention with a bias that rows share, and of the sublayers around it.
#pragma once

#include "kernels/lib/backward/sequence.h"
#include "kernels/lib/pairformer/gated_attention.h"

namespace kernelserve::backward {

// The axes of the first eight are [rows,batch,heads,tokens], and all have the dtype that is
// multiplied.
struct Attention {
  Tensor q, k, v, d_out;
  Tensor out;  // The forward pass's result, which is written if it is present.
  Tensor dq, dk, dv;
  Tensor bias;    // Dense [1,batch,heads,queries] by keys.
  Tensor d_bias;  // Likewise, in f32. The sum over the rows is added to it.
  Tensor mask;    // [rows,batch,1,1] by keys; optional.
  float scale;
  bool unmask_empty;  // A row without a visible key sees them all, and does not take their mean.
};

void AttentionBackward(Sequence& s, const Attention& attention);

// The whole backward pass of triangle_attention or attention_pair_bias.
void GatedAttentionBackward(Sequence& s, const pairformer::GatedAttention& layer);

}  // namespace kernelserve::backward
