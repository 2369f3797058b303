// The host as a device: ordinary memory, and streams that are threads.
#pragma once

#include <functional>
#include <memory>

#include "kernels/core/device.h"
#include "kernels/core/kernel.h"

namespace kernelserve {

std::unique_ptr<Device> MakeCpuDevice();

// What Stream::native() points to on the CPU.
class CpuStream : public Stream {
 public:
  virtual void Enqueue(std::function<void()> work) = 0;
};

// A launch that runs `body` on the stream's thread. It takes its memory from the workspace, and
// must not throw.
LaunchFn OnCpuStream(std::function<void(const LaunchArgs&)> body);

// Registers OP.cpu.
bool RegisterCpuKernel(const std::string& op, std::string doc, decltype(Kernel::plan) plan);

// Keeps the first report, from whichever thread.
void ReportError(ErrorWord* word, uint32_t code, int64_t position, int64_t value);

}  // namespace kernelserve
