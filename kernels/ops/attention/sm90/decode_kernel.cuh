// Attention's forward kernel for few queries against many keys, as in Flash-Decoding. It is bound
// by reading the keys, so those are split over the whole device.
//
// A row is one query under one head, and a tile is up to 64 rows that share a KV head. A persistent
// block of four warps takes one split of a tile's keys at a time. All warps have the same role:
// they copy K and V into a ring of three stages with cp.async, and multiply with mma.sync, whose 16
// rows suit few queries better than wgmma's 64. One __syncthreads in each step guards the ring.
//
// With up to 16 rows, each warp takes a quarter of every step's keys. With more, the warps share
// out the rows instead, so the keys are still read once.
//
// The file goes from shared memory through the loads and a warp's softmax to the kernel.
// split/schedule.cuh makes the splits before it, and split/combine.cuh joins their results after
// it.
#pragma once

#include <type_traits>

#include "kernels/lib/mma/sm80_ptx.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/tile.cuh"
#include "kernels/ops/attention/sm90/decode_unaligned.h"
#include "kernels/ops/attention/split/combine.cuh"

namespace kernelserve::attention::decode {

// ---- Shared memory, and a block's work ----

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * sm90::kWarpSize;
inline constexpr int kStages = 3;
// One MMA's rows, and the keys that a warp takes at once.
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpKeys = kStepKeys / kWarps;

// kDim is at least D and Dv. Channels beyond those are zero.
template <int kDim>
struct SharedStorage {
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

// What shifting a step's keys and values into place needs beside the ring.
template <int kDim>
struct UnalignedStorage : SharedStorage<kDim> {
  uint4 last_chunks[kStages][2][kStepKeys];  // Those that a tile has no room for.
  int rows[kStages][kStepKeys];
};

// Unless kAligned, D or Dv is not a multiple of kChunk.
template <int kDim, bool kAligned>
using StorageFor = std::conditional_t<kAligned, SharedStorage<kDim>, UnalignedStorage<kDim>>;

// A tile is one swizzled panel for each 64 channels.
__device__ inline uint32_t ChunkOffset(int key, int chunk) {
  return chunk / 8 * kStepKeys * sm90::kRowBytes + sm90::SwizzledOffset(key, chunk % 8);
}

// ---- The loads ----

// Fills the ring, a step for each call of Issue. Each warp copies kWarpKeys of a step's keys.
// Keys past the split's end are not read but zeroed, as whatever lies there may be NaN.
// `rows` are the strides of both k and v in rows, each one head of one token.
template <typename T, int kDim>
class Loader {
 public:
  __device__ Loader(const Params& p, const Strides& rows, const WorkItem& item)
      : p_(p), rows_(rows), item_(item), page_(FetchPage()) {}

