// RowPiece for one dtype, in half the registers. It publishes only plain sums and maxima and
// what a fused map needs, and leaves the rest to the merge.
#pragma once

#include "kernels/ops/reduction/rows.cuh"
#include "kernels/ops/reduction/typed.cuh"

namespace kernelserve::reduction {

template <typename T>
class TypedRowPiece {
 public:
  __device__ TypedRowPiece(const Job& job, const Cut& cut)
      : job_(job), cut_(cut), place_(job, cut) {}

  __device__ void Run() {
    if (cut_.only_maps) {
      if (place_.size == 0) return;
      MapPublished();
    } else {
      const bool holds = cut_.fused || HasSpread(job_.statistic);
      if (holds) Load();
      const Partial partial =
          !holds ? Stream() : (job_.statistic == Statistic::kSoftmax ? Softmax() : Moments());
      if (place_.size == 0) return;
      if (!cut_.fused) return Report(partial);
      MapFused(partial);
    }
    Store();
  }

 private:
  __device__ int Step() const { return cut_.team * kPack; }

  __device__ const T* x() const { return static_cast<const T*>(job_.x.data) + place_.first; }

  // Of this thread's first element.
  __device__ int Position() const {
    const int lane = place_.lane;
    return cut_.combed ? (lane & -kCombStep) * kPerThread + lane % kCombStep : lane * kPack;
  }

  // Those that begin within `left` elements of `first`.
  __device__ void LoadPacks(const T* first, int left, bool last_use) {
    count_ = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) count_ += i * Step() < left ? kPack : 0;
    LoadHeld(first, Step(), count_ / kPack, last_use, held_);
  }

  // A piece that the team holds whole.
  __device__ void Load() {
    const int left = place_.size - Position();
    const T* const first = x() + Position();
    if (!cut_.combed) return LoadPacks(first, left, false);
    count_ = CeilDiv(left, kCombStep);
#pragma unroll
    for (int i = 0; i < kPerThread; i += kPack) {
      held_[i / kPack] = LoadComb(first + i * kCombStep, count_ - i);
    }
  }

  // Sets the held values that do not exist, which are loaded as zeros.
  __device__ void Pad(float padding) {
    if (count_ >= kPerThread) return;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (i >= count_) held_[i / kPack].values[i % kPack] = padding;
    }
  }

  __device__ void Shift(float by) {
    Update([by](float x) { return x - by; });
    Pad(0);
  }

  template <typename Function>
  __device__ void Update(const Function& function) {
#pragma unroll
    for (int i = 0; i < kHeld * kPack; ++i) {
      float& value = held_[i / kPack].values[i % kPack];
      value = function(value);
    }
  }

  // A pack at a time, for accuracy.
  template <bool kSquares>
  __device__ float HeldSum() const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      float sum = 0;
