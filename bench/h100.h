// An H100 as planning sees it, for choosing its kernels on a machine that has none.
#pragma once

#include "kernels/core/device.h"

namespace kernelserve {

inline DeviceInfo H100() {
  return {.backend = Backend::kCuda,
          .id = "cuda:0",
          .arch = "sm_90",
          .processors = 132,
          .memory_bytes = int64_t{80} << 30,
          .cache_bytes = 50 << 20,
          .shared_memory_bytes = 227 << 10,
          .f32_flops_per_second = 67e12,
          .bytes_per_second = 3.35e12};
}

}  // namespace kernelserve
