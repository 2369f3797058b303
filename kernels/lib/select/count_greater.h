// A key's rank among a few, where a thread for each key is at hand.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve::selection {

KS_HOST_DEVICE inline int CountGreater(const uint64_t* keys, int count, uint64_t key) {
  int greater = 0;
  for (int i = 0; i < count; ++i) greater += keys[i] > key ? 1 : 0;
  return greater;
}

}  // namespace kernelserve::selection
