#include "kernels/backends/compare.h"
#include "kernels/backends/gpu/launch.cuh"

namespace kernelserve::gpu {
namespace {

constexpr int kPiece = sizeof(uint4);

__device__ bool Aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kPiece == 0;
}

// The quick test that nearly every piece passes.
__device__ bool WholePieceMatches(const Comparison& c, int64_t begin) {
  if (begin + kPiece > c.bytes || !Aligned(c.data) || !Aligned(c.original)) return false;
  const uint32_t word = c.value * 0x01010101U;
  const uint4 got = *reinterpret_cast<const uint4*>(c.data + begin);
  const uint4 want = c.original != nullptr ? *reinterpret_cast<const uint4*>(c.original + begin)
                                           : uint4{word, word, word, word};
  return got.x == want.x && got.y == want.y && got.z == want.z && got.w == want.w;
}

__global__ void CompareKernel(Comparison c) {
  Difference found = {};
  for (int64_t begin = GlobalThread() * kPiece; begin < c.bytes; begin += GridThreads() * kPiece) {
    if (WholePieceMatches(c, begin)) continue;
    for (int64_t i = begin; i < begin + kPiece && i < c.bytes; ++i) {
      if (c.data[i] == (c.original != nullptr ? c.original[i] : std::byte{c.value})) continue;
      if (found.bytes++ == 0) found.inverted_first = ~i;
    }
  }
  if (found.bytes == 0) return;
  atomicAdd(&c.difference->bytes, found.bytes);
  atomicMax(&c.difference->inverted_first, found.inverted_first);
}

const bool kRegistered = RegisterCompare(kBackend, [](Stream& stream, const Comparison& c) {
  return Launch(CompareKernel, StridingGrid(CeilDiv(c.bytes, 4 * kPiece)), &stream, c);
});

}  // namespace
}  // namespace kernelserve::gpu
