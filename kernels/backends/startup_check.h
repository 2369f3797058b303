// Checks, before they are chosen, the tuned kernels that have never run on a kind of card.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "kernels/core/process.h"
#include "kernels/core/registry.h"

namespace kernelserve {

// The kernels that would be chosen ahead of the portable ones on a GPU other than Hopper, which is
// the only kind that they are tested on. Call it before plug-ins add theirs.
std::vector<std::string> UntriedKernels(const Registry& registry, const DeviceInfo& device);

struct StartupCheck {
  std::filesystem::path selftest = ProgramBesideThis("kernelserve-selftest");
  std::chrono::milliseconds timeout = std::chrono::minutes(3);  // For each kernel.
  std::function<bool()> cancelled = [] { return false; };
};

// Runs one kernel's small cases, and says why if they do not pass. They run in a process of their
// own, because only its end clears a fault or stops a hung kernel.
Status CheckKernel(const std::string& kernel, const DeviceInfo& device,
                   const StartupCheck& check = {});

}  // namespace kernelserve
