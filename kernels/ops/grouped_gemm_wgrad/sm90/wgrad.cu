// grouped_gemm_wgrad.sm90: the Hopper GEMM, with a depth that differs from expert to expert.
//
// It sums over an expert's rows. Its operand A is d_out and B is x, both MN-major. A WorkTile's
// a_matrix is the expert's first row, and its b_matrix is the number of rows.
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/sm90/scheduler.cuh"
#include "kernels/lib/sm90/gemm/epilogue.cuh"
#include "kernels/lib/sm90/gemm/loader.cuh"
#include "kernels/lib/sm90/gemm/mma.cuh"
#include "kernels/ops/grouped_gemm_wgrad/op.h"

namespace kernelserve::sm90::gemm {
namespace {

// Every expert has the same tiles, and only their depth differs.
struct WgradScheduler : GroupedScheduler {
  int k;
  uint32_t grid_columns;

  __device__ __forceinline__ WorkTile At(int index) const {
    const uint32_t grid_tiles = grid_rows * grid_columns;
    const int group = Quotient(index, grid_tiles);
    if (group >= table.groups) return {};
    // Bad sizes leave the table with no rows, and its other entries unfit to read.
    const bool has_rows = table.rows() > 0;
    const int first = has_rows ? table.starts[group].row : 0;
    const int depth = has_rows ? table.starts[group + 1].row - first : 0;
    const TileCoord coord = Rasterize(index - group * grid_tiles, grid_rows, grid_columns, band);
    const int row = (paired ? 2 * coord.row + ClusterRank() : coord.row) * kTileRows;
    const int column = coord.column * kMaxWidth;
    return {.row = row,
            .column = column,
            .rows = max(min(n - row, kTileRows), 0),
            .columns = min(k - column, kMaxWidth),
            .a_matrix = first,
            .b_matrix = depth,
            .out_matrix = group,
            .k_blocks = max(CeilDiv(depth, kBlockK), 1)};  // An empty expert multiplies zeros.
  }
};

// An expert's last k-block must not take in the next expert's rows, and TMA gives zeros only
// outside a tensor. So an operand is mapped as every window of kBlockK consecutive rows, and a
// short k-block starts before its window does. Its zeros then come first, in both operands.
struct WindowLoader {
  CUtensorMap a;
  CUtensorMap b;
  int sharers;  // Of B.

  static Result<CUtensorMap> Map(const void* data, const OperandLayout& layout) {
    return MakeTensorMap(data, DType::kBF16,
                         {{layout.rows, 1, kSubtile},
                          {kBlockK, layout.pitch(), kBlockK},
                          {layout.k, layout.pitch(), 1}});
  }

  __device__ void Prefetch() const {
    PrefetchMap(a);
    PrefetchMap(b);
  }

  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const WorkTile& tile, const StageLayout& layout,
                                       Storage& shared, PipelineState& state) const {
    const CUtensorMap& map = warp == 0 ? a : b;
    const int blocks = warp == 0 ? 1 : sharers;
    const int first = WarpUniform(warp == 0 ? tile.row : tile.column);
    const int width = WarpUniform(RoundUp(warp == 0 ? tile.rows : tile.columns, kSubtile));
    const uint32_t stages = SharedAddress(shared.stages) + (warp == 0 ? 0 : layout.a_bytes);
    const int end = WarpUniform(tile.a_matrix + tile.b_matrix);
    int row = WarpUniform(tile.a_matrix);
#pragma unroll 1
    do {
      Barrier& full = shared.full_barriers[state.stage];
      shared.empty_barriers[state.stage].Wait(state.parity ^ 1);
      if (ElectOne()) {
        full.ArriveExpecting(width * kRowBytes);
#pragma unroll 1
        for (int i = (ClusterRank() & (blocks - 1)) * kSubtile; i < width; i += blocks * kSubtile) {
          const int from[] = {first + i, min(end - row - kBlockK, 0), row};
          const uint32_t to = stages + state.stage * layout.bytes + i * kRowBytes;
          if (blocks > 1) {
            TmaLoadMulticast(to, map, from, full, (1 << blocks) - 1);
          } else {
            TmaLoad(to, map, from, full);
          }
        }
      }
      __syncwarp();
      state.Advance(layout);
    } while ((row += kBlockK) < end);
  }
};

// Only the greatest width, which layers of any size fill.
struct WgradDispatcher {
  bool f16;

  __device__ int MmaIndex(int columns) const { return columns > 0 ? f16 : kNothing; }

