// What the host and the device sides of the Hopper backward pass agree on.
//
// A task owns a tile of keys of one KV head, and keeps their dk and dv in registers while it steps
// through the tiles of queries that see them. Each step adds its share of dq to f32 sums in the
// workspace.
#pragma once

#include <span>

#include "kernels/ops/attention/sequence.h"
#include "kernels/ops/attention/sm90/prefill.h"

namespace kernelserve::relatives::backward {

namespace prefill = attention::prefill;

inline constexpr int kGroups = 2;  // Consumer warpgroups.
inline constexpr int kTileKeys = kGroups * prefill::kGroupRows;
inline constexpr int kThreads = (kGroups + 1) * 128;

// The compile-time sizes of one kernel. Smaller heads are filled up with zeros as they load.
struct Shape {
  int channels;  // Of q, k and v: 64 or 128.
  int queries;   // In a tile.
  int stages;    // Tiles of q, and of d_out, in shared memory.

  // A warpgroup computes a part of each step's dq, transposed: 64 channels by this many queries.
  KS_HOST_DEVICE constexpr int part_queries() const {
    return queries * channels / (kGroups * prefill::kChunkColumns);
  }
  KS_HOST_DEVICE constexpr int PartChannel(int group) const {
    return group * prefill::kChunkColumns % channels;
  }
  KS_HOST_DEVICE constexpr int PartQuery(int group) const {
    return group * part_queries() % queries;
  }

  // The floats that one tile of queries has in Args::sums.
  KS_HOST_DEVICE constexpr int sums() const { return queries * channels; }

  // A tile's words in Args::statistics: three arrays over its queries, and then its Scoring.
  KS_HOST_DEVICE constexpr int minus_lse_at() const { return 0; }  // In base 2.
  KS_HOST_DEVICE constexpr int minus_delta_at() const { return queries; }
  KS_HOST_DEVICE constexpr int row_max_at() const { return 2 * queries; }
  KS_HOST_DEVICE constexpr int scoring_at() const { return 3 * queries; }
  KS_HOST_DEVICE constexpr int statistics() const { return scoring_at() + 4; }  // Whole 16 bytes.
};

// How the scores of a tile of queries become probabilities.
enum Scoring : uint8_t {
  kSoftmax,
  kSilu,
  kCappedSoftmax,
  // Some query's lse has lost its sum (see statistics.h). Its row maximum is subtracted before the
  // scale is applied, and its lse is that of the differences. The tile's other queries keep their
  // lse, with a maximum of 0.
  kShiftedSoftmax,
};

struct Args {
  prefill::TokenMap q, k, v, d_out;
  attention::Params p;     // Its `out` and `lse` are read, in the softmax heads.
  attention::Params keys;  // The stored keys in the place of the queries, for the schedule.
  prefill::Schedule schedule;
  attention::IndexArray num_targets;
  prefill::Pointwise pointwise;
  int softmax_heads;
  // A score that gets weight 0 and slope 0.
  float hidden;
  // Multiplies the finished gradients. It takes over the silu's gain, which could make f16 weights
  // subnormal, unless softmax heads share the sums.
  float late_gain;
  float scale_over_cap;  // If there is a softcap.

  // Each tile of queries of each head has a slot: head * query_tiles + its QueryTiling number.
  int query_tiles;
  // In the order of the accumulators: by warp, then by four registers, then by lane.
  float* sums;
  float* statistics;  // See Shape.

  const void* d_out_data;
  void* dq;
  void* dk;
  void* dv;
};

struct Variant {
  Shape shape;
  void (*kernel)(Args);
  int shared_bytes;
};

// From the narrowest heads to the widest.
std::span<const Variant> Variants(DType dtype);

// Before the main kernel: writes the statistics, and clears the sums and schedule.claimed.
Status LaunchPreparing(const Args& args, const Shape& shape, Stream* stream);
// After it: scales and rounds the sums into dq.
Status LaunchRounding(const Args& args, const Shape& shape, Stream* stream);

}  // namespace kernelserve::relatives::backward
