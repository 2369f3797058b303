// What the kernels of `attention` need beyond lib/attention/params.h.
#pragma once

#include "kernels/lib/attention/bias.h"
#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention {

// precision="mxfp8" needs each row's whole softmax before it can round the probabilities. So a
// kernel must decline it, or take its keys twice, as the tile loop does for Mxfp8Variant.
inline bool WantsMxfp8(const Problem& problem) { return problem.has_attr("precision"); }

Variant Mxfp8Variant(const Problem& problem);

// The inputs that follow those of lib/attention/params.h.
inline constexpr int kSinks = kKvIndex + 1;
inline constexpr int kBias = kSinks + 1;

// `bias` with the pointer of one launch.
inline Bias Bind(Bias bias, const LaunchArgs& args) {
  bias.elements.data = args.inputs[kBias];
  return bias;
}

// For a kernel on the matrix units: declines MXFP8, sinks, a bias, and values that lie in k.
Status DeclineOptions(const Problem& problem);
Status DeclineOptionsButBias(const Problem& problem);

// Plan::follows_strides, for a kernel that finds q, k and v only by the strides in Params. No other
// input is a view, and those three lie as parts of larger dense tensors with their head sizes do.
// So their rows are as well aligned as a dense tensor's.
bool ViewsAreWholeRows(const Problem& problem);
// The same, for a kernel that also finds a key's row of v by the number of its row of k.
bool ViewsShareRows(const Problem& problem);

}  // namespace kernelserve::attention
