#include "kernels/lib/cpu/bf16_product.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "kernels/backends/module_path.h"
#include "kernels/lib/cpu/row_math.h"
#include "kernels/lib/cpu/tiled_gemm.h"

namespace kernelserve {
namespace {

// Below these, oneDNN's copies into panels and its cost for each call outweigh what it saves.
constexpr int64_t kLeastBf16Side = 8;
constexpr double kLeastBf16Volume = 64 * 64 * 64;

// The module is loaded late, and only where it helps, since it brings an OpenMP runtime into the
// process. A PyTorch that is imported by then keeps its own.
OneDnnMultiplyFn* LoadOneDnn() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx512bf16")) return nullptr;
  void* module = dlopen(ModulePath("onednn").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (void* open = module == nullptr ? nullptr : dlsym(module, "KernelserveOpenOneDnn")) {
    return reinterpret_cast<decltype(&KernelserveOpenOneDnn)>(open)();
  }
#endif
  return nullptr;
}

OneDnnMultiplyFn* OneDnn() {
  static OneDnnMultiplyFn* const multiply = LoadOneDnn();
  return multiply;
}

// oneDNN's generated code may hold an offset in 32 bits.
bool OffsetsFit(const Bf16Product& p) {
  const int64_t stride = std::max({p.a.stride, p.b.stride, p.out_stride, int64_t{1}});
  return std::max({p.m, p.n, p.k}) <= (int64_t{1} << 29) / stride;
}

// Products of values from 2^-56 up are multiples of 2^-126, so no sum of them is subnormal.
bool HasTinyValue(Bf16View view, int64_t rows, int64_t columns) {
  constexpr uint16_t kLeastBits = (127 - 56) << 7;
  if (view.transposed) std::swap(rows, columns);
  return row_math::LeastNonZeroBits(view.data, rows, columns, view.stride) < kLeastBits;
}

// The rare way, in blocks that fit on the stack.
void MultiplyInF32(const Bf16Product& p) {
  constexpr int64_t kSide = 96;
  const auto lines = [](const uint16_t* data, int64_t stride, bool along_depth) {
    return DenseOperand(data, DType::kBF16, 0, along_depth ? stride : 1, along_depth ? 1 : stride);
  };
  const GemmOperand a = lines(p.a.data, p.a.stride, !p.a.transposed);
  const GemmOperand b = lines(p.b.data, p.b.stride, p.b.transposed);
  const auto block = [](int64_t first, int64_t size) {
    return IndexRange{first, std::min(+kSide, size - first)};
  };
  // NOLINTNEXTLINE(*-member-init): filled before each use.
  alignas(64) std::array<std::array<float, kSide * kSide>, 2> buffers;
  for (int64_t j = 0; j < p.n; j += kSide) {
    for (int64_t l = 0; l == 0 || l < p.k; l += kSide) {
      MatrixView right = b(block(j, p.n), block(l, p.k), buffers[1].data());
      right.transposed = !right.transposed;
      for (int64_t i = 0; i < p.m; i += kSide) {
        Multiply({.m = block(i, p.m).count,
                  .n = block(j, p.n).count,
                  .k = block(l, p.k).count,
                  .a = a(block(i, p.m), block(l, p.k), buffers[0].data()),
                  .b = right,
                  .out = p.out + i * p.out_stride + j,
                  .out_stride = p.out_stride,
                  .accumulate = p.accumulate || l > 0});
      }
    }
  }
}

}  // namespace

bool Bf16IsFaster(int64_t m, int64_t n, int64_t k) {
  const double volume = static_cast<double>(m) * static_cast<double>(n) * static_cast<double>(k);
  return std::min({m, n, k}) >= kLeastBf16Side && volume >= kLeastBf16Volume && OneDnn() != nullptr;
}

void MultiplyBf16(const Bf16Product& product, TinyValuesOfA tiny) {
  const Bf16Product& p = product;
  const bool done = Bf16IsFaster(p.m, p.n, p.k) && OffsetsFit(p) &&
                    (tiny == TinyValuesOfA::kNegligible || !HasTinyValue(p.a, p.m, p.k)) &&
                    !HasTinyValue(p.b, p.k, p.n) && OneDnn()(p);
  if (!done) MultiplyInF32(p);
}

}  // namespace kernelserve
