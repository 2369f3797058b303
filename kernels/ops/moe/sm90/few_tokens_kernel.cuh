// One projection of a layer for a few tokens, whose time is that of reading the chosen experts'
// weights once.
//
// Nothing is sorted beforehand. Every block reads the ids, and puts the pairs of each expert into
// groups of up to 16. A tile is 16 rows of a group's weights, and the blocks take equal runs of all
// the tiles. The group's rows of x stay in shared memory while its tiles stream past.
//
//   producer   one thread     copies tiles into a ring, a part of their rows in each stage
//   consumers  sixteen warps  share out each stage's k, decode its weights and multiply them by x
//   finishers  two pairs of   take the tiles in turn, add up the consumers' parts and store them
//              warps
//
// The weights are the MMA's left operand, so that 8 rows of x are its smallest size.
#pragma once

#include "kernels/core/index.h"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/mxfp8/format.h"
#include "kernels/lib/quantized/format.h"
#include "kernels/lib/sm90/attention/warp_uniform.cuh"
#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/tile.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/moe/op.h"

namespace kernelserve::moe::few_tokens {

using sm90::kWarpSize;

inline constexpr int kWarps = 16;
inline constexpr int kWarpUnits = 3;  // The most that a warp takes of a stage.
inline constexpr int kFinishers = 2;
inline constexpr int kFinisherWarps = 2;
inline constexpr int kConsumers = kWarps * kWarpSize;
inline constexpr int kThreads = kConsumers + (kFinishers * kFinisherWarps + 1) * kWarpSize;
inline constexpr int kTileRows = 16;
inline constexpr int kHalfRows = kTileRows / 2;
inline constexpr int kUnitBytes = 32;  // Of each row, which a warp takes at once.
inline constexpr int kMaxSlots = 16;   // The pairs in a group.
inline constexpr int kMaxStages = 6;
inline constexpr int kMaxOwnGroups = 24;
inline constexpr int kMaxPairs = 2048;
inline constexpr int kMaxExperts = 4096;

// A group, and the tiles of it that this block takes.
struct Group {
  int expert;
  int size;
  int first_rank;  // Among its expert's pairs.
  int first_tile;
  int end_tile;
  uint16_t pairs[kMaxSlots];
};

// The start of shared memory. The consumers' parts, x and the ring follow.
struct alignas(128) Header {
  sm90::Barrier full[kMaxStages];
  sm90::Barrier empty[kMaxStages];
  sm90::Barrier summed[kFinishers];
  sm90::Barrier finished[kFinishers];
  int group_count;
  Group groups[kMaxOwnGroups];
};

// One slot's sums over each warp's share of k, for rows r and r + 8 of a tile.
using Parts = float2[kWarps + 1][kHalfRows];  // Padded against bank conflicts.

// What follows the header until the groups are made.
struct Ranking {
  int16_t experts[kMaxPairs];   // Or kNoExpert.
  uint16_t ranks[kMaxPairs];    // How many earlier pairs have the same expert.
  uint16_t leaders[kMaxPairs];  // Each group's first pair.
  uint16_t counts[kMaxExperts];
};

// Sizes and offsets in bytes, but for the counts. The host works them all out, which would be a
// good part of a consumer's time for a tile.
struct Layout {
  int row_bytes;
  int scale_bytes;  // Of a row.
  int chunk_bytes;  // The part of each row that a stage holds.
  int slots;
  int x_pitch;
  int stages = 0;
  int chunks = CeilDiv(row_bytes, chunk_bytes);
  int units = row_bytes / kUnitBytes;
  int stage_units = chunk_bytes / kUnitBytes;
  int pitch = chunk_bytes + 16;  // An odd number of 16 bytes, against bank conflicts.
  int scales_at = kTileRows * pitch;
  int loaded_bytes = kTileRows * (pitch + scale_bytes);
  int stage_bytes = RoundUp(loaded_bytes, sm90::kRowBytes);
  int x_at = static_cast<int>(sizeof(Header) + sizeof(Parts) * kFinishers * slots);
  int ring_at = RoundUp(x_at + slots * x_pitch, sm90::kRowBytes);
};

struct Args {
  // [row of any expert, chunk, 8 bytes], for the other chunks and for the last. A box is half a
  // stage, whose padding lies past the chunk's end, and so is not read.
  CUtensorMap values[2];
  Params params;
  Activation activation;
  Layout layout;
  bool gated;  // The first projection. A tile then has 8 rows of the gate, and the same up rows.
  int rows;    // Of an expert.
  int k;
  const uint8_t* scales;
  const void* bias;
  const void* ids;
  const void* x;  // A row for each token if gated, and else for each pair.
  void* out;      // A row for each pair: its activations, or its results in f32.