  template <typename Loop>
  __device__ __forceinline__ static void DispatchMma(int mma_index, Loop& loop) {
    if (mma_index == kNothing) return loop(NoMma());
    if (mma_index == 1) return loop(SmemMma<gpu::Half, Major::kMN, Major::kMN, kMaxWidth>());
    loop(SmemMma<gpu::BFloat16, Major::kMN, Major::kMN, kMaxWidth>());
  }

  static constexpr int kNothing = 2;
};

using WgradGemm = Gemm<WgradScheduler, WindowLoader, WgradDispatcher, NoEpilogue, EpilogueStore<>>;

Result<Plan> PlanWgrad(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& /*options*/) {
  const grouped::Params params = wgrad::ParamsOf(problem);
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (std::min({params.groups, params.rows, params.n, params.k}) == 0) {
    return Decline("it needs sizes of 1 or more");
  }
  const int cluster_size = device.processors > 1 && params.n > kTileRows ? 2 : 1;
  const int64_t grid_rows = CeilDiv(params.n, kTileRows * cluster_size);
  const int64_t grid_columns = CeilDiv(params.k, kMaxWidth);
  const int64_t items = params.groups * grid_rows * grid_columns;
  if (std::max({params.rows, params.n, params.k, items}) > kMaxExtent) {
    return Decline("it needs T, N, K and a number of tiles of at most ", kMaxExtent);
  }
  const int64_t clusters = std::min<int64_t>(items, device.processors / cluster_size);
  const OperandLayout d_out = {Major::kMN, params.n, params.rows};
  const OperandLayout x = {Major::kMN, params.k, params.rows};
  BufferLayout workspace;
  workspace.Add(grouped::GroupTable::Bytes(params.groups));
  const int64_t d_out_at = workspace.Add(d_out.repacked_bytes());
  const int64_t x_at = workspace.Add(x.repacked_bytes());

  const auto launch = [=](const LaunchArgs& args) -> Status {
    constexpr uint32_t kBand = 8;
    const auto map = [&](int input, const OperandLayout& layout,
                         int64_t at) -> Result<CUtensorMap> {
      KS_ASSIGN_OR_RETURN(const void* data, Repacked(args.inputs[input], layout,
                                                     args.workspace_at<void>(at), args.stream));
      return WindowLoader::Map(data, layout);
    };
    const grouped::GroupTable table = {args.workspace_at<grouped::GroupStart>(0), params.groups,
                                       kBlockK};
    WgradGemm kernel = {
        .layout = StageLayout::For(kTileRows, kMaxWidth),
        .cluster_size = cluster_size,
        .dispatcher = {params.dtype == DType::kF16},
        .scheduler = {{.table = table,
                       .n = static_cast<int>(params.n),
                       .grid_rows = static_cast<uint32_t>(grid_rows),
                       .band = kBand,
                       .clusters = static_cast<int>(clusters),
                       .paired = cluster_size == 2},
                      static_cast<int>(params.k),
                      static_cast<uint32_t>(grid_columns)},
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    kernel.loader.sharers = cluster_size;
    KS_ASSIGN_OR_RETURN(kernel.loader.a, map(wgrad::kDOut, d_out, d_out_at));
    KS_ASSIGN_OR_RETURN(kernel.loader.b, map(wgrad::kX, x, x_at));
    KS_ASSIGN_OR_RETURN(kernel.destination,
                        Destination::Make(args.outputs[0], params.out_dtype, params.groups,
                                          params.n, params.k, false));
    KS_RETURN_IF_ERROR(
        grouped::LaunchFillTable(params, args.inputs[wgrad::kSplitSizes], table, args));
    return LaunchGemm(kernel, clusters, true, args.stream);
  };
  // At worst one expert has every row, and the others only write zeros.
  constexpr double kStepSeconds = 1e-6;  // For 64 rows, or 64 columns of the output.
  const double rounds = CeilDiv(grid_rows * grid_columns, clusters);
  const double steps =
      rounds * CeilDiv(params.rows, kBlockK) + CeilDiv(items, clusters) * (1.0 + kSubtiles);
  return Plan{
      .workspace_bytes = workspace.bytes(),
      .estimated_seconds = kStepSeconds * steps + 4.0 * workspace.bytes() / device.bytes_per_second,
      .launch = launch};
}

const bool kWgradRegistered = gpu::RegisterSm90Kernel(
    "grouped_gemm_wgrad", "One persistent TMA and wgmma kernel for all experts, for f16 and bf16.",
    PlanWgrad);

}  // namespace
}  // namespace kernelserve::sm90::gemm
