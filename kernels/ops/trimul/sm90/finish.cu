// The last pass: LayerNorm of t, the output gate, to_out and the residual.
//
// A persistent block takes tiles of 64 pairs. It has two consumer warpgroups, which each take their
// own tiles, and one producer warpgroup (TilePass).
//
//   producer warps  load the packed weights; at D = H = 128 they also normalise x     WeightRing,
//                   again, for the gate                                               InputNorm
//   consumers       load their next tiles of t by TMA, transpose one into fragments,
//                   normalise it, run the wgmmas, gate, and store from registers FinishConsumer
//
//   shared memory   filled when                  free again when
//   t               t_loaded[consumer][slot]     the consumer's named barrier
//   weight stages   ring.barriers.full[stage]    ring.barriers.empty[stage]
//   z               norm.ready_[consumer]        norm.taken_
#include "kernels/ops/trimul/sm90/output_norm.cuh"
#include "kernels/ops/trimul/sm90/output_rows.cuh"
#include "kernels/ops/trimul/sm90/tile_pass.cuh"

namespace kernelserve::trimul {
namespace {

constexpr int kBoxChannels = 64;
// The one width, of both D and H, at which the gate is computed again rather than stored. There,
// reading x costs no more than writing and reading the gate.
constexpr int kRecomputedWidth = kChunkRows;

using GateChunk = Fragment[kChunkSteps];

struct FinishArgs {
  CUtensorMap t;
  PairInput input;
  PairOutput output;
  Tiling tiling;
  PackedLayout layout;
  WeightSource weights;
  const uint4* gate;
  bool gate_after;
  int sum_exponent;
  const float* mask_maxima;
  FallbackState* fallback;
  float least_with_fast_gates;
  std::byte* t_data = nullptr;
  int cached_planes = 0;  // The first planes of t were written last, and this many can be in L2.
};

template <int kChannels, int kOutputRun, bool kRecompute, bool kFetches = false>
struct FinishConfig {
  static constexpr int kH = kChannels;
  static constexpr int kRun = kOutputRun;
  static constexpr bool kRecomputesGate = kRecompute;
  // There is a residual, and it is fetched ahead (see Residual).
  static constexpr bool kFetchesResidual = kFetches;
  static constexpr int kGroups = 2;
  static constexpr int kDepth = kH <= 256 ? 2 : 1;  // Tiles of t in flight for each group.
  // As many as fit beside t, or as the recomputed form needs.
  static constexpr int kStages = kRecompute ? 4 : kH <= 128 ? 9 : kH <= 256 ? 5 : 7;
  using Pass = TilePass<kGroups, kStages, !kRecompute ? 24 : kFetches ? 120 : 152>;

  struct Shared {
    alignas(1024) std::byte t[kGroups][kDepth][kH * sm90::kRowBytes];
    Pass::Ring ring;
    std::conditional_t<kRecompute, InputNorm<kRecomputedWidth, kGroups, 4, 3>, char> norm;
    sm90::Barrier t_loaded[kGroups][kDepth];
    Tables tables;
  };
};

// t was scaled to fit f16, so the norm's eps is scaled by the square of that factor.
__device__ float ScaledEps(const FinishArgs& args) {
  constexpr float kLeast = 1e-30F;  // Keeps an all-zero row from becoming 0/0.
  const int exponent = kProductExponent - args.weights.tables->product_bound - args.sum_exponent -
                       2 * MaskExponent(args.mask_maxima);
  const float eps = args.input.eps;
  return eps > 0 ? fmaxf(ldexpf(eps, 2 * exponent), kLeast) : eps;
}

__device__ void MultiplyFragment(Fragment& values, const Fragment& factors) {
#pragma unroll
  for (int i = 0; i < 4; ++i) asm("mul.f16x2 %0, %0, %1;" : "+r"(values[i]) : "r"(factors[i]));
}

template <typename Config>
class FinishConsumer {
  using Pass = Config::Pass;
  static constexpr int kSteps = Config::kH / 16;

