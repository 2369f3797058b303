// Marks a job on the timeline of Nsight Systems or Nsight Compute.
#pragma once

#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

// Lasts as long as the object. It does nothing unless a profiler is attached, and the build found
// NVTX's headers.
class NvtxRange {
 public:
  explicit NvtxRange(const Job& job);
  ~NvtxRange();  // NOLINT(performance-trivially-destructible): not with NVTX.
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
};

}  // namespace kernelserve::engine
