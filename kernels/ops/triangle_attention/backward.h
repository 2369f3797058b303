// What the kernels of triangle_attention_core_backward share.
#pragma once

#include "kernels/lib/backward/sequence.h"

namespace kernelserve::triangle_attention {

// Some of the call's rows, with its bias and d_bias as they are given.
backward::Attention CoreRows(const backward::Sequence& s, int64_t first, int64_t count);

}  // namespace kernelserve::triangle_attention
