// The host's side of GroupedScheduler: how many tiles there can be, and who works on them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/ops/grouped_gemm/op.h"
#include "kernels/ops/grouped_gemm/sm90/grouped_scheduler.cuh"

namespace kernelserve::sm90::matmul {

struct GroupedGrid {
  grouped_gemm::Params params;
  int width;  // The greatest of a tile; a multiple of kWidthStep.
  bool paired;
  int sms;

  // Narrower tiles leave room for more or deeper stages. Only the mean size of an expert is known
  // here, and a popular one is larger.
  static int WidthFor(const grouped_gemm::Params& params) {
    const int64_t mean = params.rows / std::max<int64_t>(params.groups, 1);
    return std::clamp<int64_t>(RoundUp(2 * mean, kCoarseWidthStep), kCoarseWidthStep, kMaxWidth);
  }

  // The other methods need this to have passed.
  Status Check() const {
    if (std::min({params.groups, params.rows, params.n, params.k}) == 0) {
      return Decline("it needs sizes of 1 or more");
    }
    if (std::max({params.rows, params.n, params.k}) > kMaxExtent) {
      return Decline("it needs T, N and K of at most ", kMaxExtent);
    }
    if (paired && sms < 2) return Decline("a pair of blocks needs num_sms of 2 or more");
    if (max_items() > kMaxExtent) return Decline("it needs at most ", kMaxExtent, " tiles");
    return {};
  }

  int cluster_size() const { return paired ? 2 : 1; }
  int64_t cell_rows() const { return CeilDiv(params.n, kTileRows * cluster_size()); }
  int64_t clusters() const { return std::min<int64_t>(max_items(), sms / cluster_size()); }
  int64_t max_items() const {
    return grouped_gemm::GroupTable::MaxTiles(params.groups, params.rows, width) * cell_rows();
  }

  // Whether most experts fit one tile's width, so that L2 need not keep their weights.
  bool ReadsWeightsOnce() const { return 2 * params.rows <= params.groups * width; }

  // As if every tile were of the greatest width.
  double EstimatedSeconds() const {
    constexpr double kStepSeconds = 1e-6;  // For 64 values of k, or 64 columns of the output.
    const double steps = CeilDiv(params.k, kBlockK) + CeilDiv(width, kConsumerRows);
    return CeilDiv(max_items(), clusters()) * steps * kStepSeconds;
  }

  // In GroupTable::Bytes of workspace.
  grouped_gemm::GroupTable TableAt(void* memory) const {
    return {static_cast<grouped_gemm::GroupStart*>(memory), params.groups, width};
  }

  GroupedScheduler Scheduler(const grouped_gemm::GroupTable& table, int panels = 1) const {
    constexpr uint32_t kBand = 8;  // Tiles of an expert's rows.
    return {table,
            static_cast<int>(params.n),
            static_cast<uint32_t>(cell_rows()),
            kBand,
            static_cast<int>(CeilDiv(params.k, panels * kBlockK)),
            static_cast<int>(clusters()),
            paired};
  }
};

}  // namespace kernelserve::sm90::matmul
