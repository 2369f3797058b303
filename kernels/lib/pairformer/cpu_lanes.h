// Running steps on the host, where one thread takes a whole line.
#pragma once

#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/lib/cpu/row_math.h"
#include "kernels/lib/pairformer/steps.h"

namespace kernelserve::pairformer {

struct OneLane : HostElements {
  int64_t index = 0;
  int64_t count = 1;

  static float Sum(float value) { return value; }
  static float Max(float value) { return value; }

  static Run LoadRun(TensorRef from, int64_t first, int length) {
    Run run = {};
    row_math::Load(from.data, from.dtype, first, row_math::Row(run.values, length));
    return run;
  }

  static void StoreRun(TensorRef to, int64_t first, int length, const Run& run) {
    row_math::Store(std::span(run.values, length), to.data, to.dtype, first);
  }
};

template <typename Work>
void RunLinesOnHost(const Work& step) {
  const int64_t grain = CeilDiv(1 << 14, step.lines.width);
  ParallelRanges(step.lines.count(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) step(OneLane(), step.lines[line]);
  });
}

// The CPU's StepRunner.
Status RunOnCpu(const LaunchArgs& args, const Step& any);

}  // namespace kernelserve::pairformer
