// The arithmetic of a job, for host and device code.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/ops/reduction/op.h"

namespace kernelserve::reduction {

inline constexpr float kLowest = -INFINITY;

// The statistic of some elements.
template <typename Real>
struct PartialOf {
  Real center;  // Their sum, maximum or mean.
  Real spread;  // The second sum of kMoments and kSoftmax.
  Real count;
};
using Partial = PartialOf<float>;

KS_HOST_DEVICE constexpr bool TakesMax(Statistic statistic) {
  return statistic == Statistic::kMax || statistic == Statistic::kSoftmax;
}

KS_HOST_DEVICE constexpr bool HasSpread(Statistic statistic) {
  return statistic == Statistic::kMoments || statistic == Statistic::kSoftmax;
}

// The center of no elements.
KS_HOST_DEVICE constexpr float Neutral(Statistic statistic) {
  return TakesMax(statistic) ? kLowest : 0;
}

// Unlike fmax, this keeps a NaN.
template <typename Real>
KS_HOST_DEVICE Real Larger(Real a, Real b) {
  return a > b || std::isnan(a) ? a : b;
}

// What to subtract before exp: a piece that is all -Inf must not make a NaN.
template <typename Real>
KS_HOST_DEVICE Real ExpShift(Real max) {
  return max == kLowest ? 0 : max;
}

template <typename Real>
KS_HOST_DEVICE PartialOf<Real> Combine(Statistic statistic, const PartialOf<Real>& a,
                                       const PartialOf<Real>& b) {
  if (b.count == 0) return a;
  if (a.count == 0) return b;
  const Real count = a.count + b.count;
  if (statistic == Statistic::kMoments) {
    // Through the difference of the means, which stays accurate however large they are.
    const Real gap = b.center - a.center;
    const Real share = b.count / count;
    return {a.center + gap * share, a.spread + b.spread + gap * gap * a.count * share, count};
  }
  if (!TakesMax(statistic)) return {a.center + b.center, 0, count};
  const Real max = Larger(a.center, b.center);
  if (statistic == Statistic::kMax) return {max, 0, count};
  const Real shift = ExpShift(max);
  return {max, a.spread * std::exp(a.center - shift) + b.spread * std::exp(b.center - shift),
          count};
}

// What `part` adds to the spread of a whole whose center is `center`.
KS_HOST_DEVICE inline float SpreadAbout(Statistic statistic, const Partial& part, float center) {
  if (part.count == 0) return 0;
  const float gap = part.center - ExpShift(center);
  return statistic == Statistic::kMoments ? part.spread + part.count * gap * gap
                                          : part.spread * expf(gap);
}

// Where the partial of one piece of a line lies, so that those of a group are neighbours.
KS_HOST_DEVICE inline int64_t PartialIndex(const Job& job, int64_t line, int64_t pieces,
                                           int64_t piece) {
  if (job.groups == job.lines()) return line * pieces + piece;
  return (line % job.groups * job.lines_per_group() + line / job.groups) * pieces + piece;
}

struct Norm {
  float shift = 0;
  float scale = 1;
  float offset = 0;
};

KS_HOST_DEVICE inline float Divisor(const Job& job) {
  return job.counted_divisor.present() ? *job.counted_divisor.floats() : job.divisor;
}

KS_HOST_DEVICE inline Norm SoftmaxNorm(const Partial& total) {
  return {ExpShift(total.center), 1 / total.spread};
}

// Of a group whose statistic is `total`, before any weight or bias.
template <typename Elements>
KS_HOST_DEVICE Norm PlainNorm(const Job& job, int64_t group, const Partial& total) {
  if (job.statistic == Statistic::kSoftmax) return SoftmaxNorm(total);
  float mean = total.count == 0 ? NAN : total.center;
  float variance = total.spread / total.count;
  if (job.statistic == Statistic::kSquares) {
    mean = 0;
    variance = total.center / total.count;
  } else if (job.statistic == Statistic::kGiven) {
    mean = Elements::Load(job.running_mean.data, job.running_mean.dtype, group);
    variance = Elements::Load(job.running_var.data, job.running_var.dtype, group);
  }
  return {mean, 1 / sqrtf(variance + job.eps)};
}

// `norm` with the weight and the bias that a whole group shares, if the job has such.
template <typename Elements>
KS_HOST_DEVICE Norm WithGroupFactors(const Job& job, int64_t group, Norm norm) {
  if (!job.affine_by_group) return norm;
  if (job.weight.present()) norm.scale *= Elements::Load(job.weight.data, job.weight.dtype, group);
  if (job.bias.present()) norm.offset = Elements::Load(job.bias.data, job.bias.dtype, group);
  return norm;
}

// Writes a group's results, given its statistic and its PlainNorm.
template <typename Elements>
class Publisher {
 public:
  KS_HOST_DEVICE Publisher(const Job& job, int64_t group) : job_(job), group_(group) {}

