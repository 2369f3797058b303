// How a kernel reports a bad data-dependent value (an index, an offset, a size) without trapping.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve {

// One per step, in memory that the device can address, zeroed before the launch and read after its
// event. The first report wins. The operator gives the fields their meaning and words the message.
struct ErrorWord {
  uint32_t code = 0;     // 0 means no error.
  int64_t position = 0;  // Where in the offending input.
  int64_t value = 0;     // What stood there.
};

// ErrorWord::code of a step that did nothing because an earlier one failed.
inline constexpr uint32_t kSkipped = UINT32_MAX;

// The words of the steps since the last one that changed a tensor in place, with that step's own.
// A kernel that changes a tensor reads them first, so that the host need not wait between steps.
struct EarlierErrors {
  const ErrorWord* words = nullptr;
  int count = 0;

  // Marks `own` too, which passes the failure on. Any number of threads may call it.
  KS_HOST_DEVICE bool Skip(ErrorWord* own) const {
    uint32_t codes = 0;
    for (int i = 0; i < count; ++i) codes |= words[i].code;
    if (codes != 0) own->code = kSkipped;
    return codes != 0;
  }
};

}  // namespace kernelserve
