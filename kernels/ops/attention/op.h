// What the kernels of `attention` need beyond lib/attention/params.h.
#pragma once

#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention {

// precision="mxfp8" needs each row's whole softmax before it can round the probabilities. So a
// kernel must decline it, or run Mxfp8Variant on the tile loop.
inline bool WantsMxfp8(const Problem& problem) { return problem.has_attr("precision"); }

Variant Mxfp8Variant(const Problem& problem);

// The input that follows those of lib/attention/params.h.
inline constexpr int kSinks = kKvIndex + 1;

// For a kernel on the matrix units: declines MXFP8, sinks, and values that lie in k.
Status DeclineOptions(const Problem& problem);

}  // namespace kernelserve::attention
