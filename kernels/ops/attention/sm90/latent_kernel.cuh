// Attention to a latent cache, whose 576 values for a token are the key, and the first 512 the
// value.
//
// A row is one query under one head. A block takes 64 rows through one part of the keys, 64 keys in
// a step. The output alone fills two warpgroups' registers, so the two products have different
// warpgroups. The queries then fit the registers of a third, and shared memory holds three steps.
//
//   scorers  one warpgroup   q·kᵀ and the softmax. The probabilities take the place of the keys'
//                            last 64 channels, which are no values
//   mixers   two warpgroups  p·v, each for 256 channels, and the stores
//
// No registers are left for a producer, so each mixer loads the half of the keys that it has just
// freed.
//
// A team of one, two or four blocks shares a tile's rows, and goes through the same keys at once,
// so that they leave memory once. Two blocks of a cluster also share each load.
#pragma once

#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/attention/token_tile.cuh"
#include "kernels/lib/sm90/attention/warp_uniform.cuh"
#include "kernels/ops/attention/split/combine.cuh"
#include "kernels/ops/attention/split/partition.cuh"

namespace kernelserve::attention::latent {

using decode::kStepKeys, decode::Row, decode::Tile;
using fmha::kChunkColumns, fmha::kWarpgroupRows;

inline constexpr int kWidth = 576;
inline constexpr int kValues = 512;
inline constexpr int kMixerValues = kValues / 2;
inline constexpr int kStages = 3;
inline constexpr int kThreads = 3 * sm90::kWarpgroupSize;
inline constexpr int kGroupWarps = sm90::kWarpgroupSize / sm90::kWarpSize;

using Keys = fmha::TokenTile<kStepKeys, kWidth>;
using Cursor = sm90::RingCursor<kStages>;

inline constexpr int kHalfChunks = kMixerValues / kChunkColumns;
inline constexpr int kProbabilitiesAt = kValues / kChunkColumns * Keys::kChunkBytes;

struct Args {
  fmha::TokenMap keys;
  Params p;
  decode::Schedule schedule;
  decode::Partition partition;
  int team_bits;  // log2 of the blocks of a team, which is one worker.
  int cluster;    // 1 or 2 blocks.
  int boxes;      // Of TMA, in a step.

  __device__ int Worker() const { return static_cast<int>(blockIdx.x >> team_bits); }
  __device__ int Member() const { return static_cast<int>(blockIdx.x & ((1 << team_bits) - 1)); }
  __device__ const decode::Part& OwnPart() const { return partition.parts[Worker()]; }
  __device__ int Seek(decode::Walk& walk) const {
    return sm90::WarpUniform(walk.Seek(schedule, partition, OwnPart()));
  }
};

struct SharedStorage {
  Keys keys[kStages];
  // The queries' last 80 channels, for which registers have no room. The 16 before the last 64 lie
  // in rows of 32 bytes, under the swizzle of that width.
  fmha::TokenTile<kWarpgroupRows, kWidth - kValues> last_queries;
  uint4 spare_queries[kWarpgroupRows][2];
  // For the output so far, before a step is added. A tile's first step needs none, so its place has
  // the inverse sums of the tile before.
  float factors[kStages][kWarpgroupRows];
  sm90::Ring<kStages> halves[2];  // The first mixer's channels, and the others.
  sm90::Barrier scored[kStages];
  sm90::Barrier normalized[kStages];
};
static_assert(sizeof(SharedStorage) <= sm90::kMaxSharedBytes);

__device__ inline Cursor After(Cursor at) {
  at.Advance();
  return at;
}

// The thread's row r among its block's, in any warpgroup.
__device__ inline int OwnRow(int r) { return fmha::ThreadRow(r) & (kWarpgroupRows - 1); }

// That row, in one tile.
struct TileRow {
  const Args& args;
  const Tile& tile;
  int tile_index;
  int index;

  __device__ TileRow(const Args& args, int tile_index, int r)
      : args(args),
        tile(args.schedule.tiles[tile_index]),
        tile_index(tile_index),
        index(args.Member() * kWarpgroupRows + OwnRow(r)) {}

  __device__ bool present() const { return index < tile.rows; }
  __device__ Row row() const { return Row::Of(args.p, tile, 0, index); }
  __device__ int64_t Offset(const Strides& strides) const { return row().Offset(tile, strides); }

