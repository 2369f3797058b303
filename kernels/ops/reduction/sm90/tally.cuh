// A statistic on its way from a thread's batches to the whole cluster.
#pragma once

#include <numbers>

#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/ops/reduction/sm90/held_share.cuh"

namespace kernelserve::reduction::clustered {

// Each value takes two of these. At full bandwidth 16-bit values cannot afford expf, and their
// rounding hides the difference.
template <typename T>
__device__ float Exp(float x) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  return std::is_same_v<T, float> ? expf(x) : sm90::FastExp2(x * kLog2E);
}

// The Partials of kColumns columns that have equally many values. kStatistic is kSoftmax, or for
// one column kMoments.
template <Statistic kStatistic, int kColumns>
class Tally {
 public:
  __device__ explicit Tally(const Partial& each = {Neutral(kStatistic), 0, 0})
      : count_(each.count) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      centers_[column] = each.center;
      spreads_[column] = each.spread;
    }
  }

  __device__ Partial operator[](int column) const {
    return {centers_[column], spreads_[column], count_};
  }

  // Value j of each pack is in column j % kColumns.
  template <typename T, int kPacks, int kValues>
  __device__ void AddExponentials(const Batch<kPacks, kValues>& batch) {
    const auto larger = [](float a, float b) { return FastLarger(a, b); };
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const float center = Fold(batch, column, centers_[column], larger, [](float x) { return x; });
      const float shift = ExpShift(center);
      spreads_[column] = spreads_[column] * Exp<T>(centers_[column] - shift) +
                         Sum(batch, column, [&](float x) { return Exp<T>(x - shift); });
      centers_[column] = center;
    }
    count_ += CountOf(batch);
  }

  // Of the values minus `pivot`. Unless `centered`, the moments are those around zero.
  template <int kPacks, int kValues>
  __device__ void AddMoments(const Batch<kPacks, kValues>& batch, float pivot, bool centered) {
    const float count = CountOf(batch);
    if (count == 0) return;
    const float sum = Sum(batch, 0, [&](float x) { return x - pivot; });
    const float mean = centered ? sum / count : 0;
    const float spread =
        Sum(batch, 0, [&](float x) { return (x - pivot - mean) * (x - pivot - mean); });
    *this = Tally(Combine(kStatistic, (*this)[0], {mean, spread, count}));
  }

  // Merges the lanes whose numbers differ only in the bits from `least` to below `end`, which are
  // powers of two. They all get the same result. All lanes of the warp must call.
  __device__ void MergeLanes(int least, int end) {
    const Tally own = *this;
    if (kMoments) centers_[0] *= count_;
#pragma unroll 1
    for (int distance = least; distance < end; distance *= 2) {
      count_ += Other(count_, distance);
#pragma unroll
      for (float& center : centers_) {
        const float other = Other(center, distance);
        center = kMoments ? center + other : FastLarger(center, other);
      }
    }
    if (kMoments) centers_[0] /= fmaxf(count_, 1);
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      spreads_[column] = SpreadAbout(kStatistic, own[column], centers_[column]);
    }
#pragma unroll 1
    for (int distance = least; distance < end; distance *= 2) {
#pragma unroll
      for (float& spread : spreads_) spread += Other(spread, distance);
    }
  }

 private:
  static constexpr bool kMoments = kStatistic == Statistic::kMoments;
  static_assert(!kMoments || kColumns == 1);

  __device__ static float Other(float value, int distance) {
    return gpu::ShuffleXor<sm90::kWarpSize>(value, distance);
  }

  template <int kPacks, int kValues>
  __device__ static float CountOf(const Batch<kPacks, kValues>& batch) {
    float count = 0;
#pragma unroll
    for (const Spot& spot : batch.spots) count += spot.exists ? kValues / kColumns : 0;
    return count;
  }

  // Joins term(x) over a column's values: a pack at a time, for accuracy.
  template <int kPacks, int kValues, typename Join, typename Term>
  __device__ static float Fold(const Batch<kPacks, kValues>& batch, int column, float total,
                               const Join& join, const Term& term) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float part = term(batch.packs[i].values[column]);
#pragma unroll
      for (int j = kColumns; j < kValues; j += kColumns) {
        part = join(part, term(batch.packs[i].values[column + j]));
      }
      total = batch.spots[i].exists ? join(total, part) : total;
    }
    return total;
  }

  template <int kPacks, int kValues, typename Term>
  __device__ static float Sum(const Batch<kPacks, kValues>& batch, int column, const Term& term) {
    return Fold(batch, column, 0, [](float a, float b) { return a + b; }, term);
  }

  float centers_[kColumns];
  float spreads_[kColumns];
  float count_;
};

// Merges load(0) to load(count - 1) for the first lane of a team. Both sizes are powers of two. All
// lanes of the warp must call.
template <Statistic kStatistic, typename Load>
__device__ Partial MergeInTeam(int team, int count, const Load& load) {
  Partial own = {Neutral(kStatistic), 0, 0};
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x) & (team - 1); i < count; i += team) {
    own = Combine(kStatistic, own, load(i));
  }
  Tally<kStatistic, 1> tally(own);
  tally.MergeLanes(1, min(team, count));
  return tally[0];
}

}  // namespace kernelserve::reduction::clustered
