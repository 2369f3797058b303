// A decode block's work item, its shared memory, and the copies that fill it.
#pragma once

#include "kernels/backends/sm90/tile.cuh"
#include "kernels/ops/attention/sm90/decode_ptx.cuh"
#include "kernels/ops/attention/sm90/decode_schedule.cuh"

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

}  // namespace kernelserve::attention::decode
