// The kernel of any operator whose first output has the bytes of its first input.
#pragma once

#include <string>

namespace kernelserve::copy {

// Registers "<op>.cpu" and "<op>.portable". They use the stream's own copy, and need no device
// code.
bool RegisterCopyKernels(const std::string& op) noexcept;

}  // namespace kernelserve::copy
