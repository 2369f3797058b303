// What the kernels of split products share on the host: the calls that they take, and their inputs.
#pragma once

#include "kernels/ops/trimul/pipeline.h"
#include "kernels/ops/trimul/steps.cuh"

namespace kernelserve::trimul::f32 {

struct Tensors {
  const float* inputs[kInputCount];  // Null where absent.
  Array mask;
  float* out;
  int d;
  int h;
  Params p;

  __device__ float Bias(int weight, int channel) const {
    return inputs[weight + 1] != nullptr ? inputs[weight + 1][channel] : 0;
  }
};

inline Status DeclineAllButExactF32(const Problem& problem) {
  const Params p = ParamsOf(problem);
  if (!p.exact) return Decline("it is for precision=exact");
  bool all_f32 = p.out_dtype == DType::kF32;
  for (int i = 0; i < kInputCount; ++i) {
    all_f32 &= i == kMask || !problem.has_input(i) || problem.input(i).dtype == DType::kF32;
  }
  return all_f32 ? Status() : Decline("it needs x, the weights and the output in f32");
}

// Runs the pipeline's steps through Launcher(tensors, stream, extra...).
template <typename Launcher, typename... Extra>
LaunchFn LaunchWith(const Problem& problem, const Pipeline& pipeline, Extra... extra) {
  const Params p = ParamsOf(problem);
  const DType mask_dtype = problem.has_input(kMask) ? problem.input(kMask).dtype : DType::kF32;
  return [=](const LaunchArgs& args) {
    Tensors tensors = {.mask = {args.inputs[kMask], mask_dtype},
                       .out = static_cast<float*>(args.outputs[kOut]),
                       .d = static_cast<int>(p.d),
                       .h = static_cast<int>(p.h),
                       .p = p};
    for (int i = 0; i < kInputCount; ++i) {
      tensors.inputs[i] = static_cast<const float*>(args.inputs[i]);
    }
    LaunchedSteps<Launcher> steps(tensors, args.stream, extra...);
    pipeline.Run(args, steps);
    return steps.status();
  };
}

}  // namespace kernelserve::trimul::f32
