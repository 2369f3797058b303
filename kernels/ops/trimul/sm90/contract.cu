// The middle pass: one f16 GEMM for each batch and channel.
//
// A persistent block takes tiles of 128 rows by 128 to 256 columns, in clusters of one or two.
//
//   producer        one thread loads 64x64 boxes of a and b by TMA, and multicasts b   LoadOperands
//   two consumers   each run the wgmmas of 64 rows, and store them by TMA ContractConsumer
//
//   shared memory   filled when             free again when
//   stages          ring.full[stage]        ring.empty[stage], from every consumer warp of the
//   cluster staging         __syncwarp              that warp's earlier TMA store has read it
//
// K is short, so a finished tile is rounded into spare registers, and is written out during the
// next tile's main loop.
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/trimul/sm90/pair_tile.cuh"

namespace kernelserve::trimul {
namespace {

constexpr int kGroups = 2;
constexpr int kWarps = 4 * kGroups;
constexpr int kThreads = (kGroups + 1) * sm90::kWarpgroupSize;

// Operands move in squares of 64, which suits either direction.
constexpr int kSide = 64;
constexpr int kTileRows = kGroups * kSide;
// A warp writes its 16 rows of a square by itself, so the epilogue needs no barrier.
constexpr int kWarpRows = 16;

struct ContractArgs {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap t;
  const Tables* tables;
  int channels;
  int row_tiles;
  int column_tiles;
  int tiles;
  int depth;    // Squares along k.
  int cluster;  // Its blocks take tiles above one another, and share the loads of b.
  int sum_exponent;
};

struct GemmTile {
  int row;
  int column;
  int channel;
  int batch;
};

// Last batch first: that is the one which the first pass left in L2.
template <int kSquares>
__device__ GemmTile LocateTile(const ContractArgs& args, int index) {
  const unsigned position = args.tiles - 1 - index;
  const unsigned strip = position / args.row_tiles;
  const unsigned plane = strip / args.column_tiles;
  return {static_cast<int>(position % args.row_tiles) * kTileRows,
          static_cast<int>(strip % args.column_tiles) * kSquares * kSide,
          static_cast<int>(plane % args.channels), static_cast<int>(plane / args.channels)};
}

template <int kSquares>
struct ContractShared {
  static constexpr int kStages = kSquares > 2 ? 4 : 6;

  // The squares of a, then those of b.
  alignas(1024) std::byte stages[kStages][(kGroups + kSquares) * kBoxBytes];
  std::byte staging[kWarps][2][kWarpRows * sm90::kRowBytes];
  sm90::Ring<kStages> ring;
};

template <int kSquares, bool kIncoming>
__device__ void LoadOperands(const ContractArgs& args, ContractShared<kSquares>& shared) {
  const int rank = static_cast<int>(sm90::ClusterRank());
  sm90::RingCursor<ContractShared<kSquares>::kStages> at;
  for (int index = blockIdx.x; index < args.tiles; index += gridDim.x) {
    const GemmTile tile = LocateTile<kSquares>(args, index);
    for (int k = 0; k < args.depth * kSide; k += kSide, at.Advance()) {
      sm90::Barrier& full = shared.ring.Acquire(at, sizeof(shared.stages[0]));
#pragma unroll
      for (int square = 0; square < kGroups + kSquares; ++square) {
        const uint32_t to = sm90::SharedAddress(shared.stages[at.stage]) + square * kBoxBytes;
        const int edge =
            square < kGroups ? tile.row + square * kSide : tile.column + (square - kGroups) * kSide;
        const int corner[4] = {kIncoming ? edge : k, kIncoming ? k : edge, tile.channel,
                               tile.batch};
        if (square < kGroups || args.cluster == 1) {
          sm90::TmaLoad(to, square < kGroups ? args.a : args.b, corner, full);
        } else if (square % 2 == rank) {
          sm90::TmaLoadMulticast(to, args.b, corner, full, 0b11);
        }
      }
    }
  }
}

template <int kSquares, bool kIncoming>
class ContractConsumer {
  using Shared = ContractShared<kSquares>;
  using Operand = sm90::Operand<kIncoming ? sm90::Major::kMN : sm90::Major::kK>;

 public:
  __device__ ContractConsumer(const ContractArgs& args, Shared& shared, int group)
      : args_(args), shared_(shared), group_(group), warp_(sm90::WarpIndex()) {}

  __device__ void Run() {
    bool holding = false;
    for (int index = blockIdx.x; index < args_.tiles; index += gridDim.x) {
      const GemmTile tile = LocateTile<kSquares>(args_, index);
      if (index + static_cast<int>(gridDim.x) >= args_.tiles) sm90::PdlLaunchDependents();
      const int exponent = ScaleExponent(tile.channel);
      float acc[kSquares * kSide / 2];
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        if (square == 0 || square < args_.depth) Multiply(acc, square == 0);
        if (holding) StoreHeld(square);
      }
      for (int k = kSquares; k < args_.depth; ++k) Multiply(acc, false);
      sm90::MmaWait();
      sm90::KeepInRegisters(acc);
      ReleasePrevious();
      Hold(tile, acc, ldexpf(1, exponent));
      holding = true;
    }
#pragma unroll
    for (int square = 0; square < kSquares; ++square) StoreHeld(square);
    if (sm90::LaneIndex() == 0) sm90::WaitStoresDone();
  }

 private:
  // Each channel's operands have their own scale; the norm that follows needs one for all.
  __device__ int ScaleExponent(int channel) const {
    const Tables& tables = *args_.tables;
    return tables.bound[0][channel] + tables.bound[1][channel] - tables.product_bound +
           kProductExponent - 2 * kOperandExponent - args_.sum_exponent;
  }

