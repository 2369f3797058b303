#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/lib/pairformer/cpu_lanes.h"

namespace kernelserve::pairformer {

Status RunOnCpu(const LaunchArgs& args, const Step& any) {
  return OnCpuStream([=](const LaunchArgs&) {
    std::visit([](const auto& step) { RunLinesOnHost(step); }, any);
  })(args);
}

bool RegisterOnCpu(const std::string& op, const char* doc, Composition plan) {
  return RegisterCpuKernel(op, doc, std::bind_front(plan, RunOnCpu));
}

}  // namespace kernelserve::pairformer
