#include "kernels/backends/gpu/launch.cuh"
#include "kernels/backends/sm90/sync.cuh"
#include "kernels/ops/gemm/sm90/factor.cuh"

namespace kernelserve::sm90::matmul {
namespace {

using Piece = gpu::Vector<uint16_t>;

__global__ void RepackKernel(const uint16_t* __restrict__ from, Piece* __restrict__ to,
                             int64_t length, int64_t line_pieces, int64_t pieces) {
  LetNextKernelStart();
  for (int64_t index = gpu::GlobalThread(); index < pieces; index += gpu::GridThreads()) {
    const int64_t line = index / line_pieces;
    const int64_t first = (index - line * line_pieces) * Piece::kSize;
    Piece piece;
#pragma unroll
    for (int i = 0; i < Piece::kSize; ++i) {
      piece.values[i] = first + i < length ? from[line * length + first + i] : 0;
    }
    to[index] = piece;
  }
}

}  // namespace

Result<const void*> Repacked(const void* data, const FactorLayout& layout, void* scratch,
                             Stream* stream) {
  const int64_t pieces = layout.repacked_bytes() / sizeof(Piece);
  if (pieces == 0) return data;
  KS_RETURN_IF_ERROR(gpu::Launch(RepackKernel, gpu::StridingGrid(pieces), stream,
                                 static_cast<const uint16_t*>(data), static_cast<Piece*>(scratch),
                                 layout.length(), layout.pitch() / Piece::kSize, pieces));
  return static_cast<const void*>(scratch);
}

}  // namespace kernelserve::sm90::matmul
