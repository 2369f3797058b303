// The Hopper GEMM on MXFP8 weights.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/lib/grouped/sm90/scheduler.cuh"
#include "kernels/lib/mxfp8/sm90/epilogue.cuh"
#include "kernels/lib/mxfp8/sm90/loader.cuh"
#include "kernels/lib/mxfp8/sm90/mma.cuh"
#include "kernels/lib/sm90/gemm/tiling.h"

namespace kernelserve::sm90::gemm {

template <typename Scheduler, int kPanels>
using ScaledGemm = Gemm<Scheduler, ScaledLoader<kPanels>, ScaledDispatcher<kPanels>,
                        RedoEpilogue<kWidest<kPanels>>, EpilogueStore<kWidest<kPanels>>>;

inline int64_t PackedScaleBytes(const mxfp8::Layout& w) {
  return UnusualFlagOffset(w) + sizeof(int);
}

// For a Packing: it reads all of w. `gate_rows` is StoredRow's.
Status LaunchPackScales(const mxfp8::InputOperand& w, int gate_rows, void* packed, Stream* stream);

// With the width and the cluster that suit the mean size of an expert.
GroupedGrid ScaledGrid(const grouped::Params& params, int sms);

// The configurations of a grouped GEMM on quantised weights.
inline constexpr std::array<Tiling, 5> kGroupedTilings = {
    {{256, 2}, {256, 1}, {128, 2}, {64, 1}, {32, 1}}};

inline GroupedGrid NamedGrid(GroupedGrid grid, const std::string& config) {
  for (const Tiling& tiling : kGroupedTilings) {
    if (tiling.Name() != config) continue;
    grid.width = tiling.width;
    grid.paired = tiling.cluster_size == 2;
  }
  return grid;
}

inline std::vector<std::string> NamesOf(std::span<const Tiling> tilings) {
  std::vector<std::string> names;
  for (const Tiling& tiling : tilings) names.push_back(tiling.Name());
  return names;
}

// Small boxes of x waste less on an expert of few rows.
inline int BoxRowsFor(const GroupedGrid& grid) {
  return grid.width <= kCoarseWidthStep ? kWidthStep : 2 * kWidthStep;
}

// For admission. Computing every result again is too rare to plan on, but must not look like a
// hang. The watchdog allows 200 times the estimate.
inline double RedoSeconds(const grouped::Params& params, int64_t blocks) {
  constexpr double kShare = 0.02;
  return kShare * mxfp8::ExactGemm::kStepSeconds * params.rows * params.n * params.k / blocks;
}

struct ScaledCall {
  mxfp8::ExactGemm given;
  const void* x;  // As bf16.
  const void* packed_scales;
  void* out;
};

template <int kPanels>
Result<ScaledLoader<kPanels>> MakeLoader(const ScaledCall& call, int box_rows, int cluster_size,
                                         bool read_once) {
  const auto& [x, w] = call.given;
  ScaledLoader<kPanels> loader;
  KS_ASSIGN_OR_RETURN(loader.weights, decltype(loader.weights)::Make(w.values, call.packed_scales,
                                                                     w.layout, read_once));
  KS_ASSIGN_OR_RETURN(loader.x,
                      TmaOperand::Make(call.x, {Major::kK, x.layout.rows, x.layout.k}, box_rows,
                                       cluster_size, L2Hint::kNormal, Fetch::kTwoLines));
  return loader;
}

// Checks `sizes` into `table_memory`, which has GroupTable::Bytes, and multiplies.
Status LaunchScaledGrouped(const GroupedGrid& grid, const ScaledCall& call, const void* sizes,
                           void* table_memory, const LaunchArgs& args);

}  // namespace kernelserve::sm90::gemm
