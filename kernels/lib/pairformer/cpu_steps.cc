#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/lib/pairformer/steps.h"

namespace kernelserve::pairformer {
namespace {

struct OneLane : HostElements {
  int64_t index = 0;
  int64_t count = 1;

  static float Sum(float value) { return value; }

  static Run LoadRun(TensorRef from, int64_t first, int length) {
    Run run = {};
    for (int i = 0; i < length; ++i) run.values[i] = Load(from.data, from.dtype, first + i);
    return run;
  }

  static void StoreRun(TensorRef to, int64_t first, int length, const Run& run) {
    for (int i = 0; i < length; ++i) Store(to.data, to.dtype, first + i, run.values[i]);
  }
};

Status RunOnCpu(const LaunchArgs& args, const Step& any) {
  const auto run = [](const auto& step) {
    const int64_t grain = CeilDiv(1 << 14, step.lines.width);
    ParallelRanges(step.lines.count(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) step(OneLane(), step.lines[line]);
    });
  };
  return OnCpuStream([=](const LaunchArgs&) { std::visit(run, any); })(args);
}

}  // namespace

bool RegisterOnCpu(const std::string& op, const char* doc, Composition plan) {
  return RegisterCpuKernel(op, doc, std::bind_front(plan, RunOnCpu));
}

}  // namespace kernelserve::pairformer
