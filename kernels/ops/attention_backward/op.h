// The gradients of attention's q, k and v, as its kernels see them.
#pragma once

#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention_backward {

attention::Variant VariantOf(const Problem& problem);

}  // namespace kernelserve::attention_backward