  // The first row of one half of a tile, among all experts' rows.
  __device__ int FirstRow(int expert, int tile, int half) const {
    const int row = gated ? tile * kHalfRows + half * (rows / 2) : (2 * tile + half) * kHalfRows;
    return expert * rows + row;
  }
};

// What every role knows of its block, with its own place in the ring.
struct Block {
  const Args& args;
  const Layout& layout = args.layout;
  Header& header = attention::fmha::WithUniformAddress(sm90::DynamicShared<Header>());
  int stage = 0;
  uint32_t parity = 0;

  __device__ uint32_t At(int offset) const { return sm90::SharedAddress(&header) + offset; }
  __device__ uint32_t Stage() const { return At(layout.ring_at + stage * layout.stage_bytes); }
  __device__ Parts* PartsFor(int finisher) const {
    return reinterpret_cast<Parts*>(&header + 1) + finisher * layout.slots;
  }
  __device__ void Advance() {
    if (++stage == layout.stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// ---- The groups, which come out the same in every block ----

__device__ inline bool Holds(const Params& p, int64_t id) { return id >= 0 && id < p.experts; }

// By one warp. Returns the number of groups.
__device__ inline int RankPairs(Ranking& ranking, int pairs, int slots) {
  const int lane = sm90::LaneIndex();
  const uint32_t earlier_lanes = (1U << lane) - 1;
  int groups = 0;
  for (int pair = lane; pair - lane < pairs; pair += kWarpSize) {
    const int expert = pair < pairs ? ranking.experts[pair] : kNoExpert;
    const uint32_t peers = __match_any_sync(~0U, expert);
    const int rank = expert < 0 ? 0 : ranking.counts[expert] + __popc(peers & earlier_lanes);
    const bool leads = expert >= 0 && rank % slots == 0;
    const uint32_t leaders = __ballot_sync(~0U, leads);
    __syncwarp();
    if (expert >= 0 && peers >> lane == 1) ranking.counts[expert] = rank + 1;
    if (leads) ranking.leaders[groups + __popc(leaders & earlier_lanes)] = pair;
    ranking.ranks[pair] = rank;
    groups += __popc(leaders);
    __syncwarp();
  }
  return groups;
}

// By that same warp, with a lane for each group.
__device__ inline void TakeTiles(const Block& block, const Ranking& ranking, int groups) {
  const int lane = sm90::LaneIndex();
  const unsigned tiles = block.args.rows / kTileRows;
  const unsigned share = groups * tiles / gridDim.x;
  const unsigned longer = groups * tiles % gridDim.x;
  const unsigned begin = blockIdx.x * share + min(blockIdx.x, longer);
  const unsigned end = begin + share + (blockIdx.x < longer ? 1 : 0);
  const unsigned group = begin / tiles + lane;
  const bool own = begin < end && group * tiles < end;
  const int count = __popc(__ballot_sync(~0U, own));
  if (lane == 0) block.header.group_count = count;
  if (!own) return;
  const int leader = ranking.leaders[group];
  Group& taken = block.header.groups[lane];
  taken.expert = ranking.experts[leader];
  taken.first_rank = ranking.ranks[leader];
  taken.size = min(ranking.counts[taken.expert] - taken.first_rank, block.layout.slots);
  taken.first_tile = static_cast<int>(max(begin, group * tiles) - group * tiles);
  taken.end_tile = static_cast<int>(min(end - group * tiles, tiles));
}

__device__ inline void MakeGroups(const Block& block) {
  const Params& p = block.args.params;
  const auto pairs = static_cast<int>(p.pairs());
  const auto thread = static_cast<int>(threadIdx.x);
  auto& ranking = *reinterpret_cast<Ranking*>(&block.header + 1);
  for (int pair = thread; pair < pairs; pair += kThreads) {
    const int64_t id = LoadIndex(block.args.ids, p.id_dtype, pair);
    ranking.experts[pair] = static_cast<int16_t>(Holds(p, id) ? id : kNoExpert);
    if (Holds(p, id)) ranking.counts[id] = 0;
  }
  __syncthreads();
  if (thread < kWarpSize) TakeTiles(block, ranking, RankPairs(ranking, pairs, block.layout.slots));
  __syncthreads();
  for (int pair = thread; pair < pairs; pair += kThreads) {
    for (int i = 0; i < block.header.group_count; ++i) {
      Group& group = block.header.groups[i];
      const int slot = ranking.ranks[pair] - group.first_rank;
      if (ranking.experts[pair] == group.expert && slot >= 0 && slot < group.size) {
        group.pairs[slot] = pair;
      }
    }
  }
  sm90::FenceSharedForAsync();  // The ring takes the ranking's place.
  __syncthreads();
}

// ---- The producer ----

// Every stage has its rows' scales for all of k, since only those of 8 whole rows are aligned.
__device__ inline void LoadWeights(Block block) {
  const Args& args = block.args;
  const Layout& layout = block.layout;
  const int scale_bytes = kHalfRows * layout.scale_bytes;
  for (int i = 0; i < block.header.group_count; ++i) {
    const Group& group = block.header.groups[i];
    for (int tile = group.first_tile; tile < group.end_tile; ++tile) {
      for (int chunk = 0; chunk < layout.chunks; ++chunk, block.Advance()) {
        const bool last = chunk + 1 == layout.chunks;
        sm90::Barrier& full = block.header.full[block.stage];
        block.header.empty[block.stage].Wait(block.parity ^ 1);
        full.ArriveExpecting(layout.loaded_bytes);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = args.FirstRow(group.expert, tile, half);
          sm90::TmaLoad(block.Stage() + half * kHalfRows * layout.pitch, args.values[last ? 1 : 0],
                        {0, last ? 0 : chunk, row}, full, sm90::L2Hint::kEvictFirst);
          if (scale_bytes == 0) continue;
          sm90::BulkLoad(block.Stage() + layout.scales_at + half * scale_bytes,
                         args.scales + int64_t{row} * layout.scale_bytes, scale_bytes, full,
                         sm90::L2Hint::kEvictFirst);
        }
      }
    }
  }
}

// ---- The formats ----
//
// Multiply takes one unit of a tile, as ldmatrix gave it, and this lane's addresses in each 8 rows
// of x and in the scales.

template <typename Element>
struct Floating {
  using T = Element;
  static constexpr int kUnitValues = kUnitBytes / 2;
  static constexpr int kLaneBytes = 4;  // Of x, in one load.

  __device__ static uint4 Arranged(uint4 x) { return x; }

  template <int kSets>
  __device__ static void Multiply(float (&accum)[kSets][4], const uint32_t (&weights)[4],
                                  const uint32_t (&x)[kSets], uint32_t /*scale*/) {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      sm80::WarpMma<T>(accum[set], weights, sm90::LoadSharedWord(x[set]),
                       sm90::LoadSharedWord(x[set] + 16));
    }
  }
};

// A unit is two blocks, and a lane has 8 values of each in each of two rows. The scales multiply
// the blocks' sums in f32, which holds them all.
struct Mxfp4 {
  using T = gpu::BFloat16;
  static constexpr int kUnitValues = 2 * kUnitBytes;
  static constexpr int kLaneBytes = 16;

