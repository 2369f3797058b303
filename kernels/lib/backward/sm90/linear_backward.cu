// All the gradients of a LinearPair in one pass over memory. The value and the logit are computed
// again, and their gradients never leave the processor.
//
// A block is persistent, and takes a tile of 64 pairs at a time. Warpgroups 0 and 1 each keep one
// weight's gradient in their registers, and a thread of the first loads and stores through TMA.
// Warpgroup 2 makes the gradients of the value and the logit, and takes them back to x.
//
//   a stage's barrier  ends when
//   full               its tiles have landed
//   ready              the gradients of the value and the logit are in shared memory
//   summed             those have been added to the weights' gradients
//   finished           warpgroup 2 needs the stage no more
#include "kernels/lib/backward/sm90/pair_tile.cuh"
#include "kernels/lib/gpu/pack.cuh"

namespace kernelserve::backward::hopper {
namespace {

constexpr int kLinearThreads = 3 * sm90::kWarpgroupSize;
constexpr int kLinearStages = 3;
constexpr int kRowValues = kWidth / 2;  // A thread's, of its two pairs.
constexpr int kRuns = kRowValues / gpu::kPack;
constexpr int kExtraRows = 16;

struct LinearArgs {
  PairMaps pair;
  CUtensorMap standard, gradient, other, extra_weights;
  const PairNote* notes;
  const uint16_t* d_extra;
  int extra_rows, pairs, tiles;
  float eps;
  uint4* d_standard;  // [tile,run,thread]
  bool adds;
  TensorRef dx;
  const void* residual;
  float* d_weights;
  float* d_biases;
};

struct LinearStorage {
  // The value's gradient takes the place of the one that was given.
  struct Stage {
    uint8_t standard[kTileBytes], gradient[kTileBytes], other[kTileBytes];
  };

  SharedPair pair;
  Stage stages[kLinearStages];
  uint8_t spare[kTileBytes];  // The logit's gradient if `other` is taken, or the extra weights.
  uint32_t ones[8][sm90::kRowBytes / 4];  // Even rows have them in step 0, and odd rows in step 1.
  sm90::Barrier full[kLinearStages], ready[kLinearStages], summed[kLinearStages],
      finished[kLinearStages];
  sm90::Barrier pair_loaded;
};

using Cursor = sm90::RingCursor<kLinearStages>;

template <Between kBetween>
struct StageTiles {
  static constexpr bool kIsGated = kBetween != Between::kNothing;
  static constexpr bool kNormalizes = kBetween == Between::kOutputGate;
  static constexpr bool kLoadsOther = !kIsGated || kNormalizes;
  static constexpr bool kStoresOther = kBetween == Between::kSwiglu || kNormalizes;
  using Gradient = PairTile<kBetween == Between::kPlanes>;
  using Other = PairTile<kNormalizes>;

  __device__ StageTiles(const LinearStorage& shared, int stage)
      : standard(shared.stages[stage].standard),
        gradient(shared.stages[stage].gradient),
        other(shared.stages[stage].other),
        d_logit(kStoresOther ? shared.spare : shared.stages[stage].other),
        value_input(kNormalizes ? shared.stages[stage].other : shared.stages[stage].standard) {}

  PairTile<false> standard;
  Gradient gradient;
  Other other;
  PairTile<false> d_logit;
  Other value_input;
};

// Warpgroups 0 and 1.
template <Between kBetween, int kMatrix>
class WeightGradient {
 public:
  __device__ WeightGradient(const LinearArgs& args, LinearStorage& shared)
      : args_(args), shared_(shared) {}

