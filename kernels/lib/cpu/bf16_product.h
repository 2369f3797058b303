// Products of bf16 matrices with f32 sums, on the CPU's bf16 instructions, through oneDNN.
#pragma once

#include <cstdint>

#include "kernels/lib/cpu/blas.h"

namespace kernelserve {

using Bf16View = MatrixViewOf<uint16_t>;
using Bf16Product = MatrixProductOf<uint16_t>;

// Whether MultiplyBf16 is faster at these sizes than converting to f32. It never is on a CPU
// without bf16 instructions, or where oneDNN cannot be loaded.
bool Bf16IsFaster(int64_t m, int64_t n, int64_t k);

// The instructions take and give subnormals as 0. So an operand with values small enough to meet
// that is multiplied in f32, unless the caller knows that those of `a` do not matter.
enum class TinyValuesOfA : uint8_t { kMatter, kNegligible };

// As Multiply. It is right for any sizes and on any CPU.
void MultiplyBf16(const Bf16Product& product, TinyValuesOfA tiny = TinyValuesOfA::kMatter);

// What libkernelserve_onednn.so exports. The first gives null on a CPU without bf16 instructions,
// and the second false if it failed.
using OneDnnMultiplyFn = bool(const Bf16Product&);
extern "C" OneDnnMultiplyFn* KernelserveOpenOneDnn();

}  // namespace kernelserve