  // Decode pairs value i with value i + 4.
  __device__ static uint4 Arranged(uint4 x) {
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
            __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
  }

  // A multiplication copies each nibble to a bf16's sign and to the end of its exponent. There it
  // stands for its value over 2^126, subnormals included.
  __device__ static uint32_t Decode(uint32_t word, int i) {
    constexpr uint32_t kTwoTo126 = 0x7e807e80;
    const int shift = i % 2 * 4;
    const uint32_t nibbles = word >> (i / 2 * 8) & 0x000f000fU << shift;
    uint32_t pair = nibbles * (0x1040U >> shift) & 0x81c081c0U;
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(kTwoTo126));
    return pair;
  }

  template <int kSets>
  __device__ static void Multiply(float (&accum)[kSets][4], const uint32_t (&weights)[4],
                                  const uint32_t (&x)[kSets], uint32_t scale) {
    // Lane j of the four that share two rows has the scale of weights[j].
    const float own_scale = mxfp8::ScaleValue(sm90::LoadSharedWord<8>(scale));
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      uint32_t decoded[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) decoded[i / 4][i % 4] = Decode(weights[2 * block + i % 2], i / 2);
      const float scales[] = {__shfl_sync(~0U, own_scale, 2 * block, 4),
                              __shfl_sync(~0U, own_scale, 2 * block + 1, 4)};
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        uint32_t values[4];
        sm90::LoadShared(values, x[set] + block * 2 * quantized::kMxfp4Block);
        float sums[4] = {};
        sm80::WarpMma<T>(sums, decoded[0], values[0], values[1]);
        sm80::WarpMma<T>(sums, decoded[1], values[2], values[3]);
#pragma unroll
        for (int i = 0; i < 4; ++i) accum[set][i] += scales[i / 2] * sums[i];
      }
    }
  }
};

