#pragma once

#include <cstdint>

#include "kernelserve/convert.h"

namespace kernelserve {

// Single elements of a dtype that is chosen at run time. Code that the host and a GPU share takes
// this or gpu::DeviceElements as a template parameter.
struct HostElements {
  static float Load(const void* data, DType dtype, int64_t index) {
    return static_cast<float>(LoadElement(data, dtype, index));
  }
  static void Store(void* data, DType dtype, int64_t index, float value) {
    StoreElement(data, dtype, index, value);
  }
};

}  // namespace kernelserve
