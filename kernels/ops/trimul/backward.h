// What the kernels of trimul_backward share.
#pragma once

#include "kernels/lib/backward/sequence.h"

namespace kernelserve::trimul {

// From the gradient of the contraction of the planes a and b, writes da, and replaces b by db.
inline void ContractionBackward(backward::Sequence& s, bool incoming, const backward::Tensor& a,
                                const backward::Tensor& b, const backward::Tensor& dt,
                                const backward::Tensor& da) {
  if (incoming) {
    s.Gemm(da, b, dt, {.trans_b = true});
    s.Gemm(b, a, dt);
  } else {
    s.Gemm(da, dt, b);
    s.Gemm(b, dt, a, {.trans_a = true});
  }
}

}  // namespace kernelserve::trimul
