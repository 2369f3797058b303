// The decode kernel proper. A block of four warps streams one piece of keys and values through a
// ring in shared memory. With up to 16 rows, each warp takes a quarter of every step's keys; with
// more, the warps share out the rows instead, so the keys are still read once.
#pragma once

#include "kernels/backends/gpu/reduce.cuh"
#include "kernels/backends/sm90/tile.cuh"
#include "kernels/ops/attention/sm90/decode_merge.cuh"
#include "kernels/ops/attention/sm90/decode_ptx.cuh"

namespace kernelserve::attention::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * sm90::kWarpSize;
inline constexpr int kStages = 3;
// One MMA's rows, and the keys that a warp takes at once.
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpKeys = kStepKeys / kWarps;
// Channels in 16 bytes, the unit of copies and of the swizzle.
inline constexpr int kChunk = 8;

// kDim is at least D and Dv. Channels beyond those are zero.
template <int kDim>
struct Shared {
  static constexpr int kTileBytes = kStepKeys * kDim * 2;

  union {
    uint8_t ring[kStages][2][kTileBytes];
    struct {
      float values[kWarps][kWarpRows][kDim + 8];  // Padded against bank conflicts.
      float2 stats[kWarps][kWarpRows];
    } warps;
  };
  int next_item;

  __device__ uint32_t KeyTile(int step) const { return sm90::SharedAddress(ring[step % kStages]); }
  __device__ uint32_t ValueTile(int step) const { return KeyTile(step) + kTileBytes; }
};

// A tile is one swizzled panel for each 64 channels.
__device__ inline uint32_t ChunkOffset(int key, int chunk) {
  return chunk / 8 * kStepKeys * sm90::kRowBytes + sm90::SwizzledOffset(key, chunk % 8);
}

// One piece under one KV head.
struct Item {
  Tile tile;
  int kv_head;
  int split;
  int first_key;
  int end_key;

  __device__ static Item At(const Params& p, const Schedule& s, int index) {
    const auto kv_heads = static_cast<int>(p.kv_heads);
    const Piece piece = s.pieces[index / kv_heads];
    const Tile tile = s.tiles[piece.tile];
    const int steps = tile.Steps() / tile.splits;
    const int longer = tile.Steps() % tile.splits;
    const auto start = [&](int split) {
      return min(tile.first_key + (split * steps + min(split, longer)) * kStepKeys, tile.end_key);
    };
    return {tile, index % kv_heads, piece.split, start(piece.split), start(piece.split + 1)};
  }
};

// Fills the ring, a step for each call of Issue. Each warp copies kWarpKeys of a step's keys.
// Keys past the piece's end are not read but zeroed, as whatever lies there may be NaN.
// `rows` are the strides of both k and v in rows, each one head of one token.
template <typename T, int kDim>
class Loader {
 public:
  __device__ Loader(const Params& p, const Strides& rows, const Item& item)
      : p_(p), rows_(rows), item_(item), page_(FetchPage()) {}

  __device__ void Issue(const Shared<kDim>& shared) {
    constexpr int kChunks = kDim / kChunk;
    constexpr int kKeysPerPass = sm90::kWarpSize / kChunks;
    const int chunk = sm90::LaneIndex() % kChunks;
    const auto copy = [&](uint32_t to, const void* tensor, int dim, int row) {
      const bool present = row >= 0 && chunk * kChunk < dim;
      const int64_t offset = present ? int64_t{row} * dim + chunk * kChunk : 0;
      CopyAsync(to, static_cast<const T*>(tensor) + offset, present);
    };
    if (item_.first_key + step_ * kStepKeys < item_.end_key) {
      const int own_row = OwnRow();
#pragma unroll
      for (int pass = 0; pass < kWarpKeys / kKeysPerPass; ++pass) {
        const int key = pass * kKeysPerPass + sm90::LaneIndex() / kChunks;
        const int row = __shfl_sync(~0U, own_row, key);
        const uint32_t offset = ChunkOffset(WarpFirstKey() + key, chunk);
        copy(shared.KeyTile(step_) + offset, p_.k, p_.head_dim, row);
        copy(shared.ValueTile(step_) + offset, p_.v, p_.value_dim, row);
      }
    }
    CommitCopies();
    ++step_;
    page_ = FetchPage();
  }

 private:
  __device__ static int WarpFirstKey() {
    return static_cast<int>(threadIdx.x) / sm90::kWarpSize * kWarpKeys;
  }

  // The key of the coming step that this lane locates for its warp.
  __device__ int OwnKey() const {
    return item_.first_key + step_ * kStepKeys + WarpFirstKey() + sm90::LaneIndex() % kWarpKeys;
  }

  // Nothing touches the result for a whole step, not even to widen it, so the load never stalls.
  // The low half of an i64 is enough: a page that needs more is out of range, and is reported.
  __device__ int FetchPage() const {
    if (!p_.paged() || OwnKey() >= item_.end_key) return 0;
    const int64_t entry = item_.tile.sequence.kv_index * p_.max_pages +
                          OwnKey() / static_cast<uint32_t>(p_.kv_tokens);
    return static_cast<const int*>(p_.block_table.data)[p_.block_table.wide ? 2 * entry : entry];
  }

