// mse_loss and cross_entropy, as their kernels see them.
#pragma once

#include <cstdint>

#include "kernels/lib/id_range.h"
#include "kernels/lib/reduce/coefficients.h"

namespace kernelserve::reduction::loss {

enum Input : uint8_t { kX, kTarget };
enum Output : uint8_t { kOut, kGrad };

enum class Reduction : uint8_t { kNone, kSum, kMean };
Reduction ReductionOf(const Problem& problem);

// mse_loss: all elements as one row, and what their sum is divided by.
inline ReduceShape AllElements(const Problem& problem) {
  return {1, problem.input(kX).elements(), 1};
}
inline float MseDivisor(const Problem& problem) {
  return ReductionOf(problem) == Reduction::kMean ? static_cast<float>(problem.input(kX).elements())
                                                  : 1;
}

// One launch of cross_entropy. A row holds the logits of one sample.
struct CrossEntropyParams {
  ReduceShape shape;
  IdRange classes;
  TensorRef logits;
  const void* targets;
  CoefficientArrays softmax;  // From SoftmaxEpilogue.

  KS_HOST_DEVICE int64_t Target(int64_t row) const {
    return LoadIndex(targets, classes.dtype, row);
  }

  // Whether a sample with this target has a loss. A bad target has none, and is reported elsewhere.
  KS_HOST_DEVICE bool Counts(int64_t target) const {
    return classes.Holds(target) && !classes.Ignores(target);
  }

  template <typename Elements>
  KS_HOST_DEVICE float Loss(int64_t row, int64_t target) const {
    if (!Counts(target)) return 0;
    const float logit = Elements::Load(logits.data, logits.dtype, shape.Index(row, target));
    return softmax[row].shift - logit - softmax[row].offset;
  }

  // `scale` is 1, or for a mean 1 over the number of samples that count.
  KS_HOST_DEVICE float Gradient(float probability, int64_t position, int64_t target,
                                float scale) const {
    if (classes.Ignores(target)) return 0;
    return (position == target ? probability - 1 : probability) * scale;
  }
};

struct CrossEntropy {
  explicit CrossEntropy(const Problem& problem);

  CrossEntropyParams Bind(const LaunchArgs& args) const {
    return {shape, classes, operands.input(args, kX), args.inputs[kTarget], {shape, args}};
  }

  ReduceShape shape;
  IdRange classes;
  Operands operands;
};

}  // namespace kernelserve::reduction::loss
