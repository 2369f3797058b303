#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/mxfp8/sm90/gemm.cuh"

namespace kernelserve::sm90::gemm {
namespace {

// A block makes the scales of one tile and panel at a time. Padding gets 0, as its elements do.
// The flag must be clear.
__global__ void __launch_bounds__(kTileScales)
    PackScalesKernel(const mxfp8::InputOperand w, int gate_rows, uint8_t* packed) {
  const mxfp8::Layout& layout = w.layout;
  const int64_t panels = PackedPanels(layout);
  const int64_t row_tiles = CeilDiv(layout.rows, kTileRows);
  const int down = threadIdx.x / kRowScales;
  const int across = threadIdx.x % kRowScales;
  bool unusual = false;
  for (int64_t tile = blockIdx.x; tile < PackedScaleTiles(layout); tile += gridDim.x) {
    const int64_t matrix = tile / panels / row_tiles;
    const int row = tile / panels % row_tiles * kTileRows + down;
    const int64_t column = tile % panels * kRowScales + across;
    uint8_t scale = 0;
    if (row < layout.rows && column * mxfp8::kBlock < layout.k) {
      const int stored = StoredRow(row, gate_rows);
      const int64_t block = (matrix * layout.rows + stored) * (layout.k / mxfp8::kBlock) + column;
      const uint4 low = static_cast<const uint4*>(w.values)[2 * block];
      const uint4 high = static_cast<const uint4*>(w.values)[2 * block + 1];
      const int64_t at = layout.RowOffset(matrix, stored) + layout.ColumnOffset(column);
      scale = PackedScale(static_cast<const uint8_t*>(w.scales)[at],
                          {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
    }
    packed[tile * kTileScales + PackedScaleOffset(down, across)] = scale;
    unusual |= scale > kGreatestUsualScale;
  }
  if (unusual) *reinterpret_cast<int*>(packed + UnusualFlagOffset(layout)) = 1;
}

}  // namespace

Status LaunchPackScales(const mxfp8::InputOperand& w, int gate_rows, void* packed, Stream* stream) {
  const int64_t scales = UnusualFlagOffset(w.layout);
  KS_RETURN_IF_ERROR(stream->FillBytes(static_cast<uint8_t*>(packed) + scales, 0, sizeof(int)));
  return gpu::Launch(PackScalesKernel, gpu::StridingGrid(scales, kTileScales), stream, w, gate_rows,
                     static_cast<uint8_t*>(packed));
}

GroupedGrid ScaledGrid(const grouped::Params& params, int sms) {
  const int width = GroupedGrid::WidthFor(params);
  const bool paired = sms > 1 && params.n > kTileRows && width > kCoarseWidthStep;
  return {params, width, paired, sms};
}

Status LaunchScaledGrouped(const GroupedGrid& grid, const ScaledCall& call, const void* sizes,
                           void* table_memory, const LaunchArgs& args) {
  const grouped::Params& params = grid.params;
  const grouped::GroupTable table = grid.TableAt(table_memory);
  const int box_rows = BoxRowsFor(grid);
  KS_ASSIGN_OR_RETURN(const Destination destination,
                      Destination::Make(call.out, DType::kBF16, 1, params.rows, params.n, true));
  return WithPanels(grid.width, [&]<int kPanels>() -> Status {
    KS_ASSIGN_OR_RETURN(const auto loader, MakeLoader<kPanels>(call, box_rows, grid.cluster_size(),
                                                               grid.ReadsWeightsOnce()));
    const ScaledGemm<PaddedScheduler, kPanels> kernel = {
        .loader = loader,
        .destination = destination,
        .layout = ScaledStages(grid.width),
        .cluster_size = grid.cluster_size(),
        .dispatcher = {call.packed_scales, call.given.w.layout},
        .scheduler = {grid.Scheduler(table, kPanels), grouped::Padding::Of(params, call.out)},
        .epilogue = {call.given, static_cast<int>(params.k), table}};
    KS_RETURN_IF_ERROR(grouped::LaunchFillTable(params, sizes, table, args));
    return LaunchGemm(kernel, grid.clusters(), true, args.stream);
  });
}

}  // namespace kernelserve::sm90::gemm