  // If the tile has several splits.
  __device__ int64_t PartialRow() const {
    const int split = args.Worker() - args.partition.spans[tile_index].first_part;
    return args.schedule.PartialRow(args.p, tile.first_partial + split, 0, index);
  }
};

// ---- The loads ----

// One warp's share of the loads of a half, three steps ahead of the products. A cluster's warps
// take the chunks in turn. The block table takes longer to read than a step can spare, so each lane
// finds one of the next 32 boxes.
class Loader {
 public:
  __device__ Loader(const Args& args, int half)
      : args_(args),
        walk_(args.OwnPart()),
        half_(half),
        first_chunk_(((args.Member() + half) & (args.cluster - 1)) +
                     sm90::WarpIndex() % kGroupWarps * args.cluster) {}

  // Comes before each Load.
  __device__ void Locate() {
    if (next_ < end_ || first_chunk_ >= Chunks()) return;
    const int steps = min(args_.Seek(walk_), sm90::kWarpSize / args_.boxes);
    next_ = 0;
    end_ = steps * args_.boxes;
    if (steps == 0) return;
    box_ = BoxAt(args_.schedule.tiles[walk_.tile],
                 walk_.Key(args_.partition) + sm90::LaneIndex() * args_.keys.box);
    walk_.place += steps;
  }

  // Waits until both blocks of a cluster have freed that half of the stage.
  __device__ void Load(SharedStorage& shared, Cursor at) {
    if (next_ == end_) return;
    sm90::Barrier& full = shared.halves[half_].full[at.stage];
    shared.halves[half_].empty[at.stage].Wait(at.parity ^ 1);
    if (first_chunk_ < args_.cluster && sm90::ElectOne()) {
      full.ArriveExpecting(Chunks() * Keys::kChunkBytes);
    }
#pragma unroll 1
    for (int key = 0; key < kStepKeys; key += args_.keys.box, ++next_) {
      const auto share = [&](int value) { return __shfl_sync(~0U, value, next_); };
      fmha::Box box = {share(box_.outer), share(box_.token), share(box_.wanted)};
#pragma unroll 1
      for (int i = first_chunk_; i < Chunks(); i += kGroupWarps * args_.cluster) {
        const int chunk = half_ * kHalfChunks + i;
        box.column = chunk * kChunkColumns;
        Issue(shared.keys[at.stage].address() + chunk * Keys::kChunkBytes + key * sm90::kRowBytes,
              box, full);
      }
    }
  }

 private:
  __device__ int Chunks() const { return half_ == 0 ? kHalfChunks : Keys::kChunks - kHalfChunks; }

  // In 32 bits, unlike LocateKey. Keys past the tile's end may be NaN, and are loaded as 0.
  __device__ fmha::Box BoxAt(const Tile& tile, int key) const {
    const Params& p = args_.p;
    const Sequence& sequence = tile.sequence;
    const int wanted = tile.end_key - key;
    if (wanted <= 0) return {};
    if (!p.paged()) {
      return {static_cast<int>(sequence.kv_index), static_cast<int>(sequence.k_start) + key,
              wanted};
    }
    const auto page = static_cast<unsigned>(p.kv_tokens);
    return {static_cast<int>(PageAt(p, sequence, key / page)), static_cast<int>(key % page),
            wanted};
  }

  __device__ void Issue(uint32_t to, const fmha::Box& box, sm90::Barrier& full) const {
    fmha::ForEachChunk<1>(args_.keys, box, [&](int /*chunk*/, const int (&from)[5]) {
      if (!sm90::ElectOne()) return;
      if (args_.cluster == 1) {
        sm90::TmaLoad(to, args_.keys.map, from, full);
      } else {
        sm90::TmaLoadMulticast(to, args_.keys.map, from, full, 0b11);
      }
    });
  }

