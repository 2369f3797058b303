// Joins softmaxes over separate keys, always in the same order, so that results repeat bitwise.
#pragma once

#include "kernels/ops/attention/sm90/decode_schedule.cuh"

namespace kernelserve::attention::decode {

// Four channels of one row, over some of its keys.
struct Partial {
  static constexpr int kChannels = 4;

  float max = kHidden;
  float sum = 0;
  float4 values = {};

  __device__ void Add(const Partial& other) {
    const float joint = fmaxf(max, other.max);
    const float own = __expf(max - SoftmaxShift(joint));
    const float theirs = __expf(other.max - SoftmaxShift(joint));
    max = joint;
    sum = own * sum + theirs * other.sum;
    values = {own * values.x + theirs * other.values.x, own * values.y + theirs * other.values.y,
              own * values.z + theirs * other.values.z, own * values.w + theirs * other.values.w};
  }

  // Once it covers all the row's keys.
  template <typename T>
  __device__ void Finish(const Params& p, const Tile& tile, Row row, int channel) const {
    const float inverse = 1 / sum;
    const uint2 packed = {gpu::Pack2<T>(values.x * inverse, values.y * inverse),
                          gpu::Pack2<T>(values.z * inverse, values.w * inverse)};
    T* out = static_cast<T*>(p.out) + row.Offset(tile, p.out_strides) + channel;
    *reinterpret_cast<uint2*>(out) = sum == 0 ? uint2{} : packed;
    if (channel == 0 && p.lse != nullptr) p.lse[row.Offset(tile, p.lse_strides)] = max + logf(sum);
  }

  __device__ void Store(const Params& p, const Schedule& s, int64_t row, int channel) const {
    if (channel == 0) s.partial_stats[row] = {max, sum};
    *reinterpret_cast<float4*>(s.partial_values + row * p.value_dim + channel) = values;
  }

  __device__ static Partial Load(const Params& p, const Schedule& s, int64_t row, int channel) {
    const float2 stats = s.partial_stats[row];
    return {stats.x, stats.y,
            *reinterpret_cast<const float4*>(s.partial_values + row * p.value_dim + channel)};
  }

  __device__ Partial FromLane(int distance) const {
    const auto from = [=](float x) { return __shfl_xor_sync(~0U, x, distance); };
    return {from(max), from(sum), {from(values.x), from(values.y), from(values.z), from(values.w)}};
  }
};

// A warp merges a run of one row's channels. Its lanes share out the splits too, as a single
// long sequence has over a hundred of them and little else to do in parallel.
inline constexpr int kMergeThreads = 128;
inline constexpr int kMergeChannels = 16;

template <typename T>
__device__ void MergeRun(const Params& p, const Schedule& s, const Tile& tile, int kv_head, int row,
                         int first_channel) {
  constexpr int kChannelLanes = kMergeChannels / Partial::kChannels;
  constexpr int kSplitLanes = sm90::kWarpSize / kChannelLanes;
  constexpr int kInFlight = 4;
  const int channel = first_channel + sm90::LaneIndex() % kChannelLanes * Partial::kChannels;
  const int splits = channel < p.value_dim ? tile.splits : 0;
  Partial total;
  for (int first = sm90::LaneIndex() / kChannelLanes; first < splits;
       first += kInFlight * kSplitLanes) {
    Partial loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int split = first + i * kSplitLanes;
      if (split >= splits) continue;
      loaded[i] =
          Partial::Load(p, s, s.PartialRow(p, tile.first_partial + split, kv_head, row), channel);
    }
#pragma unroll
    for (const Partial& partial : loaded) total.Add(partial);
  }
#pragma unroll
  for (int distance = kChannelLanes; distance < sm90::kWarpSize; distance *= 2) {
    total.Add(total.FromLane(distance));
  }
  if (sm90::LaneIndex() < kChannelLanes && channel < p.value_dim) {
    total.Finish<T>(p, tile, Row::Of(p, tile, kv_head, row), channel);
  }
}

// Also checks the index inputs, in time that would otherwise go to waiting. They are safe to read
// early: this kernel cannot start before MakeSchedule has, which waits for all earlier work.
template <typename T>
__global__ void __launch_bounds__(kMergeThreads) MergeSplits(const Params p, const Schedule s) {
  CheckIndicesOnGrid(p);
  sm90::WaitForEarlierKernel();
  const int runs = CeilDiv(p.value_dim, kMergeChannels);
  const auto kv_heads = static_cast<int>(p.kv_heads);
  const int tasks = s.counters->split_tiles * kv_heads * s.partial_rows * runs;
  for (auto task = static_cast<int>(gpu::GlobalThread() / sm90::kWarpSize); task < tasks;
       task += static_cast<int>(gpu::GridThreads() / sm90::kWarpSize)) {
    const int row = task / runs % s.partial_rows;
    const int tile_head = task / runs / s.partial_rows;
    const Tile tile = s.tiles[s.split_tiles[tile_head / kv_heads]];
    if (row < tile.rows)
      MergeRun<T>(p, s, tile, tile_head % kv_heads, row, task % runs * kMergeChannels);
  }
}

}  // namespace kernelserve::attention::decode
