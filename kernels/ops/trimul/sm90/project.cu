// The first pass: LayerNorm of x, the four projections, the gates and the mask.
//
// A persistent block takes tiles of 64 pairs. It has one to three consumer warpgroups, which each
// take their own tiles, and one producer warpgroup (TilePass).
//
//   producer warps  bulk-load rows of x, normalise them, and write the f16 tile z     InputNorm
//   one of those    also loads the packed weights, once or as a stream from L2        WeightRing
//   consumers       read z into registers; then, for each chunk of 128 weight rows,
//                   run the wgmmas, gate the result, and store it transposed by TMA ProjectConsumer
//
//   shared memory   filled when                   free again when
//   z               norm.ready_[consumer]         norm.taken_
//   weight stages   ring.barriers.full[stage]     ring.barriers.empty[stage]
//   staging tile    the consumer's named barrier  staging_free[consumer]
//
// The consumers drift apart, so one's sigmoids overlap another's wgmmas.
#include <numbers>

#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/ops/trimul/sm90/input_norm.cuh"
#include "kernels/ops/trimul/sm90/tile_pass.cuh"

namespace kernelserve::trimul {
namespace {

struct ProjectArgs {
  CUtensorMap sides[2];
  PairInput input;
  Tiling tiling;
  PackedLayout layout;
  Span chunks;
  WeightSource weights;
  uint4* gate;
  FallbackState* to_clear;  // Null in all but a launch's first pass.
};

// Sized to fill shared memory. Up to D=128, the usual weights stay resident, and the products are
// so short that it takes a third group to hide the sigmoids.
template <int kD>
struct ProjectConfig {
  // z is too large for registers, so a lone group multiplies it where it lies.
  static constexpr bool kWide = kD > 384;
  static constexpr int kGroups = kD <= 128 ? 3 : kWide ? 1 : 2;
  using Pass = TilePass<kGroups, kD <= 128 ? 8 : kWide ? 4 : 6, kD == 384 ? 104 : 128>;
  static constexpr int kChunks =
      2 * kMaxH / kSideChannels + CeilDiv(std::max(kD, kMaxH), kChunkRows);

  struct Shared {
    alignas(1024) std::byte staging[kGroups][kBoxBytes];
    Pass::Ring ring;
    sm90::Barrier staging_free[kGroups];
    InputNorm<kD, kGroups, kD <= 256 ? 4 : 3, kWide ? 1 : 3> norm;
    alignas(16) float tables[kChunks * kChunkRows];  // Just input_bias.
  };
};

constexpr int kSideSteps = kSideChannels / 16;

// projection * sigmoid(gate) * mask, from a chunk of halved projections and logits.
// Tables::precise_gates chooses the sigmoid.
template <bool kPrecise>
__device__ void GateChannels(Fragment (&channels)[kSideSteps], const Accumulator& acc,
                             const float* biases, const float (&mask)[2]) {
#pragma unroll
  for (int step = 0; step < kSideSteps; ++step) {
    float values[8];
    float logits[8];
    AddBias(values, acc, biases, step);
    AddBias(logits, acc, biases, kSideSteps + step);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The fast form cannot hold kLeastGate, so its floor is higher.
      const float factor = mask[i / 2 % 2];
      if constexpr (kPrecise) {
        const float odds = sm90::FastExp2(-2 * std::numbers::log2e_v<float> * logits[i]);
        values[i] *= factor * fmaf(sm90::FastReciprocal(1 + odds), 2, 2 * kLeastGate);
      } else {
        values[i] *= fmaf(FastTanh(logits[i]), factor, factor * (1 + 0x1p-22F));
      }
    }
    sm90::PackFragment<gpu::Half>(channels[step], values, 0);
  }
}

__device__ void StoreGate(const ProjectArgs& args, int tile, int chunk, const Accumulator& acc,
                          const float* biases) {
  const int first_step = (chunk - args.layout.gate_chunk()) * kChunkSteps;
  uint4* to =
      args.gate + StoredGateIndex(tile, args.layout.gate_width) + first_step * sm90::kWarpgroupSize;
#pragma unroll
  for (int step = 0; step < kChunkSteps; ++step) {
    Fragment gate;
    GateFragment(gate, acc, biases, step);
    if (16 * (first_step + step) < args.layout.gate_width) {
      to[step * sm90::kWarpgroupSize] = {gate[0], gate[1], gate[2], gate[3]};
    }
  }
}

template <int kD>
class ProjectConsumer {
  using Config = ProjectConfig<kD>;
  using Pass = Config::Pass;

 public:
  __device__ ProjectConsumer(const ProjectArgs& args, Config::Shared& shared, int group)
      : args_(args), shared_(shared), weights_(shared.ring, args.weights), group_(group) {}

  __device__ void Run() {
    sm90::PdlWait();
    Pass::ForEachTile(args_.tiling, group_, weights_,
                      [&](int index, int round) { RunTile(index, round); });
    if (IsGroupLeader()) sm90::WaitStoresDone();
  }

 private:
  __device__ void RunTile(int index, int round) {
    auto& norm = shared_.norm;
    norm.Await(group_, round);
    const float mask[2] = {norm.Mask(0), norm.Mask(1)};
    if constexpr (Config::kWide) {
      RunChunks(index, mask, [&](Accumulator& acc) {
        weights_.template Multiply<kD / 16>(acc, [&](int step, sm90::KMajor weights) {
          const sm90::KMajor z(norm.z() + step / 4 * kBoxBytes);
          sm90::Mma<gpu::Half>(acc, z.KStep(step % 4), weights, step > 0);
        });
      });
      norm.Release();
    } else {
      Fragment z[kD / 16];
      norm.Read(z);
      norm.Release();
      RunChunks(index, mask, [&](Accumulator& acc) { weights_.Multiply(acc, z); });
    }
  }