  // The row of OwnKey, or -1 past the piece's end.
  __device__ int OwnRow() const {
    const int key = OwnKey();
    const Sequence& sequence = item_.tile.sequence;
    KeyPlace place = {sequence.kv_index, sequence.k_start + key};
    if (p_.paged())
      place = {Clamp(page_, 0, p_.pages - 1), key % static_cast<uint32_t>(p_.kv_tokens)};
    return key < item_.end_key ? static_cast<int>(place.Offset(rows_, item_.kv_head)) : -1;
  }

  const Params& p_;
  const Strides& rows_;
  const Item& item_;
  int step_ = 0;
  int page_;
};

// The online softmax of one warp's kWarpRows rows, in the registers of WarpMma: each lane has a
// part of two rows, called its halves.
template <typename T, int kDim>
class WarpSoftmax {
 public:
  __device__ WarpSoftmax(const Params& p, const Item& item, int first_row)
      : p_(p), item_(item), first_row_(first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first_row + LaneRow(half);
      const bool present = index < item.tile.rows;
      const Row row = Row::Of(p, item.tile, item.kv_head, index);
      const Range visible = present ? VisibleKeys(p, item.tile.sequence, row.query) : Range();
      first_visible_[half] = static_cast<int>(visible.begin);
      end_visible_[half] = static_cast<int>(visible.end);
      const T* q = static_cast<const T*>(p.q) + row.Offset(item.tile, p.q_strides) + LaneColumn();
#pragma unroll
      for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
        q_[chunk / 2][chunk % 2 * 2 + half] =
            present && chunk * kChunk < p.head_dim
                ? *reinterpret_cast<const uint32_t*>(q + chunk * kChunk)
                : 0;
      }
    }
  }

  // Takes in kWarpKeys keys: those from `first_key` on, which start at `tile_key` in the tiles.
  __device__ void Add(uint32_t key_tile, uint32_t value_tile, int tile_key, int first_key) {
    const int lane = sm90::LaneIndex();
    Scores scores = {};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t k[4];
      sm90::LoadMatrices(
          k, key_tile + ChunkOffset(tile_key + lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2));
      WarpMma<T>(scores[0], q_[i], k[0], k[1]);
      WarpMma<T>(scores[1], q_[i], k[2], k[3]);
    }
    Score(first_key, scores);
    uint32_t weights[4];
    Weigh(scores, weights);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t v[4];
      sm90::LoadMatrices<true>(v,
                               value_tile + ChunkOffset(tile_key + lane % 16, 2 * i + lane / 16));
      WarpMma<T>(out_[2 * i], weights, v[0], v[1]);
      WarpMma<T>(out_[2 * i + 1], weights, v[2], v[3]);
    }
  }

  __device__ void Publish(Shared<kDim>& shared, int warp) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = gpu::LaneSum<4>(sum_[half]);
      if (LaneColumn() == 0) shared.warps.stats[warp][LaneRow(half)] = {max_[half], sum};
      float* values = shared.warps.values[warp][LaneRow(half)] + LaneColumn();