  __device__ void Issue(const SharedStorage<kDim>& shared) {
    const int chunk = sm90::LaneIndex() % kChunks;
    const auto copy = [&](uint32_t to, const void* tensor, int dim, int row) {
      const bool present = row >= 0 && chunk * kChunk < dim;
      const int64_t offset = present ? int64_t{row} * dim + chunk * kChunk : 0;
      sm90::CopyAsync(to, static_cast<const T*>(tensor) + offset, present ? 16 : 0);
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
    EndStep();
  }

  // Copies the chunks around each row. Align must follow, once they have landed.
  __device__ void Issue(UnalignedStorage<kDim>& shared) {
    const int lane = sm90::LaneIndex();
    const auto copy = [&](uint32_t to, bool values, int row, int chunk) {
      const RawChunk raw = RawChunk::Of(row, values ? p_.value_dim : p_.head_dim, chunk);
      sm90::CopyAsync(to, static_cast<const T*>(values ? p_.v : p_.k) + raw.offset, 2 * raw.count);
    };
    if (item_.first_key + step_ * kStepKeys < item_.end_key) {
      const int own_row = OwnRow();
#pragma unroll 4
      for (int pass = 0; pass < kWarpKeys / kKeysPerPass; ++pass) {
        const int key = pass * kKeysPerPass + lane / kChunks;
        const int row = __shfl_sync(~0U, own_row, key);
        const uint32_t offset = ChunkOffset(WarpFirstKey() + key, lane % kChunks);
        copy(shared.KeyTile(step_) + offset, false, row, lane % kChunks);
        copy(shared.ValueTile(step_) + offset, true, row, lane % kChunks);
      }
      // Two lanes have located each key: one sees to its last chunk of k, and one to that of v.
      const int key = WarpFirstKey() + lane % kWarpKeys;
      const int values = lane / kWarpKeys;
      copy(sm90::SharedAddress(&shared.last_chunks[step_ % kStages][values][key]), values != 0,
           own_row, kChunks);
      if (values == 0) shared.rows[step_ % kStages][key] = own_row;
    }
    EndStep();
  }

  // Shifts the rows that this warp copied, after each lane has waited for its copies. A pass takes
  // whole rows, so only the lanes of one pass can overwrite what another has yet to read.
  __device__ void Align(UnalignedStorage<kDim>& shared, int step) const {
    const int chunk = sm90::LaneIndex() % kChunks;
    __syncwarp();
#pragma unroll(kDim <= 128 ? 2 : 1)  // The widest has no registers to spare.
    for (int pass = 0; pass < kWarpKeys / kKeysPerPass; ++pass) {
      const int key = WarpFirstKey() + pass * kKeysPerPass + sm90::LaneIndex() / kChunks;
      const int row = shared.rows[step % kStages][key];
      const uint32_t tiles[] = {shared.KeyTile(step), shared.ValueTile(step)};
      uint32_t low[2][4];
      uint32_t high[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t last = sm90::SharedAddress(&shared.last_chunks[step % kStages][i][key]);
        sm90::LoadShared(low[i], tiles[i] + ChunkOffset(key, chunk));
        sm90::LoadShared(high[i],
                         chunk + 1 < kChunks ? tiles[i] + ChunkOffset(key, chunk + 1) : last);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ShiftDown(low[i], high[i], RowShift(row, i == 0 ? p_.head_dim : p_.value_dim));
        sm90::StoreShared(tiles[i] + ChunkOffset(key, chunk), low[i]);
      }
    }
  }

 private:
  static constexpr int kChunks = kDim / kChunk;
  static constexpr int kKeysPerPass = sm90::kWarpSize / kChunks;

  __device__ void EndStep() {
    sm90::CommitCopies();
    ++step_;
    page_ = FetchPage();
  }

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

  // The row of OwnKey, or -1 past the split's end.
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
  const WorkItem& item_;
  int step_ = 0;
  int page_;
};

// ---- A warp's products and online softmax ----

// The online softmax of one warp's kWarpRows rows, in the registers of WarpMma: each lane has a
// part of two rows, called its halves.
template <typename T, int kDim, bool kAligned>
class WarpSoftmax {
 public:
  __device__ WarpSoftmax(const Params& p, const WorkItem& item, int first_row)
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
        if constexpr (kAligned) {
          q_[chunk / 2][chunk % 2 * 2 + half] =
              present && chunk * kChunk < p.head_dim
                  ? *reinterpret_cast<const uint32_t*>(q + chunk * kChunk)
                  : 0;
        } else {
          q_[chunk / 2][chunk % 2 * 2 + half] = LoadPair(
              q + chunk * kChunk, present ? p.head_dim - LaneColumn() - chunk * kChunk : 0);
        }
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
      sm80::WarpMma<T>(scores[0], q_[i], k[0], k[1]);
      sm80::WarpMma<T>(scores[1], q_[i], k[2], k[3]);
    }
    ScaleAndMask(first_key, scores);
    uint32_t probs[4];
    ToProbabilities(scores, probs);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t v[4];
      sm90::LoadMatrices<true>(v,
                               value_tile + ChunkOffset(tile_key + lane % 16, 2 * i + lane / 16));
      sm80::WarpMma<T>(accum_o_[2 * i], probs, v[0], v[1]);
      sm80::WarpMma<T>(accum_o_[2 * i + 1], probs, v[2], v[3]);
    }
  }

