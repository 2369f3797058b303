// embedding_backward, as its kernels see it. They sort the ids, so that each row of the table is
// summed by one worker, in the order of its tokens and without an atomic.
#pragma once

#include <cstdint>

#include "kernels/core/op.h"
#include "kernels/lib/id_range.h"

namespace kernelserve::embedding_backward {

enum Input : uint8_t { kDOut, kIds };

struct Params {
  IdRange ids;  // Its limit is the rows of the table.
  int64_t width = 0;
  int64_t padding_idx = -1;
  DType dtype = DType::kF32;
  DType out_dtype = DType::kF32;
};

Params ParamsOf(const Problem& problem);

// No two tokens compare equal.
struct Token {
  int64_t id;
  int64_t position;

  KS_HOST_DEVICE bool operator<(const Token& other) const {
    return id < other.id || (id == other.id && position < other.position);
  }
};

}  // namespace kernelserve::embedding_backward
