// The parts of attention's suite that lie beside the code that they test.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::attention {

using Cases = std::vector<Case>;
using Ints = std::vector<int64_t>;

// Lengths from `longest` down to about a tenth of it, in no order.
Ints Ragged(int64_t count, int64_t longest);

// Calls whose index inputs hold bad values, which only a kernel can notice.
void AddErrorCases(Cases& cases);

void AddSinkCases(Cases& cases);
void AddLatentCases(Cases& cases);
void AddBiasCases(Cases& cases);
// Masks that hide or show whole blocks.
void AddBlockMaskCases(Cases& cases);
// Packed batches of chunks and single tokens.
void AddMixedCases(Cases& cases);

}  // namespace kernelserve::attention
