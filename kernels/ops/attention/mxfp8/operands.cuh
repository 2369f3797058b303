// Copies of q, k and v in the workspace, rounded to MXFP8. A value with its scale has four
// significant bits, so the copies are bf16 whatever the inputs are.
#pragma once

#include "kernels/lib/attention/device.cuh"

namespace kernelserve::attention::in_mxfp8 {

// Passes for precision=mxfp8 without the options that the kernels on the matrix units decline.
Status DeclineAllButMxfp8(const Problem& problem);

class RoundedOperands {
 public:
  // The head sizes must be multiples of 8, from 8 to 256.
  static Result<RoundedOperands> Make(const Params& p);

  int64_t bytes() const { return bytes_; }

  // Enqueues the rounding, and returns the same call on the copies. Its keys are never paged.
  Result<Params> Launch(const Params& p, const LaunchArgs& args) const;

 private:
  int64_t offsets_[3] = {};  // Of kQ, kK and kV.
  int64_t bytes_ = 0;
};

}  // namespace kernelserve::attention::in_mxfp8