 public:
  __device__ FinishConsumer(const FinishArgs& args, Config::Shared& shared, int group)
      : args_(args), shared_(shared), weights_(shared.ring, args.weights), group_(group) {}

  __device__ void Run() {
    sm90::PdlWait();
    for (int round = 0; round < Config::kDepth; ++round) Request(round);
    eps_ = ScaledEps(args_);
    Pass::ForEachTile(args_.tiling, group_, weights_,
                      [&](int index, int round) { RunTile(index, round); });
  }

 private:
  __device__ void RunTile(int index, int round) {
    const PairTile tile(args_.tiling, index);
    GateChunk gate;
    if constexpr (Config::kRecomputesGate) {
      ComputeGate(gate, round);
    } else {
      LoadGate(gate, index, 0);
    }
    using Added = Residual<Config::kRun>;
    Added residual;
    const auto fetch = [&](int chunk, int first_half, int end_half) {
      if constexpr (Config::kFetchesResidual) {
        residual.Fetch(tile, chunk, args_.input.x, args_.output.d, first_half, end_half);
      }
    };
    fetch(0, 0, Added::kEarlyHalves);
    Fragment t[kSteps];
    Receive(t, round);
    Request(round + Config::kDepth);
    Discard(tile, index);
    if (!args_.gate_after) ApplyGate(t, gate, index);

    const int chunks = Config::kRecomputesGate ? 1 : args_.layout.output_chunks();
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (args_.gate_after && chunk > 0) LoadGate(gate, index, chunk);
      if (chunk > 0) fetch(chunk, 0, Added::kEarlyHalves);
      Accumulator acc;
      weights_.Multiply(acc, t);
      AddOutputBias(acc, chunk);
      fetch(chunk, Added::kEarlyHalves, 2);
      if (args_.gate_after) ApplyGate(acc, gate);
      if constexpr (Config::kFetchesResidual) {
        residual.AddTo(acc);
      } else if (args_.output.residual) {
        AddResidual<Config::kRun>(acc, tile, chunk, args_.input, args_.output.d);
      }
      StoreChunk<Config::kRun>(acc, tile, chunk, args_.output);
    }
  }

  __device__ void Request(int round) {
    const int index = Pass::TileIndex(group_, round);
    if (!IsGroupLeader() || index >= args_.tiling.tiles) return;
    const PairTile tile(args_.tiling, index);
    const uint32_t buffer = sm90::SharedAddress(shared_.t[group_][round % Config::kDepth]);
    sm90::Barrier& loaded = shared_.t_loaded[group_][round % Config::kDepth];
    loaded.ArriveExpecting(sizeof(shared_.t[0][0]));
#pragma unroll
    for (int channel = 0; channel < Config::kH; channel += kBoxChannels) {
      sm90::TmaLoad(buffer + channel * sm90::kRowBytes, args_.t,
                    {tile.column, tile.row, channel, tile.batch}, loaded,
                    sm90::L2Hint::kEvictFirst);
    }
    if constexpr (!Config::kRecomputesGate) {
      const int width = args_.layout.gate_width;
      sm90::BulkPrefetch(args_.gate + StoredGateIndex(index, width), kTilePairs * width * 2);
    }
  }

  __device__ void Receive(Fragment (&t)[kSteps], int round) {
    const auto at = sm90::RingCursor<Config::kDepth>::At(round);
    shared_.t_loaded[group_][at.stage].Wait(at.parity);
    const uint32_t buffer = sm90::SharedAddress(shared_.t[group_][at.stage]);
    const NormLimits limits = {
        eps_, shared_.tables.precise_gates ? kLeastDeviation : args_.least_with_fast_gates};
    NormalizeSums(t, buffer, shared_.tables.norm_weight, shared_.tables.norm_bias, limits,
                  args_.fallback);
    // A barrier alone would let the next load overtake reads that queue behind global accesses.
    sm90::FenceSharedForAsync();
    SyncGroup(group_);
  }