  const Args& args_;
  decode::Walk walk_;
  int half_;
  int first_chunk_;
  fmha::Box box_ = {};
  int next_ = 0;  // The lanes whose boxes are still to load.
  int end_ = 0;
};

// ---- The scorers ----

template <typename T>
class Scorer {
 public:
  __device__ Scorer(const Args& args, SharedStorage& shared, const decode::Walk& walk)
      : args_(args), shared_(shared) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const TileRow own = {args, walk.tile, r};
      const Range keys = VisibleKeys(args.p, own.tile.sequence, own.row().query);
      visible_[r] = static_cast<int>(keys.end) - walk.Key(args.partition) - fmha::ThreadColumn();
    }
    const T* const queries[] = {QueryAt({args, walk.tile, 0}), QueryAt({args, walk.tile, 1})};
#pragma unroll
    for (int r = 0; r < 2; ++r) LoadQuery(queries[r], r);
    sm90::FenceSharedForAsync();
#pragma unroll
    for (int i = 0; i < 2 * kValues / 32; ++i) Arrange(i / 2, i % 2);
    sm90::NamedSync(1, sm90::kWarpgroupSize);
  }

  __device__ void Step(Cursor at, bool first, bool last) {
    float scores[kStepKeys / 2];
    Multiply(scores, at);
    Hide(scores);
    ToProbabilities(scores, shared_.factors[at.stage], first);
    shared_.scored[at.stage].Wait(at.parity);  // No warp still reads these channels.
    const int lane = sm90::LaneIndex();
    const int row = OwnRow(0) / fmha::kWarpRows * fmha::kWarpRows + lane % 16;
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
      uint32_t fragment[4];
      sm90::PackFragment<T>(fragment, scores, i);
      sm90::StoreMatrices(shared_.keys[at.stage].address() + kProbabilitiesAt +
                              sm90::SwizzledOffset(row, 2 * i + lane / 16),
                          fragment);
    }
    if (last) {
      const Cursor next = After(at);
      shared_.halves[1].empty[next.stage].Wait(next.parity ^ 1);  // Its factors have been read.
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        sum_[r] = fmha::QuadSum(sum_[r]);
        if (fmha::ThreadColumn() != 0) continue;
        shared_.factors[next.stage][OwnRow(r)] = sum_[r] == 0 ? 0 : sm90::FastReciprocal(sum_[r]);
      }
    }
    __syncwarp();
    if (sm90::ElectOne()) shared_.normalized[at.stage].Arrive();
  }

  __device__ void StoreStats(int tile, int r) const {
    const TileRow own = {args_, tile, r};
    const Params& p = args_.p;
    const float2 stats = {max_[r] * p.scale, sum_[r]};
    if (!own.present() || fmha::ThreadColumn() != 0) return;
    if (own.tile.splits > 1) {
      args_.schedule.partial_stats[own.PartialRow()] = stats;
    } else if (p.lse != nullptr) {
      p.lse[own.Offset(p.lse_strides)] = stats.x + logf(stats.y);
    }
  }

 private:
  static constexpr int kValueSteps = kValues / 16;
  // A row's maximum follows the true one only when a probability would pass 2 to this power.
  static constexpr float kRescaleThreshold = 8;

  // Of the 32 channels from 32 * run on, in row r.
  __device__ uint32_t& Word(int run, int r, int i) {
    return queries_[2 * run + i / 2][i % 2 * 2 + r];
  }

  __device__ const T* QueryAt(const TileRow& own) const {
    const Params& p = args_.p;
    return own.present() ? static_cast<const T*>(p.q) + own.Offset(p.q_strides) : nullptr;
  }

  // Each of four lanes loads 16 bytes of every run.
  __device__ void LoadQuery(const T* query, int r) {
    const int chunk = sm90::LaneIndex() % fmha::kQuad;
    const int channels = query == nullptr ? 0 : args_.p.head_dim - 8 * chunk;
    const auto load = [&](int run) {
      return 32 * run < channels ? reinterpret_cast<const uint4*>(query)[4 * run + chunk] : uint4{};
    };
#pragma unroll
    for (int run = 0; run < kValues / 32; ++run) {
      const uint4 words = load(run);
      Word(run, r, 0) = words.x;
      Word(run, r, 1) = words.y;
      Word(run, r, 2) = words.z;
      Word(run, r, 3) = words.w;
      if (run + 1 == kValues / 32 && chunk >= 2) {
        shared_.spare_queries[OwnRow(r)][(chunk ^ OwnRow(r) / 4) % 2] = words;
      }
    }
#pragma unroll
    for (int run = 0; run < (kWidth - kValues) / 32; ++run) {
      *reinterpret_cast<uint4*>(shared_.last_queries.chunks[0] +
                                sm90::SwizzledOffset(OwnRow(r), 4 * run + chunk)) =
          load(kValues / 32 + run);
    }
  }

  // From that order into the MMA's.
  __device__ void Arrange(int run, int r) {
    uint32_t words[fmha::kQuad];
#pragma unroll
    for (int i = 0; i < fmha::kQuad; ++i) words[i] = Word(run, r, i);
    fmha::TransposeQuad(words);
#pragma unroll
    for (int i = 0; i < fmha::kQuad; ++i) Word(run, r, i) = words[i];
    if (r == 1) {
      sm90::KeepInRegisters(queries_[2 * run]);
      if (run + 1 < kValues / 32) sm90::KeepInRegisters(queries_[2 * run + 1]);
    }
  }

  // Operand has no rows as narrow as these.
  __device__ uint64_t SpareDescriptor() const {
    constexpr uint64_t kSwizzleAndStride = uint64_t{3} << 62 | uint64_t{8 * 32 >> 4} << 32;
    const sm90::KMajor place(sm90::SharedAddress(shared_.spare_queries));
    return kSwizzleAndStride | static_cast<uint32_t>(place.descriptor());
  }

  __device__ void Multiply(float (&scores)[kStepKeys / 2], Cursor at) {
    const sm90::KMajor keys(shared_.keys[at.stage].address());
    const sm90::KMajor last_queries(shared_.last_queries.address());
    shared_.halves[0].WaitFull(at);
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kValueSteps - 1; ++step) {
      if (step == kValueSteps / 2) {
        sm90::MmaCommit();
        shared_.halves[1].WaitFull(at);
        sm90::MmaFence();
      }
      sm90::Mma<T>(scores, queries_[step], Keys::KStep(keys, step), step > 0);
    }
    sm90::WgmmaShape<kStepKeys>::FromShared<T, 0, 0>(
        scores, SpareDescriptor(), Keys::KStep(keys, kValueSteps - 1).descriptor(), true);
