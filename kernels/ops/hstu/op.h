// HSTU's self-attention and cross-attention, forward and backward, as their kernels see them.
#pragma once

#include "kernels/lib/attention/variant.h"

namespace kernelserve::hstu {

// For a problem of any of the four operators.
attention::Variant VariantOf(const Problem& problem);

}  // namespace kernelserve::hstu
