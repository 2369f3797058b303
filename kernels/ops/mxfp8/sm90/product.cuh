// What other operators need to run the Hopper product on MXFP8 weights.
#pragma once

#include <cstdint>

#include "kernels/ops/grouped_gemm/sm90/grouped_grid.cuh"
#include "kernels/ops/mxfp8/sm90/exact.cuh"

namespace kernelserve::sm90::matmul {

inline int64_t PackedScaleBytes(const mxfp8::Layout& w) {
  return UnusualFlagOffset(w) + sizeof(int);
}

// For a Packing: it reads all of w. `gate_rows` is StoredRow's.
Status LaunchPackScales(const mxfp8::InputOperand& w, int gate_rows, void* packed, Stream* stream);

// With the width and the cluster that suit the mean size of an expert.
GroupedGrid ScaledGrid(const grouped_gemm::Params& params, int sms);

// For admission. Working every sum out again is too rare to plan on, but must not look like a hang.
// The watchdog allows 200 times the estimate.
inline double RedoSeconds(const grouped_gemm::Params& params, int64_t blocks) {
  constexpr double kShare = 0.02;
  return kShare * mxfp8::ExactGemm::kStepSeconds * params.rows * params.n * params.k / blocks;
}

struct ScaledCall {
  mxfp8::ExactGemm given;
  const void* x;  // As bf16.
  const void* packed_scales;
  void* out;
};

// Checks `sizes` into `table_memory`, which has GroupTable::Bytes, and multiplies.
Status LaunchScaledGrouped(const GroupedGrid& grid, const ScaledCall& call, const void* sizes,
                           void* table_memory, const LaunchArgs& args);

}  // namespace kernelserve::sm90::matmul
