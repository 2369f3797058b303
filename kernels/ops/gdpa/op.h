// Generalised dot-product attention, as its kernels see it.
#pragma once

#include "kernels/lib/attention/variant.h"

namespace kernelserve::gdpa {

attention::Variant VariantOf(const Problem& problem);

}  // namespace kernelserve::gdpa