  // Nothing reads a tile of t again, so L2 need not write what it still holds of it to memory.
  __device__ void Discard(const PairTile& tile, int index) const {
    const int64_t plane_tiles = args_.tiling.window.rows.size * args_.tiling.window.tiles_per_row();
    const int first_plane = tile.batch * Config::kH;
    const int channels = min(args_.cached_planes - first_plane, Config::kH);
#pragma unroll 1
    for (int channel = threadIdx.x % sm90::kWarpgroupSize; channel < channels;
         channel += sm90::kWarpgroupSize) {
      const int64_t line = (first_plane + channel - tile.batch) * plane_tiles + index;
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(args_.t_data + line * sm90::kRowBytes)
                   : "memory");
    }
  }

  __device__ void ComputeGate(GateChunk& gate, int round) {
    Fragment z[kRecomputedWidth / 16];
    shared_.norm.Await(group_, round);
    shared_.norm.Read(z);
    shared_.norm.Release();
    Accumulator acc;
    weights_.Multiply(acc, z);
    const float* biases =
        shared_.tables.input_bias + 2 * kRecomputedWidth / kSideChannels * kChunkRows;
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      GateFragment(gate[step], acc, biases, step);
    }
  }

  __device__ void LoadGate(GateChunk& gate, int index, int chunk) {
    const int width = args_.layout.gate_width;
    const uint4* from =
        args_.gate + StoredGateIndex(index, width) + chunk * kChunkSteps * sm90::kWarpgroupSize;
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      // A gate of 64 is half a chunk; the other half then repeats it, and is not used.
      const int stored = width < kChunkRows ? step % (kChunkSteps / 2) : step;
      LoadStreaming(gate[step], from + stored * sm90::kWarpgroupSize);
    }
  }

  // Before the projection. `gate` holds the first chunk.
  __device__ void ApplyGate(Fragment (&t)[kSteps], GateChunk& gate, int index) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step > 0 && step % kChunkSteps == 0) LoadGate(gate, index, step / kChunkSteps);
      MultiplyFragment(t[step], gate[step % kChunkSteps]);
    }
  }

  // After the projection.
  __device__ static void ApplyGate(Accumulator& acc, const GateChunk& gate) {
#pragma unroll
    for (int i = 0; i < 4 * kChunkSteps; ++i) {
      const float2 factors = gpu::Unpack2<gpu::Half>(gate[i / 4][i % 4]);
      acc[2 * i] *= factors.x;
      acc[2 * i + 1] *= factors.y;
    }
  }

  __device__ void AddOutputBias(Accumulator& acc, int chunk) const {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      float sums[8];
      AddBias(sums, acc, shared_.tables.output_bias + chunk * kChunkRows, step);
#pragma unroll
      for (int i = 0; i < 8; ++i) acc[8 * step + i] = sums[i];
    }
  }

  const FinishArgs& args_;
  Config::Shared& shared_;
  Pass::Weights weights_;
  int group_;
  float eps_ = 0;
};

template <typename Config>
__global__ void __launch_bounds__(Config::Pass::kThreads, 1)
    FinishKernel(const __grid_constant__ FinishArgs args) {
  auto& shared = sm90::DynamicShared<typename Config::Shared>();
  if (threadIdx.x == sm90::kWarpSize) {
    sm90::PrefetchMap(args.t);
    if constexpr (Config::kRecomputesGate) shared.norm.Init();
    for (auto& of_group : shared.t_loaded) {
      for (sm90::Barrier& loaded : of_group) loaded.Init(1);
    }
  }
  // No pass writes x, so this can run ahead while the middle pass drains.
  const auto normalize = [&](int warp, int warps) {
    if constexpr (Config::kRecomputesGate)
      shared.norm.Produce(args.input, args.tiling, warp, warps);
  };
  Config::Pass::Run(shared, args.weights, normalize,
                    [&](int group) { FinishConsumer<Config>(args, shared, group).Run(); });
}

