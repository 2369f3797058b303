// One order on a row's elements, for argmax, top-k and sampling, in host and device code.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/op.h"

namespace kernelserve::selection {

inline constexpr int64_t kMaxLength = INT32_MAX;  // Of a row.

// The greater key is chosen first: NaN before all numbers, as in PyTorch, then the greater value,
// then the lower index. No key is 0, and none has all bits set.
KS_HOST_DEVICE inline uint64_t RankKey(float value, int64_t index) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t order = bits == magnitude ? 0x80000000U + magnitude : 0x80000000U - magnitude;
  if (magnitude > 0x7f800000U) order = 0xff800001U;  // Just above Inf.
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(index);
}

KS_HOST_DEVICE inline uint32_t IndexOf(uint64_t key) { return ~static_cast<uint32_t>(key); }

// It gives +0 for -0.
KS_HOST_DEVICE inline float ValueOf(uint64_t key) {
  const auto order = static_cast<uint32_t>(key >> 32);
  return std::bit_cast<float>(order >= 0x80000000U ? order - 0x80000000U : 0 - order);
}

// No key of the same value is below this, and every key of a lesser value is.
KS_HOST_DEVICE inline uint64_t BelowTies(uint64_t key) { return key >> 32 << 32; }

// `dtype` is i32 or i64.
KS_HOST_DEVICE inline void StoreIndex(void* data, DType dtype, int64_t position, uint64_t key) {
  if (dtype == DType::kI64) {
    static_cast<int64_t*>(data)[position] = IndexOf(key);
  } else {
    static_cast<uint32_t*>(data)[position] = IndexOf(key);
  }
}

inline AttrDef IndexDTypeAttr() {
  return {"out_dtype", AttrType::kDType, "i64", "The dtype of the indices.", {"i32", "i64"}};
}

}  // namespace kernelserve::selection
