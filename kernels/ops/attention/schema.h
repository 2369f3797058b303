// attention's inputs and attributes, for the operators that take them too.
#pragma once

#include <vector>

#include "kernels/core/op.h"

namespace kernelserve::attention {

std::vector<InputDef> Inputs();
// All but `precision`.
std::vector<AttrDef> Attributes();

}  // namespace kernelserve::attention
