// Index inputs, for host and device code.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernelserve/dtype.h"

namespace kernelserve {

// An element of an i32 or i64 array. It is read exactly once, so that the value checked is the
// value used, even in memory that a client shares and changes.
KS_HOST_DEVICE inline int64_t LoadIndex(const void* data, DType dtype, int64_t position) {
  if (dtype == DType::kI64) return static_cast<const volatile int64_t*>(data)[position];
  return static_cast<const volatile int32_t*>(data)[position];
}

}  // namespace kernelserve