// ---- The consumers ----

template <typename Format>
__device__ void LoadX(const Block& block, const Group& group) {
  const Args& args = block.args;
  const int chunks = args.k / gpu::kPack;
  const int rows_sharing = args.gated ? static_cast<int>(args.params.choices) : 1;
  auto* const rows = reinterpret_cast<std::byte*>(&block.header) + block.layout.x_at;
  sm90::NamedSync(1, kConsumers);  // No warp still reads the last group's.
  for (int chunk = static_cast<int>(threadIdx.x); chunk < chunks; chunk += kConsumers) {
    constexpr int kAtOnce = 4;
    for (int first = 0; first < group.size; first += kAtOnce) {
      uint4 loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= group.size) break;
        const int row = group.pairs[first + i] / rows_sharing;
        loaded[i] = static_cast<const uint4*>(args.x)[row * chunks + chunk];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= group.size) break;
        reinterpret_cast<uint4*>(rows + (first + i) * block.layout.x_pitch)[chunk] =
            Format::Arranged(loaded[i]);
      }
    }
  }
  sm90::NamedSync(1, kConsumers);
}

// A set is 8 rows of x. Slots past the group's last repeat it, and their sums are dropped.
template <typename Format, int kSets>
__device__ void MultiplyTiles(Block& block, const Group& group,
                              sm90::RingCursor<kFinishers>& finisher) {
  constexpr int kXBytes = 2 * Format::kUnitValues;
  const Layout& layout = block.layout;
  const int warp = sm90::WarpIndex();
  const int lane = sm90::LaneIndex();
  const int size = group.size;
  const int weights_at = lane % kTileRows * layout.pitch + lane / kTileRows * 16;
  const int scale_at =
      layout.scales_at + (lane / 4 + lane % 2 * kHalfRows) * layout.scale_bytes + lane / 2 % 2;
  uint32_t x_rows[kSets];
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    x_rows[set] = block.At(layout.x_at + min(8 * set + lane / 4, size - 1) * layout.x_pitch +
                           lane % 4 * Format::kLaneBytes);
  }
  for (int left = group.end_tile - group.first_tile; left > 0; --left, finisher.Advance()) {
    float accum[kSets][4] = {};
    for (int first = 0; first < layout.units; first += layout.stage_units, block.Advance()) {
      const uint32_t stage = block.Stage();
      const auto multiply = [&](int unit) {
        uint32_t weights[4];
        uint32_t x[kSets];
        sm90::LoadMatrices(weights, stage + weights_at + unit * kUnitBytes);
#pragma unroll
        for (int set = 0; set < kSets; ++set) x[set] = x_rows[set] + (first + unit) * kXBytes;
        Format::Multiply(accum, weights, x, stage + scale_at + 2 * (first + unit));
      };
      const int end = min(layout.stage_units, layout.units - first);
      block.header.full[block.stage].Wait(block.parity);
      if (warp + (kWarpUnits - 1) * kWarps < end) {
#pragma unroll
        for (int i = 0; i < kWarpUnits; ++i) multiply(warp + i * kWarps);
      } else {
#pragma unroll 1
        for (int unit = warp; unit < end; unit += kWarps) multiply(unit);
      }
      __syncwarp();
      if (lane == 0) block.header.empty[block.stage].Arrive();
    }
    Parts* const parts = block.PartsFor(finisher.stage);
    block.header.finished[finisher.stage].Wait(finisher.parity ^ 1);
#pragma unroll
    for (int i = 0; i < 2 * kSets; ++i) {
      const int slot = i / 2 * 8 + lane % 4 * 2 + i % 2;
      if (slot < size) parts[slot][warp][lane / 4] = {accum[i / 2][i % 2], accum[i / 2][2 + i % 2]};
    }
    __syncwarp();
    if (lane == 0) block.header.summed[finisher.stage].Arrive();
  }
}

template <typename Format>
__device__ void Consume(Block block) {
  sm90::RingCursor<kFinishers> finisher;
  sm90::PdlWait();
  for (int i = 0; i < block.header.group_count; ++i) {
    const Group& group = block.header.groups[i];
    LoadX<Format>(block, group);
    if (group.size <= 8) {
      MultiplyTiles<Format, 1>(block, group, finisher);
    } else {
      MultiplyTiles<Format, 2>(block, group, finisher);
    }
  }
}

