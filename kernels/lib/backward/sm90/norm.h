// The norms' gradients on Hopper.
#pragma once

#include "kernels/lib/backward/sequence.h"

namespace kernelserve::backward::hopper {

// For Runner::norm. It takes dense rows whose width is a multiple of 8, up to 8,192, in one dtype
// or in bf16 with an f32 d_out.
bool NormGradients(Sequence& s, const NormBackward& norm, bool accumulate);

// Two sums of f32 rows, each into one row, which may be absent.
Status SumParts(const SumRows& first, const SumRows& second, Stream* stream);

}  // namespace kernelserve::backward::hopper
