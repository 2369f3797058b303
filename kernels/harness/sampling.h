// Which rows to check of a result that is too large to check whole. The choice is the same on
// every run, and leans to where kernels go wrong.
#pragma once

#include <cstdint>
#include <vector>

#include "kernelserve/tensor.h"

namespace kernelserve {

// About `count` ascending positions in [0, size): both ends, both sides of tile edges, and some
// at random. All of them if there are no more than that.
std::vector<int64_t> SampleAxis(int64_t size, int64_t count, uint64_t seed);

// About `count` ascending rows: the first, the last, those where offsets pass 2^31 and 2^32, and
// rows whose coordinates come from SampleAxis.
std::vector<int64_t> SampleRows(const TensorSpec& spec, int64_t count);

}  // namespace kernelserve
