// A tensor's data with its dtype, for kernels that choose the dtype at run time.
#pragma once

#include <array>

#include "kernels/core/kernel.h"

namespace kernelserve {

struct TensorRef {
  void* data = nullptr;  // Null for an absent input or output.
  DType dtype = DType::kF32;
};

// The dtypes of a problem's inputs and outputs, which a plan keeps to make each launch's
// TensorRefs.
class Operands {
 public:
  explicit Operands(const Problem& problem) {
    inputs_.fill(DType::kF32);
    outputs_.fill(DType::kF32);
    for (int i = 0; i < std::ssize(problem.inputs); ++i) {
      if (problem.has_input(i)) inputs_[i] = problem.input(i).dtype;
    }
    for (int i = 0; i < std::ssize(problem.outputs); ++i) {
      if (problem.has_output(i)) outputs_[i] = problem.output(i).dtype;
    }
  }

  TensorRef input(const LaunchArgs& args, int i) const { return {args.inputs[i], inputs_[i]}; }
  TensorRef output(const LaunchArgs& args, int i) const { return {args.outputs[i], outputs_[i]}; }

 private:
  std::array<DType, kMaxInputs> inputs_;
  std::array<DType, kMaxOutputs> outputs_;
};

}  // namespace kernelserve