  __device__ void Multiply(float (&acc)[kSquares * kSide / 2], bool first) {
    shared_.ring.WaitFull(at_);
    const uint32_t stage = sm90::SharedAddress(shared_.stages[at_.stage]);
    const Operand a(stage + group_ * kBoxBytes, kBoxBytes);
    const Operand b(stage + kGroups * kBoxBytes, kBoxBytes);
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      sm90::Mma<gpu::Half>(acc, a.KStep(step), b.KStep(step), !first || step > 0);
    sm90::MmaCommit();
    if (!first) {
      sm90::MmaWait<1>();
      ReleasePrevious();
    }
    previous_stage_ = at_.stage;
    at_.Advance();
  }

  __device__ void ReleasePrevious() {
    if (sm90::LaneIndex() < args_.cluster)
      shared_.ring.empty[previous_stage_].ArriveAt(sm90::LaneIndex());
  }

  __device__ void Hold(const GemmTile& tile, const float (&acc)[kSquares * kSide / 2],
                       float scale) {
    held_tile_ = tile;
#pragma unroll
    for (int i = 0; i < kSquares * kSide / 4; ++i) {
      // Adding 0 makes every exact zero positive. A negative one is then a value that underflowed.
      held_[i / 4][i % 4] =
          gpu::Pack2<gpu::Half>(fmaf(acc[2 * i], scale, 0), fmaf(acc[2 * i + 1], scale, 0));
    }
  }

  __device__ void StoreHeld(int square) {
    const int lane = sm90::LaneIndex();
    const uint32_t staging = sm90::SharedAddress(shared_.staging[warp_][staging_index_]);
    staging_index_ ^= 1;
    if (lane == 0) sm90::WaitStoresRead<1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      sm90::StoreMatrices(staging + sm90::SwizzledOffset(lane % 16, 2 * step + lane / 16),
                          held_[4 * square + step]);
    }
    sm90::FenceSharedForAsync();
    __syncwarp();
    if (lane == 0) {
      const GemmTile& tile = held_tile_;
      sm90::TmaStore(
          args_.t,
          {tile.column + square * kSide, tile.row + warp_ * kWarpRows, tile.channel, tile.batch},
          staging);
      sm90::CommitStores();
    }
  }

  const ContractArgs& args_;
  Shared& shared_;
  int group_;
  int warp_;
  sm90::RingCursor<Shared::kStages> at_;
  int previous_stage_ = 0;
  int staging_index_ = 0;
  GemmTile held_tile_ = {};
  Fragment held_[4 * kSquares] = {};
};

template <int kSquares, bool kIncoming>
__global__ void __launch_bounds__(kThreads, 1)
    ContractKernel(const __grid_constant__ ContractArgs args) {
  auto& shared = sm90::DynamicShared<ContractShared<kSquares>>();
  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&args.a, &args.b, &args.t}) sm90::PrefetchMap(*map);
    shared.ring.Init(kWarps * args.cluster);
    sm90::FenceBarrierInit();
  }
  sm90::ClusterSync();
  sm90::PdlWait();
  const int group = sm90::WarpgroupIndex();
  if (group == kGroups) {
    sm90::ShrinkRegisters<40>();
    if (IsGroupLeader()) LoadOperands<kSquares, kIncoming>(args, shared);
    __syncwarp();
  } else {
    sm90::GrowRegisters<232>();
    ContractConsumer<kSquares, kIncoming>(args, shared, group).Run();
  }
  // A block must outlive its partner's arrivals at its barriers.
  if (args.cluster > 1) sm90::ClusterSync();
}

// The tile width, in squares, that wastes least. A narrower tile loads more for each product,
// which is counted as half a square.
int ChooseSquares(int columns) {
  const auto cost = [columns](int squares) {
    return CeilDiv(columns, squares * kSide) * (2 * squares + 1);
  };
  return std::min({4, 3, 2}, [&](int a, int b) { return cost(a) < cost(b); });
}

template <int kSquares>
Status LaunchContract(const Context& context, ContractArgs& args, const PairWindow& window) {
  args.row_tiles = CeilDiv(window.rows.size, kTileRows);
  args.column_tiles = CeilDiv(window.columns.size, kSquares * kSide);
  args.tiles = window.batches.size * args.channels * args.row_tiles * args.column_tiles;
  args.cluster = args.row_tiles % 2 == 0 ? 2 : 1;
  const gpu::Grid grid = {
      .blocks = std::min(context.processors / args.cluster * args.cluster, args.tiles),
      .threads = kThreads,
      .shared_bytes = sizeof(ContractShared<kSquares>),
      .cluster = args.cluster,
      .pdl = true};
  return gpu::Launch(
      context.params.incoming ? ContractKernel<kSquares, true> : ContractKernel<kSquares, false>,
      grid, context.stream, args);
}

}  // namespace

Status Contract(const Context& context, const Planes& a, const Planes& b, const Planes& t) {
  ContractArgs args = {};
  KS_ASSIGN_OR_RETURN(args.a, a.Map(kSide, 1, /*padded=*/false));
  KS_ASSIGN_OR_RETURN(args.b, b.Map(kSide, 1, /*padded=*/false));
  KS_ASSIGN_OR_RETURN(args.t, t.Map(kWarpRows, 1, /*padded=*/true));
  args.tables = context.layout.tables(context.packed);
  args.channels = t.channels;
  args.depth = static_cast<int>(CeilDiv(context.params.n, kSide));
  args.sum_exponent = context.sum_exponent();
  switch (ChooseSquares(t.window.columns.size)) {
    case 2:
      return LaunchContract<2>(context, args, t.window);
    case 3:
      return LaunchContract<3>(context, args, t.window);
    default:
      return LaunchContract<4>(context, args, t.window);
  }
}

}  // namespace kernelserve::trimul
