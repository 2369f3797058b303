// out = a + b, with NumPy's broadcasting.
#pragma once

#include <cstdint>

namespace kernelserve::add {

enum Input : uint8_t { kA, kB };
enum Output : uint8_t { kOut };

}  // namespace kernelserve::add
