// A decode block's work item, its shared memory, and the copies that fill it.
#pragma once

#include <type_traits>

#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/lib/sm90/tile.cuh"
#include "kernels/ops/attention/sm90/decode_ptx.cuh"
#include "kernels/ops/attention/sm90/decode_schedule.cuh"
#include "kernels/ops/attention/sm90/decode_unaligned.h"

namespace kernelserve::attention::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * sm90::kWarpSize;
inline constexpr int kStages = 3;
// One MMA's rows, and the keys that a warp takes at once.
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpKeys = kStepKeys / kWarps;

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

// What shifting a step's keys and values into place needs beside the ring.
template <int kDim>
struct UnalignedShared : Shared<kDim> {
  uint4 last_chunks[kStages][2][kStepKeys];  // Those that a tile has no room for.
  int rows[kStages][kStepKeys];
};

// Unless kAligned, D or Dv is not a multiple of kChunk.
template <int kDim, bool kAligned>
using SharedFor = std::conditional_t<kAligned, Shared<kDim>, UnalignedShared<kDim>>;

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
  __device__ void Issue(UnalignedShared<kDim>& shared) {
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
  __device__ void Align(UnalignedShared<kDim>& shared, int step) const {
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

}  // namespace kernelserve::attention::decode
