// embedding_backward.portable: a merge sort of the tokens, and then two levels of sums. The first
// level keeps a row that most tokens name from being one thread's work.
#include <bit>
#include <utility>

#include "kernels/lib/gpu/id_check.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/embedding_backward/op.h"

namespace kernelserve::embedding_backward {
namespace {

using gpu::kPack;
using gpu::Pack;

// The first place from `begin` on whose token is not below `token`; at most `end`.
__device__ int64_t LowerBound(const Token* sorted, int64_t begin, int64_t end, const Token& token) {
  while (begin < end) {
    const int64_t middle = (begin + end) / 2;
    if (sorted[middle] < token) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

// A bad id is sorted like any other, and then matches no row.
__global__ void ListTokensKernel(const IdRange range, const void* ids, Token* tokens,
                                 ErrorWord* error) {
  gpu::CheckIdsOnGrid(range, ids, error);
  for (int64_t i = gpu::GlobalThread(); i < range.count; i += gpu::GridThreads()) {
    tokens[i] = {LoadIndex(ids, range.dtype, i), i};
  }
}

// Merges neighbouring sorted runs, whose length is a power of two. A token's new place is the sum
// of its ranks in the two.
__global__ void MergeTokensKernel(const Token* from, Token* to, int64_t count, int64_t run) {
  for (int64_t i = gpu::GlobalThread(); i < count; i += gpu::GridThreads()) {
    const int64_t other = (i & -run) ^ run;
    const int64_t end = other + run < count ? other + run : count;
    to[(i & ~run) + LowerBound(from, other, end, from[i]) - other] = from[i];
  }
}

struct Sums {
  Params p;
  int64_t chunk;  // A power of two.
  const void* d_out;
  const Token* sorted;
  float* of_chunks;  // [count / chunk,width]: the sum of each chunk whose tokens share one id.

  __device__ bool StartsUniformChunk(int64_t i) const {
    return (i & (chunk - 1)) == 0 && i + chunk <= p.ids.count &&
           sorted[i].id == sorted[i + chunk - 1].id;
  }

  __device__ void Add(Pack& sum, const void* matrix, DType dtype, int64_t row,
                      int64_t column) const {
    const Pack term =
        gpu::LoadPack(matrix, dtype, row * p.width + column, gpu::PackCount(p.width - column));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum.values[i] += term.values[i];
  }

  // Writes sum(row, column), a Pack, all over a matrix.
  template <typename Sum>
  __device__ void Fill(void* matrix, DType dtype, int64_t rows, const Sum& sum) const {
    const int64_t packs = CeilDiv(p.width, kPack);
    for (int64_t task = gpu::GlobalThread(); task < rows * packs; task += gpu::GridThreads()) {
      const int64_t row = task / packs;
      const int64_t column = task % packs * kPack;
      gpu::StorePack(matrix, dtype, row * p.width + column, gpu::PackCount(p.width - column),
                     sum(row, column));
    }
  }
};

__global__ void SumChunksKernel(const Sums s) {
  s.Fill(s.of_chunks, DType::kF32, s.p.ids.count / s.chunk, [&](int64_t row, int64_t column) {
    Pack sum = {};
    if (!s.StartsUniformChunk(row * s.chunk)) return sum;
    for (int64_t i = row * s.chunk; i < (row + 1) * s.chunk; ++i) {
      s.Add(sum, s.d_out, s.p.dtype, s.sorted[i].position, column);
    }
    return sum;
  });
}

__global__ void SumTableKernel(const Sums s, void* d_weight) {
  s.Fill(d_weight, s.p.out_dtype, s.p.ids.limit, [&](int64_t row, int64_t column) {
    Pack sum = {};
    if (row == s.p.padding_idx) return sum;
    int64_t i = LowerBound(s.sorted, 0, s.p.ids.count, {row, 0});
    while (i < s.p.ids.count && s.sorted[i].id == row) {
      if (s.StartsUniformChunk(i)) {
        s.Add(sum, s.of_chunks, DType::kF32, i / s.chunk, column);
        i += s.chunk;
      } else {
        s.Add(sum, s.d_out, s.p.dtype, s.sorted[i++].position, column);
      }
    }
    return sum;
  });
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  const Params p = ParamsOf(problem);
  const int64_t count = p.ids.count;
  const int levels = std::bit_width<uint64_t>(count);
  // Near the square root of the count, so that neither level's sums are long.
  const int64_t chunk = int64_t{1} << std::max(levels / 2, 4);
  BufferLayout workspace;
  const int64_t tokens_at = workspace.Add(count * int64_t{sizeof(Token)});
  const int64_t spare_at = workspace.Add(count * int64_t{sizeof(Token)});
  const int64_t chunks_at = workspace.Add(count / chunk * p.width * int64_t{sizeof(float)});
  const int64_t packs = CeilDiv(p.width, kPack);
  // A search reads a sector at each level, and a thread's terms come one after another.
  const double searches =
      static_cast<double>(count) * levels + static_cast<double>(p.ids.limit * packs);
  const Cost cost = {problem.cost.flops, problem.cost.bytes + 32 * searches * levels};
  return Plan{
      .workspace_bytes = workspace.bytes(),
      .estimated_seconds = EstimateSeconds(cost, device, 0.01) + 4e-6 * static_cast<double>(chunk),
      .launch = [=](const LaunchArgs& args) -> Status {
        auto* tokens = args.workspace_at<Token>(tokens_at);
        auto* spare = args.workspace_at<Token>(spare_at);
        const gpu::Grid grid = gpu::StridingGrid(count);
        KS_RETURN_IF_ERROR(gpu::Launch(ListTokensKernel, grid, args.stream, p.ids,
                                       args.inputs[kIds], tokens, args.error));
        for (int64_t run = 1; run < count; run *= 2) {
          KS_RETURN_IF_ERROR(
              gpu::Launch(MergeTokensKernel, grid, args.stream, tokens, spare, count, run));
          std::swap(tokens, spare);
        }
        const Sums sums = {p, chunk, args.inputs[kDOut], tokens,
                           args.workspace_at<float>(chunks_at)};
        KS_RETURN_IF_ERROR(gpu::Launch(SumChunksKernel, gpu::StridingGrid(count / chunk * packs),
                                       args.stream, sums));
        return gpu::Launch(SumTableKernel, gpu::StridingGrid(p.ids.limit * packs), args.stream,
                           sums, args.outputs[0]);
      }};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "embedding_backward", "Sorts the ids, and sums each row without atomics.", PlanPortable);

}  // namespace
}  // namespace kernelserve::embedding_backward