  __device__ void Run() {
    const bool moves = kMatrix == 0 && sm90::WarpIndex() == 0;
    if (moves && sm90::ElectOne()) Start();
    Cursor at;
    for (int tile = blockIdx.x; tile < args_.tiles; tile += gridDim.x, at.Advance()) {
      __syncwarp();
      shared_.full[at.stage].Wait(at.parity);
      if constexpr (Tiles::kIsGated) shared_.ready[at.stage].Wait(at.parity);
      const Tiles tiles(shared_, at.stage);
      if constexpr (kMatrix == 0) {
        Add(tiles.gradient, tiles.value_input);
      } else {
        Add(tiles.d_logit, tiles.standard);
      }
      if (sm90::LaneIndex() == 0) shared_.summed[at.stage].Arrive();
      if (!moves) continue;
      shared_.finished[at.stage].Wait(at.parity);
      shared_.summed[at.stage].Wait(at.parity);
      if (sm90::ElectOne()) {
        if constexpr (Tiles::kStoresOther) tiles.other.Store(args_.other, tile);
        Load(tile + kLinearStages * gridDim.x, at.stage);
      }
    }
    sm90::PdlLaunchDependents();
    Store();
    if (moves) sm90::WaitStoresDone();
  }

 private:
  using Tiles = StageTiles<kBetween>;

  __device__ void Start() {
    if constexpr (!Tiles::kIsGated) {
      shared_.pair_loaded.ArriveExpecting(kExtraRows * kWidth * 2);
      PairTile<false>(shared_.spare).Load(args_.extra_weights, 0, shared_.pair_loaded);
    }
    shared_.pair.Load(args_.pair, shared_.pair_loaded);
    for (int stage = 0; stage < kLinearStages; ++stage) Load(blockIdx.x + stage * gridDim.x, stage);
  }

  __device__ void Load(int tile, int stage) {
    if (tile >= args_.tiles) return;
    const Tiles tiles(shared_, stage);
    sm90::Barrier& full = shared_.full[stage];
    if constexpr (Tiles::kStoresOther) sm90::WaitStoresRead();
    full.ArriveExpecting((Tiles::kLoadsOther ? 3 : 2) * kTileBytes);
    tiles.standard.Load(args_.standard, tile, full);
    tiles.gradient.Load(args_.gradient, tile, full);
    if constexpr (Tiles::kLoadsOther) tiles.other.Load(args_.other, tile, full);
  }

  template <typename Gradient, typename Input>
  __device__ void Add(Gradient gradient, Input input) {
    const sm90::KMajor ones(sm90::SharedAddress(shared_.ones));
    Keep();
    sm90::MmaFence();
#pragma unroll
    for (int i = 0; i < 2 * kTilePairs / 16; ++i) {
      const auto factor = gradient.OverPairs(i / 2, i % 2);
      sm90::Mma<BFloat16>(d_weight_[i % 2], factor, input.OverPairs(i / 2), true);
      sm90::Mma<BFloat16>(d_bias_, factor, ones.KStep(i % 2), true);
    }
    sm90::MmaCommit();
    sm90::MmaWait();
    Keep();
  }

  __device__ void Keep() {
    sm90::KeepInRegisters(d_weight_[0]);
    sm90::KeepInRegisters(d_weight_[1]);
    sm90::KeepInRegisters(d_bias_);
  }

  __device__ void Store() const {
    const int first = (2 * blockIdx.x + kMatrix) * kWidth + PairInTile(0);
    float2* to = reinterpret_cast<float2*>(args_.d_weights + first * kWidth) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * kRowValues; i += 2) {
      const float* from = &d_weight_[i / kRowValues][i % kRowValues];
      const int row = i / kRowValues * 64 + 8 * RowOf(i);
      to[row * kWidth / 2 + i % kRowValues / 4 * 4] = {from[0], from[1]};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (threadIdx.x % 4 == 0) args_.d_biases[first + i % 2 * 64 + 8 * RowOf(i)] = d_bias_[i];
    }
  }

  const LinearArgs& args_;
  LinearStorage& shared_;
  float d_weight_[2][kRowValues] = {};
  float d_bias_[4] = {};  // Even columns are the first half's, and odd ones the second's.
};

// Warpgroup 2.
template <Between kBetween>
class InputGradient {
 public:
  __device__ InputGradient(const LinearArgs& args, LinearStorage& shared)
      : args_(args), shared_(shared) {}

