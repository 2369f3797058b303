// Joins softmaxes over separate keys, always in the same order, so that results repeat bitwise.
#pragma once

#include "kernels/ops/attention/split/schedule.cuh"

namespace kernelserve::attention::decode {

inline constexpr int kPartialChannels = 4;

// The length of a row of Schedule::partial_values.
template <bool kAligned>
__host__ __device__ int PartialWidth(const Params& p) {
  return kAligned ? p.value_dim : RoundUp(p.value_dim, kPartialChannels);
}

// Four channels of one row, over some of its keys.
template <bool kAligned>
struct Partial {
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

  // Writes the output. The partial must cover all the row's keys.
  template <typename T>
  __device__ void Finish(const Params& p, const Tile& tile, Row row, int channel) const {
    const float inverse = 1 / sum;
    const uint2 packed = {gpu::Pack2<T>(values.x * inverse, values.y * inverse),
                          gpu::Pack2<T>(values.z * inverse, values.w * inverse)};
    T* out = static_cast<T*>(p.out) + row.Offset(tile, p.out_strides) + channel;
    if constexpr (kAligned) {
      *reinterpret_cast<uint2*>(out) = sum == 0 ? uint2{} : packed;
    } else {
#pragma unroll
      for (int i = 0; i < kPartialChannels; ++i) {
        const uint16_t bits = (i < 2 ? packed.x : packed.y) >> i % 2 * 16;
        if (channel + i < p.value_dim) reinterpret_cast<uint16_t*>(out)[i] = sum == 0 ? 0 : bits;
      }
    }
    if (channel == 0 && p.lse != nullptr) p.lse[row.Offset(tile, p.lse_strides)] = max + logf(sum);
  }

  __device__ void Store(const Params& p, const Schedule& s, int64_t row, int channel) const {
    if (channel == 0) s.partial_stats[row] = {max, sum};
    *reinterpret_cast<float4*>(s.partial_values + row * PartialWidth<kAligned>(p) + channel) =
        values;
  }

  // The result of `item`, which is the output if that is its tile's only split.
  template <typename T>
  __device__ void Deliver(const Params& p, const Schedule& s, const WorkItem& item, int row,
                          int channel) const {
    const Tile& tile = item.tile;
    if (tile.splits == 1) {
      Finish<T>(p, tile, Row::Of(p, tile, item.kv_head, row), channel);
    } else {
      Store(p, s, s.PartialRow(p, tile.first_partial + item.split, item.kv_head, row), channel);
    }
  }

  __device__ static Partial Load(const Params& p, const Schedule& s, int64_t row, int channel) {
    const float2 stats = s.partial_stats[row];
    return {stats.x, stats.y,
            *reinterpret_cast<const float4*>(s.partial_values + row * PartialWidth<kAligned>(p) +
                                             channel)};
  }

  __device__ Partial FromLane(int distance) const {
    const auto from = [=](float x) { return gpu::ShuffleXor<kSumLanes>(x, distance); };
    return {from(max), from(sum), {from(values.x), from(values.y), from(values.z), from(values.w)}};
  }
};

inline constexpr int kCombineThreads = 128;
inline constexpr int kWidestWarp = gpu::kBackend == Backend::kCuda ? 32 : 64;
// The splits that a thread loads at once, and the most neighbouring threads that share a row's.
inline constexpr int kCombineLoads = 4;
inline constexpr int kMaxSplitLanes = 8;

// A single long sequence has over a hundred splits, and little else to do in parallel.
__host__ __device__ inline int SplitLanes(int64_t most_splits) {
  int lanes = 1;
  while (lanes < kMaxSplitLanes && lanes * kCombineLoads < most_splits) lanes *= 2;
  return lanes;
}

// Some of the partials of four channels: those from `first` to `end`, by `step`.
template <bool kAligned>
__device__ inline Partial<kAligned> SumPartials(const Params& p, const Schedule& s, int kv_head,
                                                int row, int channel, int first, int end,
                                                int step) {
  Partial<kAligned> total;
  for (; first < end; first += kCombineLoads * step) {
    Partial<kAligned> loaded[kCombineLoads];
#pragma unroll
    for (int i = 0; i < kCombineLoads; ++i) {
      const int partial = first + i * step;
      if (partial >= end) continue;
      loaded[i] = Partial<kAligned>::Load(p, s, s.PartialRow(p, partial, kv_head, row), channel);
    }
#pragma unroll
    for (const auto& partial : loaded) total.Add(partial);
  }
  return total;
}

// Tasks count through split tiles, KV heads, rows, channels and lanes. All of a warp must call.
template <typename T, bool kAligned>
__device__ void Combine(const Params& p, const Schedule& s, int lanes, uint32_t task,
                        bool present) {
  const auto take = [&task](uint32_t count) {
    const uint32_t digit = task % count;
    task /= count;
    return static_cast<int>(digit);
  };
  const int lane = take(lanes);
  const int channel = take(PartialWidth<kAligned>(p) / kPartialChannels) * kPartialChannels;
  const int row = take(s.partial_rows);
  const int kv_head = take(p.kv_heads);
  const Tile tile = s.split_tiles[present ? task : 0];
  present = present && row < tile.rows;
  auto total = SumPartials<kAligned>(p, s, kv_head, row, channel, tile.first_partial + lane,
                                     present ? tile.first_partial + tile.splits : 0, lanes);
  for (int distance = 1; distance < lanes; distance *= 2) total.Add(total.FromLane(distance));
  if (present && lane == 0) {
    total.template Finish<T>(p, tile, Row::Of(p, tile, kv_head, row), channel);
  }
}

// Also checks the index inputs and fills the padding, in time that would otherwise go to waiting.
// That is safe: this kernel cannot start before MakeSchedule has waited for all earlier work.
// Static, as files that are compiled for different targets each need their own.
template <typename T, bool kAligned>
static __global__ void __launch_bounds__(kCombineThreads)
    CombineSplits(const Params p, const Schedule s) {
  gpu::PdlLaunchDependents();
  CheckAndPad(p, ForwardResults(p));
  gpu::PdlWait();
  const Counters counters = *s.counters;
  const int lanes = SplitLanes(counters.most_splits);
  const int64_t tasks = counters.split_tiles * p.kv_heads * s.partial_rows *
                        (PartialWidth<kAligned>(p) / kPartialChannels) * lanes;
  for (int64_t task = gpu::GlobalThread(); task < RoundUp(tasks, kWidestWarp);
       task += gpu::GridThreads()) {
    Combine<T, kAligned>(p, s, lanes, task, task < tasks);
  }
}

}  // namespace kernelserve::attention::decode
