// Compares bytes where they lie, so that checking gigabytes, or hundreds of repeats, costs no
// copies to the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/device.h"

namespace kernelserve {

// In device memory. Starts zeroed, and adds up over any number of comparisons.
struct Difference {
  // NOLINTBEGIN(google-runtime-int): the type of the GPU's 64-bit atomics.
  unsigned long long bytes;
  unsigned long long inverted_first;  // ~offset, so that the maximum is the first.
  // NOLINTEND(google-runtime-int)

  int64_t first() const { return static_cast<int64_t>(~inverted_first); }
};

struct Comparison {
  const std::byte* data = nullptr;
  int64_t bytes = 0;
  const std::byte* original = nullptr;  // What `data` should equal; if null, `value` throughout.
  uint8_t value = 0;
  Difference* difference = nullptr;
};

// Takes effect in the stream's order.
Status Compare(Backend backend, Stream& stream, const Comparison& comparison);

// A GPU back end brings its own, as it loads.
using CompareFn = Status (*)(Stream&, const Comparison&);
bool RegisterCompare(Backend backend, CompareFn compare) noexcept;

}  // namespace kernelserve