  __device__ void Run() {
    Notes next = FetchNotes(blockIdx.x);
    shared_.pair_loaded.Wait(0);
    // A fresh barrier passes this.
    Cursor before = {kLinearStages - 1, 1};
    for (int tile = blockIdx.x; tile < args_.tiles; tile += gridDim.x) {
      notes_ = next;
      next = FetchNotes(min(tile + static_cast<int>(gridDim.x), args_.tiles - 1));
      Prefetch(tile);
      const Tiles tiles(shared_, at_.stage);
      shared_.full[at_.stage].Wait(at_.parity);
      if constexpr (Tiles::kNormalizes) StandardizeOther(tiles);
      if constexpr (Tiles::kIsGated) GateGradients(tiles, before);
      Finish(tiles, tile);
      __syncwarp();
      if (sm90::LaneIndex() == 0) shared_.finished[at_.stage].Arrive();
      before = at_;
      at_.Advance();
    }
  }

 private:
  using Tiles = StageTiles<kBetween>;
  using Row = float[kRowValues];

  struct Notes {
    PairNote of[2];
    uint16_t d_extra[2][2];
  };

  __device__ static int Thread() { return threadIdx.x % sm90::kWarpgroupSize; }

  // The element of an accumulator that is the i-th of a run of channels.
  __device__ static constexpr int InRun(int run, int i) {
    return run / 2 * 16 + i / 2 * 4 + run % 2 * 2 + i % 2;
  }
  __device__ int64_t RunInX(int run) const {
    return int64_t{max(notes_.of[run % 2].source, 0)} * kWidth + run / 2 * 32 +
           threadIdx.x % 4 * gpu::kPack;
  }
  __device__ uint4* RunsOf(int tile) const {
    return args_.d_standard + int64_t{tile} * kRuns * sm90::kWarpgroupSize;
  }

  __device__ Notes FetchNotes(int tile) const {
    Notes notes = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = tile * kTilePairs + PairInTile(half);
      notes.of[half] = args_.notes[pair];
#pragma unroll
      for (int i = 0; i < 2 && !Tiles::kIsGated; ++i) {
        const int row = attention::fmha::ThreadColumn() + i;
        if (row < args_.extra_rows && pair < args_.pairs) {
          notes.d_extra[half][i] = args_.d_extra[int64_t{row} * args_.pairs + pair];
        }
      }
    }
    return notes;
  }

  // What Finish reads without TMA.
  __device__ void Prefetch(int tile) const {
    if (args_.adds) sm90::PrefetchLine(RunsOf(tile) + Thread() * 8);
    const int source = threadIdx.x % 2 == 0 ? notes_.of[0].source : notes_.of[1].source;
    if (args_.residual == nullptr || source < 0) return;
    const bool wide = args_.dx.dtype == DType::kF32;
    const auto* line = static_cast<const std::byte*>(args_.residual) +
                       int64_t{source} * kWidth * (wide ? 4 : 2) + threadIdx.x / 2 % 2 * 128;
    sm90::PrefetchLine(line);
    if (wide) sm90::PrefetchLine(line + 256);
  }

  __device__ static void Publish() {
    sm90::FenceSharedForAsync();
    sm90::NamedSync(1, sm90::kWarpgroupSize);
  }

  __device__ void StandardizeOther(const Tiles& tiles) {
    float values[kFeatureSteps][8];
    float sums[2][2] = {};
#pragma unroll
    for (int step = 0; step < kFeatureSteps; ++step) {
      tiles.other.Get(values[step], step);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[RowOf(i)][i % 2] += values[step][i];
    }
    const float means[] = {Mean(sums[0]), Mean(sums[1])};
    float squares[2][2] = {};
#pragma unroll
    for (int i = 0; i < kRowValues; ++i) {
      float& value = values[i / 8][i % 8];
      value -= means[RowOf(i)];
      squares[RowOf(i)][i % 2] += value * value;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float rstd = rsqrtf(Mean(squares[half]) + args_.eps);
      other_rstd_[half] = notes_.of[half].source < 0 ? 0 : rstd;
    }
#pragma unroll
    for (int step = 0; step < kFeatureSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[step][i] *= other_rstd_[RowOf(i)];
      tiles.other.Set(step, values[step]);
    }
    Publish();
  }

