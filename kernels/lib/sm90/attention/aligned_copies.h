// TMA and the 16-byte stores need rows that start at multiples of 16 bytes. A tensor whose head
// size is not a multiple of 8 goes through a copy in the workspace that has room between its rows.
#pragma once

#include "kernels/lib/attention/params.h"
#include "kernels/lib/sm90/attention/page_copy.h"

namespace kernelserve::attention::hopper::prefill {

class AlignedCopies {
 public:
  AlignedCopies() = default;
  // Adds the copies that the problem needs, usually none, to `workspace`.
  AlignedCopies(const Problem& problem, BufferLayout& workspace);

  // Enqueues the copies of the inputs, and points `p` at them and at the copy of the output.
  Status CopyIn(const LaunchArgs& args, Params& p) const;
  // Likewise for a paged cache, which CopyIn leaves alone. This may take the block table out of
  // `p`.
  Status CopyPages(const LaunchArgs& args, Params& p) const;
  Status CopyOut(const LaunchArgs& args) const;

 private:
  struct Copy {
    int64_t rows = 0;
    int64_t dim = 0;
    int64_t offset = 0;  // In the workspace.
  };

  Copy q_, k_, v_, out_;
  int64_t page_bytes_ = 0;  // Of the copies of a paged k and v, if there are any.
};

}  // namespace kernelserve::attention::hopper::prefill
