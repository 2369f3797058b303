#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::attention {

// Calls whose index inputs hold bad values, which only a kernel can notice.
void AddErrorCases(std::vector<Case>& cases);

}  // namespace kernelserve::attention