  __device__ static float Mean(const float (&sums)[2]) {
    return attention::fmha::QuadSum(sums[0] + sums[1]) * (1.0F / kWidth);
  }

  __device__ void GateGradients(const Tiles& tiles, Cursor before) {
    SharedPair::Chunk chunks[SharedPair::kChunks];
    shared_.pair.IssueForward(chunks, tiles.value_input, tiles.standard);
    if constexpr (Tiles::kStoresOther)
      shared_.summed[before.stage].Wait(before.parity);  // For `spare`.
    uint32_t given[SharedPair::kChunkSteps][4];
    const auto fetch = [&](int first) {
#pragma unroll
      for (int i = 0; i < SharedPair::kChunkSteps; ++i) tiles.gradient.Fetch(given[i], first + i);
    };
    shared_.pair.ForEachStep(chunks, fetch, [&](int step, float (&values)[8], float (&logits)[8]) {
      float d[8];
      Tiles::Gradient::Unpack(d, given[step % SharedPair::kChunkSteps]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sigmoid = FastSigmoid(logits[i]);
        float gate = Tiles::kNormalizes ? sigmoid : sigmoid * notes_.of[RowOf(i)].mask;
        const float term = d[i] * values[i] * gate;
        if constexpr (kBetween == Between::kSwiglu) {
          gate *= logits[i];
          values[i] *= gate;
          logits[i] = term * (1 + fmaf(-logits[i], sigmoid, logits[i]));
        } else {
          logits[i] = fmaf(-term, sigmoid, term);
        }
        d[i] *= gate;
      }
      tiles.gradient.Set(step, d);
      tiles.d_logit.Set(step, logits);
      if constexpr (kBetween == Between::kSwiglu) tiles.other.Set(step, values);
    });
    Publish();
  }

  // From the gradient of a standardised tile to that of its source.
  template <typename Tile>
  __device__ static void NormBackward(Row& d, Tile standard, float first_rstd, float second_rstd) {
    float sums[2][2] = {};
    float products[2][2] = {};
    float values[8];
#pragma unroll
    for (int i = 0; i < kRowValues; ++i) {
      if (i % 8 == 0) standard.Get(values, i / 8);
      sums[RowOf(i)][i % 2] += d[i];
      products[RowOf(i)][i % 2] += d[i] * values[i % 8];
    }
    const float rstds[] = {first_rstd, second_rstd};
    const float means[] = {-Mean(sums[0]) * rstds[0], -Mean(sums[1]) * rstds[1]};
    const float slopes[] = {-Mean(products[0]) * rstds[0], -Mean(products[1]) * rstds[1]};
#pragma unroll
    for (int i = 0; i < kRowValues; ++i) {
      if (i % 8 == 0) standard.Get(values, i / 8);
      d[i] = fmaf(d[i], rstds[RowOf(i)], fmaf(values[i % 8], slopes[RowOf(i)], means[RowOf(i)]));
    }
  }

  // The weights' products go second, so that they run beside this warpgroup's other work.
  __device__ void WaitAndLetSum(Row& d) {
    sm90::MmaCommit();
    sm90::MmaWait();
    sm90::KeepInRegisters(d);
    if (Tiles::kIsGated && sm90::ElectOne()) shared_.ready[at_.stage].Arrive();
    __syncwarp();
  }

