// The gradients of attention with a shared bias on Hopper, for bf16 heads of up to 32.
#pragma once

#include "kernels/lib/backward/sequence.h"

namespace kernelserve::backward::hopper {

struct AttentionOptions {
  // With these, `out` is the attention's result times their sigmoid, and d_out is that product's
  // gradient. They are replaced by their own gradient, and d_out by that of the attention's result.
  Tensor gate_logits = {};
  bool accumulate = true;  // Into d_bias, which is otherwise written.
};

// The bias and its gradient may have any strides and floating dtype, and the mask any strides and
// dtype. dk and dv may be k and v. Declines what it cannot take.
void Attend(Sequence& s, const Attention& attention, const AttentionOptions& options);

}  // namespace kernelserve::backward::hopper
