// Kernels' names, for profiles and messages.
#pragma once

#include <string>

namespace kernelserve {

// A function's name alone, from its mangled symbol: "GemmKernel". It leaves out namespaces and
// arguments of both kinds. An empty symbol gives "kernel".
std::string ShortKernelName(const std::string& symbol);

}  // namespace kernelserve