  __device__ void Finish(const Tiles& tiles, int tile) {
    Row d;
    if constexpr (Tiles::kNormalizes) {
      Row d_other;
      sm90::MmaFence();
      shared_.pair.IssueBackward(d_other, 0, tiles.gradient, false);
      shared_.pair.IssueBackward(d, 1, tiles.d_logit, false);
      WaitAndLetSum(d);
      sm90::KeepInRegisters(d_other);
      StoreSoFar(d, tile);
      NormBackward(d_other, tiles.other, other_rstd_[0], other_rstd_[1]);
      shared_.summed[at_.stage].Wait(at_.parity);
#pragma unroll
      for (int step = 0; step < kFeatureSteps; ++step) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = d_other[8 * step + i];
        tiles.other.Set(step, values);
      }
      sm90::FenceSharedForAsync();
    } else {
      const auto extra = [&](int half) {
        return notes_.d_extra[half][0] | uint32_t{notes_.d_extra[half][1]} << 16;
      };
      uint32_t d_extra[] = {extra(0), extra(1), 0, 0};
      uint4 so_far[kRuns] = {};
      if (args_.adds) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          so_far[run] = __ldcs(RunsOf(tile) + run * sm90::kWarpgroupSize + Thread());
        }
      }
      if constexpr (!Tiles::kIsGated) sm90::KeepInRegisters(d_extra);
      sm90::MmaFence();
      shared_.pair.IssueBackward(d, 0, tiles.gradient, false);
      shared_.pair.IssueBackward(d, 1, tiles.d_logit, true);
      if constexpr (!Tiles::kIsGated) {
        sm90::Mma<BFloat16>(
            d, d_extra,
            sm90::MNMajor(sm90::SharedAddress(shared_.spare), kExtraRows * sm90::kRowBytes), true);
      }
      WaitAndLetSum(d);
      if constexpr (!Tiles::kIsGated) sm90::KeepInRegisters(d_extra);
#pragma unroll
      for (int i = 0; i < kRowValues; i += 2) {
        const uint4& run = so_far[i / 8];
        const uint32_t words[] = {run.x, run.y, run.z, run.w};
        const float2 pair = gpu::Unpack2<BFloat16>(words[i % 8 / 2]);
        d[i] += pair.x;
        d[i + 1] += pair.y;
      }
      if (args_.dx.data == nullptr) {
        StoreSoFar(d, tile);
      } else if (args_.dx.dtype == DType::kF32) {
        StoreDx<DType::kF32>(d, tiles);
      } else {
        StoreDx<DType::kBF16>(d, tiles);
      }
    }
  }

  __device__ void StoreSoFar(const Row& d, int tile) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t words[4];
      sm90::PackFragment<BFloat16>(words, d, run);
      RunsOf(tile)[run * sm90::kWarpgroupSize + Thread()] = {words[0], words[1], words[2],
                                                             words[3]};
    }
  }

  template <DType kDType>
  __device__ void StoreDx(Row& d, const Tiles& tiles) const {
    gpu::PackBits added[kRuns] = {};
    const auto fetch = [&](int first, int step) {
      if (args_.residual == nullptr) return;
#pragma unroll
      for (int run = first; run < kRuns; run += step) {
        added[run] = gpu::FetchWholePack(args_.residual, kDType, RunInX(run));
      }
    };
    // In f32 there are registers for only one pair's residual beside the norm.
    fetch(0, kDType == DType::kF32 ? 2 : 1);
    NormBackward(d, tiles.standard, notes_.of[0].rstd, notes_.of[1].rstd);
    if (kDType == DType::kF32) fetch(1, 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (notes_.of[half].source < 0) continue;
#pragma unroll
      for (int run = half; run < kRuns; run += 2) {
        gpu::Pack pack = gpu::DecodePack(added[run], kDType);
#pragma unroll
        for (int i = 0; i < gpu::kPack; ++i) pack.values[i] += d[InRun(run, i)];
        gpu::StoreWholePack(args_.dx.data, kDType, RunInX(run), pack);
      }
    }
  }

  const LinearArgs& args_;
  LinearStorage& shared_;
  Cursor at_;
  Notes notes_;
  float other_rstd_[2];
};