  __device__ void Publish(SharedStorage<kDim>& shared, int warp) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = gpu::LaneSum<4>(row_sum_[half]);
      if (LaneColumn() == 0) shared.warps.stats[warp][LaneRow(half)] = {row_max_[half], sum};
      float* values = shared.warps.values[warp][LaneRow(half)] + LaneColumn();
#pragma unroll
      for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
        *reinterpret_cast<float2*>(values + chunk * kChunk) = {accum_o_[chunk][2 * half],
                                                               accum_o_[chunk][2 * half + 1]};
      }
    }
  }

 private:
  using Scores = float[2][4];

  __device__ static int LaneRow(int half) { return sm90::LaneIndex() / 4 + 8 * half; }
  __device__ static int LaneColumn() { return sm90::LaneIndex() % 4 * 2; }

  // Zeros stand for the values from `count` on.
  __device__ static uint32_t LoadPair(const T* values, int count) {
    const auto* bits = reinterpret_cast<const uint16_t*>(values);
    return (count > 0 ? bits[0] : 0U) | (count > 1 ? bits[1] : 0U) << 16;
  }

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

  __device__ void ScaleAndMask(int first_key, Scores& scores) const {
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

  // Makes the next MMA's left operand, and brings the accumulators to the same scale.
  __device__ void ToProbabilities(const Scores& scores, uint32_t (&probs)[4]) {
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float max = row_max_[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) max = fmaxf(max, scores[i / 2][2 * half + i % 2]);
      max = gpu::LaneMax<4>(max);
      rescale[half] = max == row_max_[half] ? 1 : __expf(row_max_[half] - max);
      row_max_[half] = max;
      row_sum_[half] *= rescale[half];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float low = __expf(scores[i][2 * half] - SoftmaxShift(max));
        const float high = __expf(scores[i][2 * half + 1] - SoftmaxShift(max));
        row_sum_[half] += low + high;
        probs[2 * i + half] = gpu::Pack2<T>(low, high);
      }
    }
    if (__all_sync(~0U, rescale[0] == 1 && rescale[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) accum_o_[i / 4][i % 4] *= rescale[i / 2 % 2];
  }

  const Params& p_;
  const WorkItem& item_;
  int first_row_;
  int first_visible_[2];
  int end_visible_[2];
  uint32_t q_[kDim / 16][4];
  float row_max_[2] = {kHidden, kHidden};
  float row_sum_[2] = {};  // Over this lane's columns only.
  float accum_o_[kDim / kChunk][4] = {};
};

// ---- The main loop, the epilogue and the kernel ----

// How many warps work on the same rows, each on its own keys: 4, 2 or 1.
__device__ inline int WarpsPerRow(const Tile& tile) {
  return tile.rows <= kWarpRows ? 4 : (tile.rows <= 2 * kWarpRows ? 2 : 1);
}

// Leaves each warp's result in shared.warps, once the block has synchronised.
template <typename T, int kDim, bool kAligned>
__device__ void AttendToSplit(const Params& p, const Strides& rows, const WorkItem& item,
                              StorageFor<kDim, kAligned>& shared) {
  Loader<T, kDim> loader(p, rows, item);
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) loader.Issue(shared);

  const int warp = sm90::WarpIndex();
  const int sharing = WarpsPerRow(item.tile);
  WarpSoftmax<T, kDim, kAligned> softmax(p, item, warp / sharing * kWarpRows);
  for (int step = 0, first = item.first_key; first < item.end_key; ++step, first += kStepKeys) {
    sm90::WaitCopies<kStages - 2>();
    if constexpr (!kAligned) loader.Align(shared, step);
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

// Joins the warps' results, into the output if the split is its tile's only one.
template <typename T, int kDim, bool kAligned>
__device__ void StoreSplit(const Params& p, const Schedule& s, const WorkItem& item,
                           const SharedStorage<kDim>& shared) {
  constexpr int kParts = kDim / kPartialChannels;
  const int channel = static_cast<int>(threadIdx.x) % kParts * kPartialChannels;
  if (channel >= p.value_dim) return;
  const Tile& tile = item.tile;
  const int sharing = WarpsPerRow(tile);
  for (int row = static_cast<int>(threadIdx.x) / kParts; row < tile.rows;
       row += kThreads / kParts) {
    Partial<kAligned> total;
    for (int i = 0; i < sharing; ++i) {
      const int warp = row / kWarpRows * sharing + i;
      const float2 stats = shared.warps.stats[warp][row % kWarpRows];
      const float* values = shared.warps.values[warp][row % kWarpRows] + channel;
      total.Add({stats.x, stats.y, *reinterpret_cast<const float4*>(values)});
    }
    total.template Deliver<T>(p, s, item, row, channel);
  }
}

// As many as shared memory and registers allow.
template <int kDim>
inline constexpr int kBlocksPerProcessor = 256 / kDim;

// Persistent: each block takes items until none are left.
template <typename T, int kDim, bool kAligned>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<kDim>)
    AttendToSplits(const Params p, const Schedule s, const Strides rows) {
  auto& shared = sm90::DynamicShared<StorageFor<kDim, kAligned>>();
  sm90::PdlLaunchDependents();
  sm90::PdlWait();
  const int items = s.counters->total_splits * static_cast<int>(p.kv_heads);
  for (int index = static_cast<int>(blockIdx.x); index < items; index = shared.next_item) {
    const WorkItem item = WorkItem::At(p, s, index);
    AttendToSplit<T, kDim, kAligned>(p, rows, item, shared);
    int taken = 0;
    if (threadIdx.x == 0) taken = atomicAdd(&s.counters->taken, 1);
    __syncthreads();
    StoreSplit<T, kDim, kAligned>(p, s, item, shared);
    if (threadIdx.x == 0) shared.next_item = static_cast<int>(gridDim.x) + taken;
    __syncthreads();
  }
}

}  // namespace kernelserve::attention::decode
