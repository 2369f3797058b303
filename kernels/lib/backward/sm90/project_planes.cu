// Two gated projections, written as planes. Even blocks take one and odd blocks the other. Each
// warpgroup loads, multiplies and stores its own tiles.
#include "kernels/lib/backward/sm90/pair_tile.cuh"

namespace kernelserve::backward::hopper {
namespace {

constexpr int kProjectGroups = 3;

struct ProjectMaps {
  PairMaps pairs[2];
  CUtensorMap planes[2], standard;
  const PairNote* notes;
  int tiles;
};

struct ProjectStorage {
  SharedPair pair;
  uint8_t standard[kProjectGroups][2][kTileBytes];
  uint8_t out[kProjectGroups][kTileBytes];
  sm90::Barrier full[kProjectGroups][2];
  sm90::Barrier pair_loaded;
};

__global__ void __launch_bounds__(kProjectGroups* sm90::kWarpgroupSize, 1)
    ProjectToPlanes(const __grid_constant__ ProjectMaps args) {
  auto& shared = sm90::DynamicShared<ProjectStorage>();
  const int side = blockIdx.x % 2;
  const int group = sm90::WarpgroupIndex();
  const bool leads = threadIdx.x % sm90::kWarpgroupSize == 0;
  if (leads) {
    for (sm90::Barrier& full : shared.full[group]) full.Init(1);
    if (group == 0) shared.pair_loaded.Init(1);
    sm90::FenceBarrierInit();
  }
  __syncthreads();
  sm90::PdlWait();
  const auto load = [&](int tile, int stage) {
    if (!leads || tile >= args.tiles) return;
    shared.full[group][stage].ArriveExpecting(kTileBytes);
    PairTile<false>(shared.standard[group][stage])
        .Load(args.standard, tile, shared.full[group][stage]);
  };
  const int stride = gridDim.x / 2 * kProjectGroups;
  const int first = blockIdx.x / 2 * kProjectGroups + group;
  if (threadIdx.x == 0) shared.pair.Load(args.pairs[side], shared.pair_loaded);
  load(first, 0);
  load(first + stride, 1);
  shared.pair_loaded.Wait(0);

  const PairTile<true> out(shared.out[group]);
  sm90::RingCursor<2> at;
  for (int tile = first; tile < args.tiles; tile += stride, at.Advance()) {
    const PairNote* notes = args.notes + tile * kTilePairs;
    const float masks[] = {notes[PairInTile(0)].mask, notes[PairInTile(1)].mask};
    const PairTile<false> standard(shared.standard[group][at.stage]);
    shared.full[group][at.stage].Wait(at.parity);
    SharedPair::Chunk chunks[SharedPair::kChunks];
    shared.pair.IssueForward(chunks, standard, standard);
    if (leads) sm90::WaitStoresRead();
    sm90::NamedSync(1 + group, sm90::kWarpgroupSize);
    shared.pair.ForEachStep(
        chunks, [](int) {},
        [&](int step, float (&values)[8], const float (&logits)[8]) {
#pragma unroll
          for (int i = 0; i < 8; ++i) values[i] *= FastSigmoid(logits[i]) * masks[RowOf(i)];
          out.Set(step, values);
        });
    sm90::FenceSharedForAsync();
    sm90::NamedSync(1 + group, sm90::kWarpgroupSize);
    if (leads) out.Store(args.planes[side], tile);
    load(tile + 2 * stride, at.stage);
    __syncwarp();
  }
  sm90::PdlLaunchDependents();
  if (leads) sm90::WaitStoresDone();
}

}  // namespace

Status ProjectPlanes(const ProjectArgs& args, Stream* stream) {
  ProjectMaps maps = {.notes = args.notes,
                      .tiles = static_cast<int>(CeilDiv(args.standard.rows(), kTilePairs))};
  KS_ASSIGN_OR_RETURN(maps.standard, PairTile<false>::Map(args.standard));
  for (int side = 0; side < 2; ++side) {
    KS_ASSIGN_OR_RETURN(maps.pairs[side], PairMaps::Of(args.pairs[side]));
    KS_ASSIGN_OR_RETURN(maps.planes[side], PairTile<true>::Map(args.planes[side]));
  }
  // A few tiles for each warpgroup make it worth loading the weights.
  const int64_t each =
      std::min<int64_t>(CeilDiv(maps.tiles, 3 * kProjectGroups), args.processors / 2);
  return gpu::Launch(ProjectToPlanes,
                     {.blocks = 2 * each,
                      .threads = kProjectGroups * sm90::kWarpgroupSize,
                      .shared_bytes = sizeof(ProjectStorage),
                      .pdl = true},
                     stream, maps);
}

}  // namespace kernelserve::backward::hopper