template <Between kBetween>
__global__ void __launch_bounds__(kLinearThreads, 1)
    LinearPairBackward(const __grid_constant__ LinearArgs args) {
  static_assert(sizeof(LinearStorage) <= sm90::kMaxSharedBytes);
  constexpr int kWarps = sm90::kWarpgroupSize / sm90::kWarpSize;
  auto& shared = sm90::DynamicShared<LinearStorage>();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kLinearStages; ++stage) {
      shared.full[stage].Init(1);
      shared.ready[stage].Init(kWarps);
      shared.summed[stage].Init(2 * kWarps);
      shared.finished[stage].Init(kWarps);
    }
    shared.pair_loaded.Init(StageTiles<kBetween>::kIsGated ? 1 : 2);
    sm90::FenceBarrierInit();
  }
  if (const int row = threadIdx.x / 32; row < 8) {
    const int step = (sm90::LaneIndex() / 4 ^ row) / 2;
    shared.ones[row][sm90::LaneIndex()] = step == row % 2 ? gpu::Pack2<BFloat16>(1, 1) : 0;
  }
  sm90::FenceSharedForAsync();
  __syncthreads();
  sm90::PdlWait();
  if (const int group = sm90::WarpgroupIndex(); group == 2) {
    sm90::GrowRegisters<184>();
    InputGradient<kBetween>(args, shared).Run();
  } else {
    sm90::ShrinkRegisters<160>();
    if (group == 0) {
      WeightGradient<kBetween, 0>(args, shared).Run();
    } else {
      WeightGradient<kBetween, 1>(args, shared).Run();
    }
  }
}

template <Between kBetween>
Status LaunchLinear(const LinearBackwardArgs& given, Stream* stream) {
  using Tiles = StageTiles<kBetween>;
  const LinearTensors& tensors = given.tensors;
  LinearArgs args = {.notes = given.notes,
                     .d_extra = tensors.d_extra.data<uint16_t>(),
                     .extra_rows = static_cast<int>(tensors.d_extra.rows()),
                     .pairs = static_cast<int>(given.standard.rows()),
                     .tiles = static_cast<int>(CeilDiv(given.standard.rows(), kTilePairs)),
                     .eps = given.eps,
                     .d_standard = static_cast<uint4*>(given.d_standard),
                     .adds = given.adds,
                     .dx = given.dx,
                     .residual = given.residual.data,
                     .d_weights = given.d_weights,
                     .d_biases = given.d_biases};
  KS_ASSIGN_OR_RETURN(args.pair, PairMaps::Of(given.pair));
  KS_ASSIGN_OR_RETURN(args.standard, PairTile<false>::Map(given.standard));
  KS_ASSIGN_OR_RETURN(args.gradient, Tiles::Gradient::Map(tensors.gradient));
  if (tensors.other.present()) {
    KS_ASSIGN_OR_RETURN(args.other, Tiles::Other::Map(tensors.other));
  }
  if (!Tiles::kIsGated) {
    KS_ASSIGN_OR_RETURN(args.extra_weights,
                        PairTile<false>::Map(tensors.extra_weights, kExtraRows));
  }
  return gpu::Launch(LinearPairBackward<kBetween>,
                     {.blocks = given.blocks,
                      .threads = kLinearThreads,
                      .shared_bytes = sizeof(LinearStorage),
                      .pdl = true},
                     stream, args);
}

}  // namespace

Status LinearBackward(const LinearBackwardArgs& args, Stream* stream) {
  switch (args.tensors.between) {
    case Between::kNothing:
      return LaunchLinear<Between::kNothing>(args, stream);
    case Between::kSwiglu:
      return LaunchLinear<Between::kSwiglu>(args, stream);
    case Between::kPlanes:
      return LaunchLinear<Between::kPlanes>(args, stream);
    default:
      return LaunchLinear<Between::kOutputGate>(args, stream);
  }
}

}  // namespace kernelserve::backward::hopper