#pragma unroll
    for (int step = kValueSteps; step < kWidth / 16; ++step) {
      sm90::Mma<T>(scores, last_queries.KStep(step - kValueSteps), Keys::KStep(keys, step), true);
    }
    sm90::MmaCommit();
    sm90::MmaWait();
    sm90::KeepInRegisters(scores);
    if (sm90::ElectOne()) shared_.scored[at.stage].Arrive();
  }

  __device__ void Hide(float (&scores)[kStepKeys / 2]) {
    if (min(visible_[0], visible_[1]) <= fmha::ColumnOf(kStepKeys / 2 - 1)) {
#pragma unroll
      for (int i = 0; i < kStepKeys / 2; ++i) {
        if (fmha::ColumnOf(i) >= visible_[fmha::RowOf(i)]) scores[i] = kHidden;
      }
    }
    visible_[0] -= kStepKeys;
    visible_[1] -= kStepKeys;
  }

  __device__ void ToProbabilities(float (&scores)[kStepKeys / 2], float* factors, bool first) {
    const float to_log2 = args_.p.scale * sm90::kLog2OfE;
    float maxima[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kStepKeys / 2; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
    const float own[] = {fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])};
    const auto rise = [&](float max, int r) { return (max - max_[r]) * to_log2; };
    float factor[] = {1, 1};
    if (__any_sync(~0U, fmaxf(rise(own[0], 0), rise(own[1], 1)) > kRescaleThreshold)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float max = fmha::QuadMax(own[r]);
        if (max > max_[r]) {
          factor[r] = sm90::FastExp2(-rise(max, r));
          sum_[r] *= factor[r];
          max_[r] = max;
        }
      }
    }
    if (!first && fmha::ThreadColumn() == 0) {
      factors[OwnRow(0)] = factor[0];
      factors[OwnRow(1)] = factor[1];
    }
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) {
      scores[i] = sm90::FastExp2((scores[i] - SoftmaxShift(max_[fmha::RowOf(i)])) * to_log2);
      sum_[fmha::RowOf(i)] += scores[i];
    }
  }

  const Args& args_;
  SharedStorage& shared_;
  uint32_t queries_[kValueSteps][4];  // The last step is not kept.
  int visible_[2];  // How many keys each row sees, from the thread's first column in this step.
  float max_[2] = {kHidden, kHidden};
  float sum_[2] = {};  // Of this thread's columns.
};

template <typename T>
__device__ inline void Score(const Args& args, SharedStorage& shared) {
  Cursor at;
  decode::Walk walk(args.OwnPart());
  while (int steps = args.Seek(walk)) {
    Scorer<T> scorer(args, shared, walk);
    walk.place += steps;
#pragma unroll 1
    for (bool first = true; steps > 0; --steps, first = false, at.Advance()) {
      scorer.Step(at, first, steps == 1);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) scorer.StoreStats(walk.tile, r);
  }
}

// ---- The mixers ----

// A row goes to the output if its tile has one split, and else to the partial results.
template <typename T, int kRow>
__device__ inline void StoreRow(const Args& args, int tile, int first_channel, float inverse,
                                const float (&accum)[kMixerValues / 2]) {
  const Params& p = args.p;
  const TileRow own = {args, tile, kRow};
  const int channels = own.present() ? p.value_dim - first_channel : 0;
  if (own.tile.splits == 1) {
    fmha::StoreRow(accum, kRow, inverse,
                   static_cast<T*>(p.out) + own.Offset(p.out_strides) + first_channel, channels);
    return;
  }
  float* const values = args.schedule.partial_values + own.PartialRow() * p.value_dim +
                        first_channel + fmha::ThreadColumn();
#pragma unroll
  for (int i = 0; i < kMixerValues / 2; i += 4) {
    if (fmha::ColumnOf(i) >= channels) continue;
    *reinterpret_cast<float2*>(values + fmha::ColumnOf(i)) = {accum[i + 2 * kRow],
                                                              accum[i + 2 * kRow + 1]};
  }
}

