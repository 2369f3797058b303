// How a kernel reports a bad data-dependent value (an index, an offset, a size) without trapping.
#pragma once

#include <cstdint>

namespace kernelserve {

// One per step, in pinned host memory, zeroed before the launch and read after its event. The
// first report wins. The operator gives the fields their meaning and turns them into a message.
struct ErrorWord {
  uint32_t code = 0;     // 0 means no error.
  int64_t position = 0;  // Where in the offending input.
  int64_t value = 0;     // What stood there.
};

}  // namespace kernelserve
