// How the Hopper kernels of softmax and the norms divide a tensor among clusters.
//
// A cluster takes one tile, which is made of equally long contiguous segments:
//   a row          one segment
//   a channel      a segment in each image, for batch_norm
//   a column tile  a few neighbouring columns, with a segment of up to 128 bytes for each position
// The tile's 16-byte vectors are numbered from its first segment to its last, and each block of the
// cluster takes an equal range of them. It works through its range in steps, of kStepVectors for
// each thread, and keeps as many steps as fit in shared memory, one in each stage.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "kernels/lib/reduce/shape.h"

namespace kernelserve::reduction {

inline constexpr int kVectorBytes = 16;
inline constexpr int kStepVectors = 4;
inline constexpr int kStepsInFlight = 3;  // Asked for, and not yet used.
inline constexpr int kStateBytes = 12;    // The most that a state or its coefficients take.

struct ClusterConfig {
  int blocks_per_sm;     // With several, one block's loads overlap another's stores.
  int threads;           // A power of two, from 128 to kMaxThreads.
  int max_cluster;       // A power of two, up to 16.
  int column_bytes = 0;  // The width of a column tile, a power of two; 0 for rows and channels.

  std::string name() const {
    return StrCat(blocks_per_sm, "x", threads, "_c", max_cluster,
                  column_bytes == 0 ? "" : StrCat("_w", column_bytes));
  }
};

struct TileShape {
  int64_t count = 0;  // Of tiles in the tensor.
  int columns = 1;    // The results of one tile.
  int segments = 0;
  int segment_vectors = 0;
  uint32_t segment_length = 0;  // In elements, as is the stride.
  uint32_t segment_stride = 0;
  // For channels: umulhi(n, magic) >> magic_shift is n / segment_vectors, for any int n.
  uint32_t magic = 0;
  int magic_shift = 0;

  KS_HOST_DEVICE int vectors() const { return segments * segment_vectors; }
};

struct ClusterPlan {
  ClusterConfig config;
  TileShape tile;
  int cluster = 1;        // Its blocks.
  int block_vectors = 0;  // A multiple of 32.
  int steps = 0;
  int stages = 0;             // If there are fewer than steps, the other steps are read twice.
  int prologue_steps = 0;     // Those that a block asks for as it starts.
  int prefetch_distance = 0;  // A block prefetches its range of the tile this much later; or 0.

  bool holds_tile() const { return stages == steps; }
  int64_t blocks() const { return tile.count * cluster; }

  // Shared memory starts with a state for each column from each warp, then one from the block, and
  // then each column's coefficients. The stages follow.
  KS_HOST_DEVICE int scratch_bytes() const {
    return RoundUp((config.threads / 32 + 2) * tile.columns * kStateBytes, 128);
  }
  int shared_bytes() const {
    return scratch_bytes() +
           std::min(block_vectors, stages * kStepVectors * config.threads) * kVectorBytes;
  }
};

struct ClusterKernel {
  enum class Tiles : uint8_t { kRows, kRowsOrColumns, kChannels };

  std::string op;
  Tiles tiles;
  Result<ReduceShape> (*shape)(const Problem&);  // Or it declines.
  LaunchFn (*launch)(const Problem&, const ClusterPlan&);
};

// Registers OP.sm90, which goes before the portable kernel where it is faster.
bool RegisterClusterKernel(const ClusterKernel& kernel);

}  // namespace kernelserve::reduction