template <typename Config>
Status LaunchFinish(const Context& context, FinishArgs& args) {
  // The gate's chunk is the last of the input matrix, so it directly precedes to_out.
  const PackedLayout& layout = context.layout;
  const int begin =
      Config::kRecomputesGate ? layout.input_offset(layout.gate_chunk()) : layout.output_offset(0);
  gpu::Grid grid = Config::Pass::template Plan<typename Config::Shared>(
      context, args.tiling.tiles, begin, layout.tables_offset(), /*lag=*/0, args.weights);
  grid.pdl = true;
  return gpu::Launch(FinishKernel<Config>, grid, context.stream, args);
}

template <int kRun>
Status LaunchForRun(const Context& context, FinishArgs& args) {
  const Params& params = context.params;
  // Only a Pairformer's dtypes and widths have kernels of their own for this.
  if (params.residual && params.dtype == params.out_dtype && params.dtype != DType::kF16) {
    if (!context.stores_gate)
      return LaunchFinish<FinishConfig<kRecomputedWidth, kRun, true, true>>(context, args);
    if (params.h == 64) return LaunchFinish<FinishConfig<64, kRun, false, true>>(context, args);
    if (params.h == 256) return LaunchFinish<FinishConfig<256, kRun, false, true>>(context, args);
  }
  if (!context.stores_gate)
    return LaunchFinish<FinishConfig<kRecomputedWidth, kRun, true>>(context, args);
  switch (context.params.h) {
    case 64:
      return LaunchFinish<FinishConfig<64, kRun, false>>(context, args);
    case 128:
      return LaunchFinish<FinishConfig<128, kRun, false>>(context, args);
    case 256:
      return LaunchFinish<FinishConfig<256, kRun, false>>(context, args);
    default:
      return LaunchFinish<FinishConfig<kMaxH, kRun, false>>(context, args);
  }
}

// The scaled t of open gates and unrelated pairs has a deviation of about 2^11 / (D·sqrt(N)). At
// 2^-11 of that, the fast sigmoid's error would start to show.
float LeastWithFastGates(const Params& params) {
  const double least = 1 / (static_cast<double>(params.d) * std::sqrt(params.n));
  return std::max(kLeastDeviation, static_cast<float>(least));
}

}  // namespace

bool CanRecomputeGate(const Params& params) {
  return params.d == kRecomputedWidth && params.h == kRecomputedWidth;
}

Status Finish(const Context& context, const Planes& t) {
  const Params& params = context.params;
  FinishArgs args = {.t = {},
                     .input = PairInput(context),
                     .output = {context.out, params.out_dtype, context.layout.d, params.residual},
                     .tiling = Tiling(context, t.window),
                     .layout = context.layout,
                     .weights = {},
                     .gate = static_cast<const uint4*>(context.gate),
                     .gate_after = params.gate_after,
                     .sum_exponent = context.sum_exponent(),
                     .mask_maxima = context.mask_maxima,
                     .fallback = context.fallback,
                     .least_with_fast_gates = LeastWithFastGates(params)};
  args.input.mask = args.input.mask_maxima = nullptr;            // The output is not masked.
  if (params.residual) args.input.hint = sm90::L2Hint::kNormal;  // x is read once more.
  args.t_data = static_cast<std::byte*>(t.data);
  const PairWindow plane = {{0, 1}, t.window.rows, t.window.columns};
  args.cached_planes = static_cast<int>(CeilDiv(context.cache_bytes, plane.Bytes(1)));
  KS_ASSIGN_OR_RETURN(args.t, t.Map(1, kBoxChannels, /*padded=*/true));
  return params.out_dtype == DType::kF32 ? LaunchForRun<4>(context, args)
                                         : LaunchForRun<8>(context, args);
}

}  // namespace kernelserve::trimul