  KS_HOST_DEVICE void Publish(const Partial& total, Norm norm) const {
    if (job_.target.present()) {
      PublishLoss(total, norm);
    } else if (job_.reduced.present()) {
      Put(job_.reduced, total.center / Divisor(job_));
    }
    PublishNorm(norm);
    if (job_.affine_by_group) PublishRunning(total);
    if (!job_.shifts.present()) return;
    norm = WithGroupFactors<Elements>(job_, group_, norm);
    job_.shifts.floats()[group_] = norm.shift;
    job_.scales.floats()[group_] = norm.scale;
    job_.offsets.floats()[group_] = norm.offset;
  }

  // The parts of Publish that concern the norms' outputs.
  KS_HOST_DEVICE void PublishNorm(Norm norm) const {
    Put(job_.mean, norm.shift);
    Put(job_.rstd, norm.scale);
  }
  KS_HOST_DEVICE void PublishRunning(const Partial& total) const {
    Blend(job_.running_mean, job_.new_running_mean, total, total.center);
    Blend(job_.running_var, job_.new_running_var, total, total.spread / (total.count - 1));
  }

 private:
  KS_HOST_DEVICE float Get(const Array& array) const {
    return Elements::Load(array.data, array.dtype, group_);
  }
  KS_HOST_DEVICE void Put(const Array& array, float value) const {
    if (array.present()) Elements::Store(array.data, array.dtype, group_, value);
  }

  // Without elements, as when the statistics are given, the running value stays.
  KS_HOST_DEVICE void Blend(const Array& old, const Array& blended, const Partial& total,
                            float value) const {
    if (!blended.present()) return;
    const float share = job_.momentum;
    Put(blended, total.count == 0 ? Get(old) : (1 - share) * Get(old) + share * value);
  }

  KS_HOST_DEVICE void PublishLoss(const Partial& total, Norm norm) const {
    const int64_t id = LoadIndex(job_.target.data, job_.target.dtype, group_);
    const bool counted = job_.classes.Holds(id) && !job_.classes.Ignores(id);
    float loss = 0;
    if (counted) {
      const auto [outer, length, inner] = job_.view;
      const int64_t at = (group_ / inner * length + id) * inner + group_ % inner;
      loss = norm.shift - Elements::Load(job_.x.data, job_.x.dtype, at) + logf(total.spread);
    }
    Put(job_.reduced, loss);
    Put(job_.counted, counted ? 1 : 0);
  }

  const Job& job_;
  int64_t group_;
};

template <typename Elements>
KS_HOST_DEVICE void Publish(const Job& job, int64_t group, const Partial& total) {
  Publisher<Elements>(job, group).Publish(total, PlainNorm<Elements>(job, group, total));
}

KS_HOST_DEVICE inline float Mapped(Formula formula, float x, Norm norm) {
  if (formula == Formula::kSquare) return x * x;
  if (formula == Formula::kExp) return expf(x - norm.shift) * norm.scale;
  return (x - norm.shift) * norm.scale + norm.offset;
}

// cross_entropy's gradient at class `position`, from its probability. `gain` is 1 / Divisor(job).
KS_HOST_DEVICE inline float LossGradient(const Job& job, float probability, int64_t position,
                                         int64_t target, float gain) {
  if (job.classes.Ignores(target)) return 0;
  return (position == target ? probability - 1 : probability) * gain;
}

}  // namespace kernelserve::reduction
