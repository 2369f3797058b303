// Zeros for the output's rows after the last group, which no tile covers.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/params.h"

namespace kernelserve::grouped {

// The GEMM kernel writes them itself, so a call without such rows pays for no further launch. It
// goes by the table and not by the sizes, which a client could change meanwhile.
struct Padding {
  uint16_t* out;  // An f32 counts as two 16-bit values.
  int64_t pitch;
  int64_t rows;

  static Padding Of(const Params& params, void* out) {
    return {static_cast<uint16_t*>(out), params.n * SizeOf(params.out_dtype) / 2, params.rows};
  }

  // Called by each of `threads` threads, of which there are at least 8.
  __device__ void Zero(const GroupTable& table, int64_t thread, int64_t threads) const {
    constexpr int kChunk = sizeof(uint4) / sizeof(uint16_t);
    const int64_t begin = table.rows() * pitch;
    const int64_t end = rows * pitch;
    if (begin == end) return;
    const int64_t first_chunk = CeilDiv(begin, kChunk);
    const int64_t end_chunk = end / kChunk;
    for (int64_t chunk = first_chunk + thread; chunk < end_chunk; chunk += threads) {
      reinterpret_cast<uint4*>(out)[chunk] = uint4{0, 0, 0, 0};
    }
    // Either end may lie inside a chunk.
    if (thread < kChunk && begin + thread < end) {
      out[begin + thread] = 0;
      out[end - 1 - thread] = 0;
    }
  }
};

}  // namespace kernelserve::grouped