#pragma unroll
      for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
        *reinterpret_cast<float2*>(values + chunk * kChunk) = {out_[chunk][2 * half],
                                                               out_[chunk][2 * half + 1]};
      }
    }
  }

 private:
  using Scores = float[2][4];

  __device__ static int LaneRow(int half) { return sm90::LaneIndex() / 4 + 8 * half; }
  __device__ static int LaneColumn() { return sm90::LaneIndex() % 4 * 2; }

  __device__ int64_t MaskRow(int half) const {
    const Row row = Row::Of(p_, item_.tile, item_.kv_head, first_row_ + LaneRow(half));
    return p_.mask.Row(item_.tile.sequence.index, row.head, row.query);
  }

  // Calls visit(score, half, key) on each of this lane's scores.
  template <typename Visit>
  __device__ static void ForEach(Scores& scores, int first_key, Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      visit(scores[i / 4][i % 4], i / 2 % 2, first_key + i / 4 * 8 + LaneColumn() + i % 2);
    }
  }

  __device__ void Score(int first_key, Scores& scores) const {
    ForEach(scores, first_key, [&](float& score, int, int) { score *= p_.scale; });
    if (p_.softcap > 0) {
      ForEach(scores, first_key,
              [&](float& score, int, int) { score = p_.softcap * tanhf(score / p_.softcap); });
    }
    const auto visible = [&](int half, int key) {
      return key >= first_visible_[half] && key < end_visible_[half];
    };
    if (p_.mask.present) {
      const int64_t mask_rows[2] = {MaskRow(0), MaskRow(1)};
      ForEach(scores, first_key, [&](float& score, int half, int key) {
        if (visible(half, key)) score = ApplyMask(p_.mask, mask_rows[half], key, score);
      });
    }
    ForEach(scores, first_key, [&](float& score, int half, int key) {
      if (!visible(half, key)) score = kHidden;
    });
  }

  // Makes the next MMA's left operand, and brings the sums so far to the same scale.
  __device__ void Weigh(const Scores& scores, uint32_t (&weights)[4]) {
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float max = max_[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) max = fmaxf(max, scores[i / 2][2 * half + i % 2]);
      max = gpu::LaneMax<4>(max);
      decay[half] = max == max_[half] ? 1 : __expf(max_[half] - max);
      max_[half] = max;
      sum_[half] *= decay[half];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float low = __expf(scores[i][2 * half] - SoftmaxShift(max));
        const float high = __expf(scores[i][2 * half + 1] - SoftmaxShift(max));
        sum_[half] += low + high;
        weights[2 * i + half] = gpu::Pack2<T>(low, high);
      }
    }
    if (__all_sync(~0U, decay[0] == 1 && decay[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out_[i / 4][i % 4] *= decay[i / 2 % 2];
  }

  const Params& p_;
  const Item& item_;
  int first_row_;
  int first_visible_[2];
  int end_visible_[2];
  uint32_t q_[kDim / 16][4];
  float max_[2] = {kHidden, kHidden};
  float sum_[2] = {};  // Over this lane's columns only.
  float out_[kDim / kChunk][4] = {};
};

// How many warps work on the same rows, each on its own keys: 4, 2 or 1.
__device__ inline int WarpsPerRow(const Tile& tile) {
  return tile.rows <= kWarpRows ? 4 : (tile.rows <= 2 * kWarpRows ? 2 : 1);
}

// Leaves each warp's result in shared.warps, once the block has synchronised.
template <typename T, int kDim>
__device__ void AttendToPiece(const Params& p, const Strides& rows, const Item& item,
                              Shared<kDim>& shared) {
  Loader<T, kDim> loader(p, rows, item);
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) loader.Issue(shared);

  const int warp = sm90::WarpIndex();
  const int sharing = WarpsPerRow(item.tile);
  WarpSoftmax<T, kDim> softmax(p, item, warp / sharing * kWarpRows);
  for (int step = 0, first = item.first_key; first < item.end_key; ++step, first += kStepKeys) {
    WaitCopies<kStages - 2>();
    __syncthreads();  // This step has landed, and every warp is done with the one before.
    loader.Issue(shared);
#pragma unroll 1
    for (int key = warp % sharing * kWarpKeys; key < kStepKeys; key += sharing * kWarpKeys) {
      softmax.Add(shared.KeyTile(step), shared.ValueTile(step), key, first + key);
    }
  }
  __syncthreads();
  softmax.Publish(shared, warp);
}

// Joins the warps' results, into the output if the piece is its tile's only one.
template <typename T, int kDim>
__device__ void StorePiece(const Params& p, const Schedule& s, const Item& item,
                           const Shared<kDim>& shared) {
  constexpr int kParts = kDim / Partial::kChannels;
  const int channel = static_cast<int>(threadIdx.x) % kParts * Partial::kChannels;
  if (channel >= p.value_dim) return;
  const Tile& tile = item.tile;
  const int sharing = WarpsPerRow(tile);
  for (int row = static_cast<int>(threadIdx.x) / kParts; row < tile.rows;
       row += kThreads / kParts) {
    Partial total;
    for (int i = 0; i < sharing; ++i) {
      const int warp = row / kWarpRows * sharing + i;
      const float2 stats = shared.warps.stats[warp][row % kWarpRows];
      const float* values = shared.warps.values[warp][row % kWarpRows] + channel;
      total.Add({stats.x, stats.y, *reinterpret_cast<const float4*>(values)});
    }
    if (tile.splits == 1) {
      total.Finish<T>(p, tile, Row::Of(p, tile, item.kv_head, row), channel);
    } else {
      total.Store(p, s, s.PartialRow(p, tile.first_partial + item.split, item.kv_head, row),
                  channel);
    }
  }
}

// As many as shared memory and registers allow.
template <int kDim>
inline constexpr int kBlocksPerProcessor = 256 / kDim;

// Persistent: each block takes items until none are left.
template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<kDim>)
    AttendToPieces(const Params p, const Schedule s, const Strides rows) {
  auto& shared = sm90::DynamicShared<Shared<kDim>>();
  sm90::LetNextKernelStart();
  sm90::WaitForEarlierKernel();
  const int items = s.counters->pieces * static_cast<int>(p.kv_heads);
  for (int index = static_cast<int>(blockIdx.x); index < items; index = shared.next_item) {
    const Item item = Item::At(p, s, index);
    AttendToPiece<T>(p, rows, item, shared);
    int taken = 0;
    if (threadIdx.x == 0) taken = atomicAdd(&s.counters->taken, 1);
    __syncthreads();
    StorePiece<T>(p, s, item, shared);
    if (threadIdx.x == 0) shared.next_item = static_cast<int>(gridDim.x) + taken;
    __syncthreads();
  }
}

}  // namespace kernelserve::attention::decode
