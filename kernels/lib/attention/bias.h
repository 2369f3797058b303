// The input `bias`, which only the forward `attention` has. It stays out of Params, so that kernels
// without it keep their arguments.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/params.h"

namespace kernelserve::attention {

// The input's index, or -1 if the problem has none.
int BiasInput(const Problem& problem);

struct Bias {
  Mask elements;        // Additive. Its batch axis counts runs of sequences.
  int64_t sharers = 1;  // The sequences in a run.

  // The offset of key 0 in one query's row.
  KS_HOST_DEVICE int64_t Row(int64_t sequence, int64_t head, int64_t query) const {
    return elements.Row(sequence / sharers, head, query);
  }
};

// Everything but the pointer. The problem must have passed its checks.
Bias BiasOf(const Problem& problem, const Params& p);

}  // namespace kernelserve::attention
