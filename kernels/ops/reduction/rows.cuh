// Gathers dense lines. A team of threads holds a piece of one in registers, so that the second sum
// of a statistic, and often the map, need no second read.
#pragma once

#include "kernels/ops/reduction/team.cuh"

namespace kernelserve::reduction {

// Which piece a thread works on. An Index holds the number of any team.
template <typename Index>
struct RowPlace {
  __device__ RowPlace(const Job& job, const Cut& cut)
      : lane(static_cast<int>(threadIdx.x) & (cut.team - 1)) {
    const auto task = static_cast<Index>(gpu::GlobalThread() >> (__ffs(cut.team) - 1));
    const auto pieces = static_cast<Index>(cut.pieces);
    line = pieces == 1 ? task : task / pieces;
    piece = static_cast<int>(task - line * pieces);
    const int64_t start = piece * cut.piece_length;
    first = line * job.view.length + start;
    if (line < job.view.outer)
      size = static_cast<int>(min(job.view.length - start, cut.piece_length));
  }

  int lane;  // In its team.
  Index line;
  int piece;
  int64_t first;  // The piece's first element.
  int size = 0;   // Stays so for a team past the last line.
};

class RowPiece {
 public:
  __device__ RowPiece(const Job& job, const Cut& cut) : job_(job), cut_(cut), place_(job, cut) {}

  __device__ void Run() {
    const Statistic statistic = job_.statistic;
    // Only a statistic without a spread has pieces that take several turns.
    float center = Neutral(statistic);
    int start = 0;
    do {
      Load(start);
      if (statistic == Statistic::kMoments && !cut_.whole && place_.size > 0)
        Shift(Pivot(job_, place_.line % job_.groups));
      center = TakesMax(statistic) ? Larger(center, HeldMax()) : center + HeldSum();
      start += cut_.team * kHeld * kPack;
    } while (start < place_.size);
    Partial partial = {TeamReduce(center, cut_.team, TakesMax(statistic)), 0,
                       static_cast<float>(place_.size)};
    if (statistic == Statistic::kMoments && place_.size > 0) partial.center /= partial.count;
    if (HasSpread(statistic))
      partial.spread = TeamReduce(HeldSpread(partial.center), cut_.team, false);

    if (place_.line >= job_.lines()) return;
    if (!cut_.whole) {
      if (place_.lane == 0)
        cut_.partials[PartialIndex(job_, place_.line, cut_.pieces, place_.piece)] = partial;
      return;
    }
    const Norm norm = PlainNorm<gpu::DeviceElements>(job_, place_.line, partial);
    if (cut_.fused) Map(norm);
    if (place_.lane == 0) Publisher<gpu::DeviceElements>(job_, place_.line).Publish(partial, norm);
  }

 private:
  // Of this thread's pack number `i`, within a turn.
  __device__ int Position(int i) const { return (i * cut_.team + place_.lane) * kPack; }
  __device__ int Count(int i, int start = 0) const {
    return gpu::PackCount(place_.size - start - Position(i));
  }

  __device__ void Load(int start) {
    gpu::PackBits bits[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      bits[i] = gpu::FetchPack(job_.x.data, job_.x.dtype, place_.first + start + Position(i),
                               Count(i, start));
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int count = Count(i, start);
      held_[i] = gpu::DecodePack(bits[i], job_.x.dtype);
      Subtract(job_, place_.first + start + Position(i), count, held_[i]);
      if (count == kPack || !TakesMax(job_.statistic)) continue;
#pragma unroll
      for (int j = 0; j < kPack; ++j) held_[i].values[j] = j < count ? held_[i].values[j] : kLowest;
    }
  }

  __device__ void Shift(float by) {
#pragma unroll
    for (int i = 0; i < kHeld * kPack; ++i) {
      if (i % kPack < Count(i / kPack)) held_[i / kPack].values[i % kPack] -= by;
    }
  }

  // The sum of term(value, pack, place in the pack), a pack at a time for accuracy.
  template <typename Term>
  __device__ float Sum(const Term& term) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kPack; ++j) sum += term(held_[i].values[j], i, j);
      total += sum;
    }
    return total;
  }

  __device__ float HeldSum() {
    if (job_.statistic == Statistic::kSquares) return Sum([](float x, int, int) { return x * x; });
    return Sum([](float x, int, int) { return x; });
  }

  __device__ float HeldMax() const {
    float max = kLowest;
#pragma unroll
    for (int i = 0; i < kHeld * kPack; ++i) max = Larger(max, held_[i / kPack].values[i % kPack]);
    return max;
  }

  // Leaves the deviations or the exponentials in place of the values, for the map.
  __device__ float HeldSpread(float center) {
    if (job_.statistic == Statistic::kSoftmax) {
      return Sum([shift = ExpShift(center)](float& x, int, int) { return x = expf(x - shift); });
    }
    return Sum([&](float& x, int i, int j) {
      x = j < Count(i) ? x - center : 0;
      return x * x;
    });
  }

  __device__ void Map(Norm norm) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (Count(i) == 0) break;
#pragma unroll
      for (float& value : held_[i].values) value *= norm.scale;
      StoreMapped(job_, place_.first + Position(i), Position(i), Count(i), held_[i]);
    }
  }

  const Job& job_;
  const Cut& cut_;
  const RowPlace<int64_t> place_;
  Pack held_[kHeld];
};

}  // namespace kernelserve::reduction
