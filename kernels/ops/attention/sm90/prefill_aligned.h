// TMA and the 16-byte stores need rows that start at multiples of 16 bytes. A tensor whose head
// size is not a multiple of 8 goes through a copy in the workspace that has room between its rows.
#pragma once

#include "kernels/ops/attention/op.h"

namespace kernelserve::attention::prefill {

class AlignedCopies {
 public:
  AlignedCopies() = default;
  // Adds the copies that the problem needs, usually none, to `workspace`.
  AlignedCopies(const Problem& problem, BufferLayout& workspace);

  // Enqueues the copies of the inputs, and points `p` at them and at the copy of the output.
  Status CopyIn(const LaunchArgs& args, Params& p) const;
  Status CopyOut(const LaunchArgs& args) const;

 private:
  struct Copy {
    int64_t rows = 0;
    int64_t dim = 0;
    int64_t offset = 0;  // In the workspace.
  };

  Copy q_, k_, v_, out_;
};

}  // namespace kernelserve::attention::prefill