  template <typename Multiply>
  __device__ void RunChunks(int index, const float (&mask)[2], Multiply multiply) {
    const PairTile tile(args_.tiling, index);
    // The chunks may come in any order, so a group that lags starts wherever the stream is.
    int turn = group_ * args_.weights.lag / (kD / kStageColumns);
    for (int left = args_.chunks.size; left > 0; --left, ++turn) {
      const int chunk =
          args_.chunks.begin + (turn < args_.chunks.size ? turn : turn - args_.chunks.size);
      Accumulator acc;
      multiply(acc);
      const float* biases = shared_.tables + chunk * kChunkRows;
      if (chunk < args_.layout.gate_chunk()) {
        StoreSide(tile, chunk, acc, biases, mask);
      } else {
        StoreGate(args_, index, chunk, acc, biases);
      }
    }
  }

  __device__ void StoreSide(const PairTile& tile, int chunk, const Accumulator& acc,
                            const float* biases, const float (&mask)[2]) {
    const uint32_t staging = sm90::SharedAddress(shared_.staging[group_]);
    // The previous store has had a whole product's time, so none of these waits should block.
    sm90::Barrier& staging_free = shared_.staging_free[group_];
    if (IsGroupLeader()) {
      sm90::WaitStoresRead();
      staging_free.Arrive();
    }
    Fragment channels[kSideSteps];
    if (precise_gates_) [[unlikely]] {
      GateChannels<true>(channels, acc, biases, mask);
    } else {
      GateChannels<false>(channels, acc, biases, mask);
    }
    staging_free.Wait(staging_parity_);
    staging_parity_ ^= 1;
#pragma unroll
    for (int step = 0; step < kSideSteps; ++step) {
      sm90::StoreMatrices<true>(staging + TransposedOffset(step), channels[step]);
    }
    sm90::FenceSharedForAsync();
    SyncGroupLeader(group_, leading_warp_);
    if (IsGroupLeader()) {
      const int side = chunk >= args_.layout.side_chunks() ? 1 : 0;
      const int channel = (chunk - side * args_.layout.side_chunks()) * kSideChannels;
      sm90::TmaStore(args_.sides[side], {tile.column, tile.row, channel, tile.batch}, staging);
      sm90::CommitStores();
    }
  }

  const ProjectArgs& args_;
  Config::Shared& shared_;
  Pass::Weights weights_;
  int group_;
  bool leading_warp_ = sm90::WarpIndex() % 4 == 0;
  bool precise_gates_ = args_.weights.tables->precise_gates;
  uint32_t staging_parity_ = 0;
};

template <int kD>
__global__ void __launch_bounds__(ProjectConfig<kD>::Pass::kThreads, 1)
    ProjectKernel(const __grid_constant__ ProjectArgs args) {
  using Config = ProjectConfig<kD>;
  auto& shared = sm90::DynamicShared<typename Config::Shared>();
  if (threadIdx.x == sm90::kWarpSize) {
    shared.norm.Init();
    for (sm90::Barrier& free : shared.staging_free) free.Init(1);
    for (const CUtensorMap& side : args.sides) sm90::PrefetchMap(side);
    if (args.to_clear != nullptr && blockIdx.x == 0) *args.to_clear = {};
  }
  Config::Pass::Run(
      shared, args.weights,
      [&](int warp, int warps) {
        sm90::PdlWait();
        shared.norm.Produce(args.input, args.tiling, warp, warps);
      },
      [&](int group) { ProjectConsumer<kD>(args, shared, group).Run(); });
}

template <int kD>
Status LaunchProject(const Context& context, ProjectArgs& args) {
  using Config = ProjectConfig<kD>;
  const Span chunks = args.chunks;
  // Evenly spaced groups take turns at z, and x arrives at an even rate.
  const int lag = chunks.size / Config::kGroups * (kD / kStageColumns);
  gpu::Grid grid = Config::Pass::template Plan<typename Config::Shared>(
      context, args.tiling.tiles, context.layout.input_offset(chunks.begin),
      context.layout.input_offset(chunks.begin + chunks.size), lag, args.weights);
  // Only a kernel of this launch is known to leave the packed weights and the workspace alone.
  grid.pdl = args.to_clear == nullptr || context.mask_maxima != nullptr;
  return gpu::Launch(ProjectKernel<kD>, grid, context.stream, args);
}

}  // namespace

Status Project(const Context& context, const PairWindow& window, Span chunks, const Planes& a,
               const Planes& b, bool is_first) {
  ProjectArgs args = {
      .sides = {},
      .input = PairInput(context),
      .tiling = Tiling(context, window),
      .layout = context.layout,
      .chunks = chunks,
      .weights = {},
      .gate = static_cast<uint4*>(context.gate),
      .to_clear = is_first ? context.fallback : nullptr,
  };
  KS_ASSIGN_OR_RETURN(args.sides[0], a.Map(1, kSideChannels, /*padded=*/true));
  KS_ASSIGN_OR_RETURN(args.sides[1], b.Map(1, kSideChannels, /*padded=*/true));
  switch (context.params.d) {
    case 64:
      return LaunchProject<64>(context, args);
    case 128:
      return LaunchProject<128>(context, args);
    case 256:
      return LaunchProject<256>(context, args);
    case 384:
      return LaunchProject<384>(context, args);
    default:
      return LaunchProject<kMaxD>(context, args);
  }
}

}  // namespace kernelserve::trimul
