// How the matrix-unit attention kernels share out their rows. A row is one query under one head,
// and a block takes a tile of the rows that read one KV head of one sequence.
#pragma once

#include <algorithm>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/mma/planning.cuh"

namespace kernelserve::attention {

struct QueryRow {
  int64_t q;  // Element offsets.
  int64_t out;
  int64_t lse;
  int64_t mask;
  int first_key;  // The keys that it sees, before the mask.
  int end_key;
};

// Row `row` of the tile that starts at `first_row`.
__device__ __forceinline__ QueryRow LocateRow(const Params& p, const Sequence& sequence,
                                              int64_t kv_head, int64_t first_row, int row) {
  const int64_t query = (first_row + row) / p.group;
  const int64_t head = (kv_head - query) * p.group + first_row + row;
  const Range keys = VisibleKeys(p, sequence, query);
  return {sequence.QueryOffset(p.q_strides, query, head),
          sequence.QueryOffset(p.out_strides, query, head),
          sequence.QueryOffset(p.lse_strides, query, head),
          p.mask.Row(sequence.index, head, query),
          static_cast<int>(keys.begin),
          static_cast<int>(keys.end)};
}

// The tiles of each KV head. It declines what the kernels' 32-bit counts cannot hold.
inline Result<int> CountRowTiles(const Params& p, int tile_rows) {
  if (p.max_keys > mma::kMaxDepth) return Decline("it takes at most 2^30 keys in a sequence");
  const int64_t tiles = QueryTiling{tile_rows, p.group}.Count(p);
  if (tiles > mma::kMaxTiles / std::max<int64_t>(p.kv_heads, 1)) {
    return Decline("it takes at most 2^22 tiles of queries");
  }
  return static_cast<int>(tiles);
}

// This block's tile. They go backwards, as the last tile of a causal sequence takes longest.
__device__ __forceinline__ QueryTiling::Tile OwnTile(const Params& p, int tile_rows, int tiles) {
  return QueryTiling{tile_rows, p.group}.Locate(p,
                                                tiles - 1 - static_cast<int>(blockIdx.x) % tiles);
}

__device__ __forceinline__ int OwnKvHead(int tiles) { return static_cast<int>(blockIdx.x) / tiles; }

// The share of the device that does useful work. A tile costs the same however few rows and
// channels it has, and few blocks leave processors idle.
inline double UsefulShare(const Params& p, int tile_rows, int width, int64_t blocks,
                          const DeviceInfo& device) {
  const auto share = [](int64_t used, int64_t all) {
    return static_cast<double>(Clamp(used, 1, all)) / static_cast<double>(all);
  };
  const int64_t rows = CeilDiv(p.total_queries(), std::max<int64_t>(p.batch, 1)) * p.group;
  return share(rows, tile_rows) * share(p.head_dim + p.value_dim, int64_t{2} * width) *
         share(blocks, device.processors);
}

}  // namespace kernelserve::attention
