// The gradients of attention with a bias that rows share, and of the sublayers around it.
#pragma once

#include "kernels/lib/backward/sequence.h"
#include "kernels/lib/pairformer/gated_attention.h"

namespace kernelserve::backward {

void AttentionBackward(Sequence& s, const Attention& attention);

// Copies the mask to dense f32, and applies unmask_empty to the copy.
Attention WithDenseMask(Sequence& s, Attention attention);

// The whole backward pass of triangle_attention or attention_pair_bias.
void GatedAttentionBackward(Sequence& s, const pairformer::GatedAttention& layer);

}  // namespace kernelserve::backward