template <typename T>
__device__ inline void AddStep(const Args& args, SharedStorage& shared, int mixer, Cursor at,
                               bool first, bool last, float (&accum)[kMixerValues / 2]) {
  const float* const factors = shared.factors[at.stage];
  const float own[] = {factors[OwnRow(0)], factors[OwnRow(1)]};
  if (!first && __any_sync(~0U, own[0] != 1 || own[1] != 1)) {
#pragma unroll
    for (int i = 0; i < kMixerValues / 2; ++i) accum[i] *= own[fmha::RowOf(i)];
  }
  const uint32_t keys = shared.keys[at.stage].address();
  const sm90::KMajor probabilities(keys + kProbabilitiesAt);
  const sm90::MNMajor values(keys + mixer * kHalfChunks * Keys::kChunkBytes, Keys::kChunkBytes);
  sm90::FenceSharedForAsync();  // For the scorers' stores, since they have no time to spare.
  // The product is kept for the time of the next softmax, when the tensor cores would be idle.
  at.Advance();
  if (!last) shared.scored[at.stage].Wait(at.parity);
  sm90::KeepInRegisters(accum);
  sm90::MmaFence();
#pragma unroll
  for (int i = 0; i < kStepKeys / 16; ++i) {
    sm90::Mma<T>(accum, probabilities.KStep(i), values.KStep(i), true);
  }
  sm90::MmaCommit();
  sm90::MmaWait();
  sm90::KeepInRegisters(accum);
}

template <typename T>
__device__ inline void Mix(const Args& args, SharedStorage& shared, int mixer) {
  Loader loader(args, mixer);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    loader.Locate();
    loader.Load(shared, {stage});
  }
  Cursor at;
  decode::Walk walk(args.OwnPart());
  while (int steps = args.Seek(walk)) {
    float accum[kMixerValues / 2] = {};
    float inverses[2] = {};
    walk.place += steps;
#pragma unroll 1
    for (bool first = true; steps > 0; --steps, first = false, at.Advance()) {
      loader.Locate();
      shared.normalized[at.stage].Wait(at.parity);
      AddStep<T>(args, shared, mixer, at, first, steps == 1, accum);
      if (steps == 1) {
#pragma unroll
        for (int r = 0; r < 2; ++r) inverses[r] = shared.factors[After(at).stage][OwnRow(r)];
      }
      __syncwarp();
      if (const int rank = sm90::LaneIndex(); rank < args.cluster) {
        if (mixer == 0) shared.halves[0].empty[at.stage].ArriveAt(rank);
        shared.halves[1].empty[at.stage].ArriveAt(rank);
      }
      __syncwarp();
      loader.Load(shared, {at.stage, at.parity ^ 1});
    }
    StoreRow<T, 0>(args, walk.tile, mixer * kMixerValues, inverses[0], accum);
    StoreRow<T, 1>(args, walk.tile, mixer * kMixerValues, inverses[1], accum);
  }
  sm90::ClusterSyncRelaxed();  // The other block still arrives at this one's barriers.
}

// ---- The kernel ----

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) AttendToParts(const __grid_constant__ Args args) {
  auto& shared = fmha::WithUniformAddress(sm90::DynamicShared<SharedStorage>());
  if (threadIdx.x == 0) {
    sm90::PrefetchMap(args.keys.map);
    shared.halves[0].Init(kGroupWarps * args.cluster);
    shared.halves[1].Init(2 * kGroupWarps * args.cluster);
    for (int stage = 0; stage < kStages; ++stage) {
      shared.scored[stage].Init(kGroupWarps);
      shared.normalized[stage].Init(kGroupWarps);
    }
    sm90::FenceBarrierInit();
  }
  sm90::ClusterSyncRelaxed();
  sm90::PdlLaunchDependents();
  sm90::PdlWait();
  const int warpgroup = sm90::WarpgroupIndex();
  if (warpgroup == 2) {
    sm90::GrowRegisters<184>();
    Score<T>(args, shared);
  } else {
    sm90::ShrinkRegisters<160>();
    Mix<T>(args, shared, warpgroup);
  }
}

}  // namespace kernelserve::attention::latent
