// Checks an input of ids, such as tokens or classes, on the host or on a device.
#pragma once

#include <cstdint>

#include "kernels/core/error_word.h"
#include "kernels/core/index.h"

namespace kernelserve {

struct IdRange {
  // A report from a GPU crosses PCIe, so few threads check, and each reports once.
  static constexpr int64_t kMaxThreads = 1 << 14;

  int64_t count = 0;
  DType dtype = DType::kI32;
  int64_t limit = 0;
  bool has_ignored = false;  // One more value is legal.
  int64_t ignored = 0;

  KS_HOST_DEVICE bool Ignores(int64_t id) const { return has_ignored && id == ignored; }
  KS_HOST_DEVICE bool Holds(int64_t id) const { return id >= 0 && id < limit; }

  // The first bad id among those at first, first + step and so on; a code of 0 if there is none.
  KS_HOST_DEVICE ErrorWord FindBad(const void* ids, int64_t first = 0, int64_t step = 1) const {
    for (int64_t i = first; i < count; i += step) {
      const int64_t id = LoadIndex(ids, dtype, i);
      if (!Holds(id) && !Ignores(id)) return {1, i, id};
    }
    return {};
  }
};

}  // namespace kernelserve
