#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/sm90/gemm/operand.cuh"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90::gemm {
namespace {

using Piece = gpu::Vector<uint16_t>;

__global__ void RepackKernel(const uint16_t* __restrict__ from, Piece* __restrict__ to,
                             int64_t length, int64_t line_pieces, int64_t pieces) {
  PdlLaunchDependents();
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

constexpr int kSide = 32;  // Of the squares that are transposed.
constexpr int kTransposeThreads = 256;

// From [matrices,k,rows] to [matrices,rows,pitch].
__global__ void __launch_bounds__(kTransposeThreads)
    TransposeKernel(const float* __restrict__ from, float* __restrict__ to, int64_t rows, int64_t k,
                    int64_t pitch, int64_t squares) {
  __shared__ float square[kSide][kSide + 1];
  PdlLaunchDependents();
  const int lane = threadIdx.x % kSide;
  const int64_t across = CeilDiv(rows, kSide);
  const int64_t per_matrix = across * CeilDiv(k, kSide);
  for (int64_t index = blockIdx.x; index < squares; index += gridDim.x) {
    const int64_t matrix = index / per_matrix;
    const int64_t row = index % across * kSide;
    const int64_t depth = index % per_matrix / across * kSide;
#pragma unroll
    for (int first = 0; first < kSide; first += kTransposeThreads / kSide) {
      const int i = first + threadIdx.x / kSide;
      const bool inside = depth + i < k && row + lane < rows;
      square[i][lane] = inside ? from[(matrix * k + depth + i) * rows + row + lane] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kSide; first += kTransposeThreads / kSide) {
      const int i = first + threadIdx.x / kSide;
      if (row + i < rows && depth + lane < k) {
        to[(matrix * rows + row + i) * pitch + depth + lane] = square[lane][i];
      }
    }
    __syncthreads();
  }
}

Status LaunchTranspose(const void* data, const OperandLayout& layout, void* to, Stream* stream) {
  constexpr int64_t kMaxBlocks = int64_t{1} << 20;
  const int64_t squares = layout.matrices * CeilDiv(layout.rows, kSide) * CeilDiv(layout.k, kSide);
  return gpu::Launch(TransposeKernel, {std::min(squares, kMaxBlocks), kTransposeThreads}, stream,
                     static_cast<const float*>(data), static_cast<float*>(to), layout.rows,
                     layout.k, layout.pitch(), squares);
}

}  // namespace

Result<const void*> Repacked(const void* data, const OperandLayout& layout, void* scratch,
                             Stream* stream) {
  const int64_t pieces = layout.repacked_bytes() / sizeof(Piece);
  if (pieces == 0) return data;
  const int halves = layout.element_bytes / 2;  // An f32 is copied as two 16-bit values.
  KS_RETURN_IF_ERROR(layout.transposes
                         ? LaunchTranspose(data, layout, scratch, stream)
                         : gpu::Launch(RepackKernel, gpu::StridingGrid(pieces), stream,
                                       static_cast<const uint16_t*>(data),
                                       static_cast<Piece*>(scratch), halves * layout.length(),
                                       halves * layout.pitch() / Piece::kSize, pieces));
  return static_cast<const void*>(scratch);
}

}  // namespace kernelserve::sm90::gemm