#pragma unroll
      for (const float value : held_[i].values) sum += kSquares ? value * value : value;
      total += sum;
    }
    return total;
  }

  __device__ float HeldMax() {
    Pad(kLowest);
    float max = kLowest;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) max = FastLarger(max, held_[i / kPack].values[i % kPack]);
    return max;
  }

  // A statistic without a spread, in as many turns as the piece needs. Places do not matter here,
  // so even a ragged piece is read as packs. The few elements around those take a thread each.
  __device__ Partial Stream() {
    static_assert(kCombStep >= 2 * kPack, "A ragged piece has a team of at least kCombStep.");
    const Statistic statistic = job_.statistic;
    const int head = min(static_cast<int>(-place_.first & (kPack - 1)), place_.size);
    const int packed = (place_.size - head) & -kPack;
    const int loose_at = place_.lane < head ? place_.lane : place_.lane + packed;
    const bool has_loose = loose_at < place_.size;
    const T loose = has_loose ? x()[loose_at] : T();

    float center = Neutral(statistic);
#pragma unroll 1
    for (int start = 0; start < packed; start += kHeld * Step()) {
      const int position = start + place_.lane * kPack;
      LoadPacks(x() + head + position, packed - position, cut_.last_use);
      if (statistic == Statistic::kMax) {
        center = FastLarger(center, HeldMax());
      } else {
        center += statistic == Statistic::kSquares ? HeldSum<true>() : HeldSum<false>();
      }
    }
    if (has_loose) {
      const float value = gpu::ToFloat(loose);
      const float term = statistic == Statistic::kSquares ? value * value : value;
      center = statistic == Statistic::kMax ? FastLarger(center, value) : center + term;
    }
    return {TeamReduce(center, cut_.team, TakesMax(statistic)), 0, static_cast<float>(place_.size)};
  }

  // These two leave the exponentials or the deviations in place of the values, for the map.
  __device__ Partial Softmax() {
    const float max = TeamReduce(HeldMax(), cut_.team, true);
    Update([shift = ExpShift(max)](float x) { return expf(x - shift); });
    return {max, TeamReduce(HeldSum<false>(), cut_.team, false), static_cast<float>(place_.size)};
  }

  // kSquares counts as the moments around zero.
  __device__ Partial Moments() {
    const auto count = static_cast<float>(place_.size);
    float mean = 0;
    if (job_.statistic == Statistic::kMoments) {
      if (!cut_.whole && place_.size > 0) {
        Shift(gpu::ToFloat(static_cast<const T*>(job_.x.data)[Group() * job_.view.length]));
      }
      mean = TeamReduce(HeldSum<false>(), cut_.team, false) / count;
      Shift(mean);
    }
    return {mean, TeamReduce(HeldSum<true>(), cut_.team, false), count};
  }

  __device__ uint32_t Group() const { return place_.line % static_cast<uint32_t>(job_.groups); }

  __device__ void Report(const Partial& partial) const {
    if (place_.lane != 0) return;
    if (cut_.whole) return StoreReduced(job_, place_.line, partial.center);
    cut_.partials[PartialIndex(job_, place_.line, cut_.pieces, place_.piece)] = partial;
  }

  __device__ void MapFused(const Partial& total) {
    const bool softmax = job_.statistic == Statistic::kSoftmax;
    const float scale = 1 / (softmax ? total.spread : sqrtf(total.spread / total.count + job_.eps));
    if (place_.lane == 0 && job_.mean.present()) job_.mean.floats()[place_.line] = total.center;
    if (place_.lane == 0 && job_.rstd.present()) job_.rstd.floats()[place_.line] = scale;
    Update([scale](float x) { return x * scale; });
  }

  __device__ void MapPublished() {
    Load();
    const uint32_t group = Group();
    const Norm norm = {job_.shifts.floats()[group], job_.scales.floats()[group],
                       job_.offsets.floats()[group]};
    if (job_.formula == Formula::kExp) {
      Update([&](float x) { return Mapped(Formula::kExp, x, norm); });
    } else {
      Update([&](float x) { return Mapped(Formula::kAffine, x, norm); });
    }
  }

  // Combines each value with the element of `array`, which is f32 or T, at its position.
  template <typename Combine>
  __device__ void Apply(const Array& array, const Combine& combine) {
    if (!array.present() || job_.affine_by_group) return;
    const auto apply = [&]<typename U>(const U* elements) {
      elements += int64_t{place_.piece} * (kHeld * Step()) + Position();
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i * kPack >= count_) break;
        const Pack other =
            cut_.combed
                ? LoadComb(elements + i * kPack * kCombStep, count_ - i * kPack)
                : gpu::DecodePack(gpu::FetchWholePack(elements + i * Step(), gpu::kDTypeOf<U>, 0),
                                  gpu::kDTypeOf<U>);
#pragma unroll
        for (int j = 0; j < kPack; ++j)
          held_[i].values[j] = combine(held_[i].values[j], other.values[j]);
      }
    };
    if (std::is_same_v<T, float> || array.dtype == DType::kF32) return apply(array.floats());
    apply(static_cast<const T*>(array.data));
  }

  __device__ void Store() {
    Apply(job_.weight, [](float x, float weight) { return x * weight; });
    Apply(job_.bias, [](float x, float bias) { return x + bias; });
    T* const first = static_cast<T*>(job_.mapped.data) + place_.first + Position();
    if (cut_.combed) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i < count_)
          first[i * kCombStep] = gpu::FromFloat<T>(held_[i / kPack].values[i % kPack]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i * kPack < count_)
        gpu::StoreWholePack(first + i * Step(), gpu::kDTypeOf<T>, 0, held_[i]);
    }
  }

  const Job& job_;
  const Cut& cut_;
  const RowPlace<uint32_t> place_;
  int count_ = 0;  // The held values below this number exist.
  Pack held_[kHeld];
};

}  // namespace kernelserve::reduction