// ---- The finishers ----

// Activation's result, in a third of the instructions.
__device__ inline float Activate(const Activation& activation, float gate, float up) {
  if (!activation.clamped) return sm90::FastSilu(gate) * up;
  if (gate > activation.limit) gate = activation.limit;
  if (fabsf(up) > activation.limit) up = copysignf(activation.limit, up);
  return sm90::TimesSigmoid(gate, -sm90::kLog2OfE * activation.alpha * gate) * (up + 1);
}

// A lane has rows r and r + 8 of the tile, for every eighth slot.
template <typename T>
__device__ void FinishTile(const Args& args, const Group& group, int tile, const Parts* parts,
                           float2 bias) {
  const int row = sm90::LaneIndex() % kHalfRows;
  const int width = args.gated ? args.rows / 2 : args.rows;
  constexpr int kSlotsAtOnce = kFinisherWarps * kWarpSize / kHalfRows;
  for (int slot = threadIdx.x / kHalfRows % kSlotsAtOnce; slot < group.size; slot += kSlotsAtOnce) {
    const int at = group.pairs[slot] * width + args.FirstRow(0, tile, 0) + row;
    float2 sums = bias;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp += 2) {
      const float2 pair[] = {parts[slot][warp][row], parts[slot][warp + 1][row]};
      sums = {sums.x + (pair[0].x + pair[1].x), sums.y + (pair[0].y + pair[1].y)};
    }
    if (args.gated) {
      static_cast<T*>(args.out)[at] = gpu::FromFloat<T>(Activate(args.activation, sums.x, sums.y));
    } else {
      static_cast<float*>(args.out)[at] = sums.x;
      static_cast<float*>(args.out)[at + kHalfRows] = sums.y;
    }
  }
}

// Biases are loaded a turn ahead, since memory takes about as long as a turn.
template <typename T>
__device__ void Finish(const Block& block, int own) {
  const Args& args = block.args;
  uint32_t parity = 0;
  for (int i = 0, skipped = own; i < block.header.group_count; ++i) {
    const Group& group = block.header.groups[i];
    T biases[2] = {};
    const auto load_biases = [&](int tile) {
      if (args.bias == nullptr || tile >= group.end_tile) return;
      const T* const own_row = static_cast<const T*>(args.bias) + sm90::LaneIndex() % kHalfRows;
      biases[0] = own_row[args.FirstRow(group.expert, tile, 0)];
      biases[1] = own_row[args.FirstRow(group.expert, tile, 1)];
    };
    int tile = group.first_tile + skipped;
    load_biases(tile);
    for (; tile < group.end_tile; tile += kFinishers, parity ^= 1) {
      block.header.summed[own].Wait(parity);
      const float2 bias = {gpu::ToFloat(biases[0]), gpu::ToFloat(biases[1])};
      load_biases(tile + kFinishers);
      FinishTile<T>(args, group, tile, block.PartsFor(own), bias);
      __syncwarp();
      if (sm90::LaneIndex() == 0) block.header.finished[own].Arrive();
    }
    skipped = tile - group.end_tile;
  }
}

// The second projection cannot start before the first has waited for all earlier work. So only its
// x has to wait, and the ids and the weights do not.
template <typename Format>
__global__ void __launch_bounds__(kThreads, 1) ProjectKernel(const __grid_constant__ Args args) {
  const Block block = {args};
  if (threadIdx.x < kMaxStages) {
    block.header.full[threadIdx.x].Init(1);
    block.header.empty[threadIdx.x].Init(kWarps);
    if (threadIdx.x < kFinishers) {
      block.header.summed[threadIdx.x].Init(kWarps);
      block.header.finished[threadIdx.x].Init(kFinisherWarps);
    }
    sm90::FenceBarrierInit();
  }
  if (threadIdx.x >= kThreads - 2) sm90::PrefetchMap(args.values[threadIdx.x % 2]);
  if (args.gated) sm90::PdlWait();
  sm90::PdlLaunchDependents();
  MakeGroups(block);
  const int warp = sm90::WarpIndex();
  if (warp < kWarps) {
    Consume<Format>(block);
  } else if (warp < kWarps + kFinishers * kFinisherWarps) {
    Finish<typename Format::T>(block, (warp - kWarps) / kFinisherWarps);
  } else if (sm90::ElectOne()) {
    LoadWeights(block);
  }
}

}  // namespace kernelserve::moe::few_tokens
