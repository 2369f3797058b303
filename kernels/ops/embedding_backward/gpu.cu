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

// Merges neighbouring sorted runs, whose length is a power of two, as far as token `i` goes. Its
// new place is the sum of its ranks in the two.
__device__ void Merge(const Token* from, Token* to, int64_t count, int64_t run, int64_t i) {
  const int64_t other = (i & -run) ^ run;
  const int64_t end = other + run < count ? other + run : count;
  to[(i & ~run) + LowerBound(from, other, end, from[i]) - other] = from[i];
}

constexpr int kFirstRun = 1024;

// Each block sorts one run. A bad id is sorted like any other, and then matches no row.
__global__ void __launch_bounds__(kFirstRun)
    SortRunsKernel(const IdRange range, const void* ids, Token* tokens, ErrorWord* error) {
  __shared__ Token runs[2][kFirstRun];
  gpu::CheckIdsOnGrid(range, ids, error);
  const int64_t position = gpu::GlobalThread();
  const int64_t i = threadIdx.x;
  const int64_t count = min(range.count - (position - i), int64_t{kFirstRun});
  if (i < count) runs[0][i] = {LoadIndex(ids, range.dtype, position), position};
  int side = 0;
  for (int run = 1; run < count; run *= 2, side ^= 1) {
    __syncthreads();
    if (i < count) Merge(runs[side], runs[side ^ 1], count, run, i);
  }
  __syncthreads();
  if (i < count) tokens[position] = runs[side][i];
}

__global__ void MergeRunsKernel(const Token* from, Token* to, int64_t count, int64_t run) {
  for (int64_t i = gpu::GlobalThread(); i < count; i += gpu::GridThreads()) {
    Merge(from, to, count, run, i);
  }
}

struct Sums {
  Params p;
  int64_t chunk;  // A power of two.
  const void* d_out;
  const Token* sorted;
  float* of_chunks;  // [count / chunk,width]: the sum of each chunk whose tokens share one id.

  // Adds the rows row_of(begin) to row_of(end - 1) in order, with several loads in flight.
  template <typename RowOf>
  __device__ void Add(Pack& sum, const void* matrix, DType dtype, int64_t column, int64_t begin,
                      int64_t end, const RowOf& row_of) const {
    constexpr int kInFlight = 4;
    const int count = gpu::PackCount(p.width - column);
    for (; begin < end; begin += kInFlight) {
      int64_t rows[kInFlight];
      gpu::PackBits bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) rows[i] = row_of(min(begin + i, end - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        bits[i] =
            gpu::FetchPack(matrix, dtype, rows[i] * p.width + column, begin + i < end ? count : 0);
      }
#pragma unroll
      for (const gpu::PackBits& each : bits) {
        const Pack term = gpu::DecodePack(each, dtype);
#pragma unroll
        for (int i = 0; i < kPack; ++i) sum.values[i] += term.values[i];
      }
    }
  }

  __device__ void AddTokens(Pack& sum, int64_t column, int64_t begin, int64_t end) const {
    Add(sum, d_out, p.dtype, column, begin, end, [&](int64_t i) { return sorted[i].position; });
  }

  // Calls visit(row, column) for each Pack of `rows` rows.
  template <typename Visit>
  __device__ void ForEachPack(int64_t rows, const Visit& visit) const {
    const int64_t packs = CeilDiv(p.width, kPack);
    for (int64_t task = gpu::GlobalThread(); task < rows * packs; task += gpu::GridThreads()) {
      visit(task / packs, task % packs * kPack);
    }
  }

  __device__ void Store(void* matrix, DType dtype, int64_t row, int64_t column,
                        const Pack& sum) const {
    gpu::StorePack(matrix, dtype, row * p.width + column, gpu::PackCount(p.width - column), sum);
  }
};

__global__ void SumChunksKernel(const Sums s) {
  s.ForEachPack(s.p.ids.count / s.chunk, [&](int64_t row, int64_t column) {
    const int64_t begin = row * s.chunk;
    if (s.sorted[begin].id != s.sorted[begin + s.chunk - 1].id) return;
    Pack sum = {};
    s.AddTokens(sum, column, begin, begin + s.chunk);
    s.Store(s.of_chunks, DType::kF32, row, column, sum);
  });
}

// An id's first token sums its row. The table starts as zeros.
__global__ void SumTableKernel(const Sums s, void* d_weight) {
  s.ForEachPack(s.p.ids.count, [&](int64_t begin, int64_t column) {
    const int64_t id = s.sorted[begin].id;
    if (begin > 0 && s.sorted[begin - 1].id == id) return;
    if (id == s.p.padding_idx || !s.p.ids.Holds(id)) return;
    // Most ids have few tokens, so the search widens from the first.
    int64_t reach = 1;
    while (begin + reach < s.p.ids.count && s.sorted[begin + reach].id == id) reach *= 2;
    const int64_t end =
        LowerBound(s.sorted, begin + reach / 2 + 1, min(begin + reach, s.p.ids.count), {id + 1, 0});
    // The whole chunks among the row's tokens.
    const int64_t first = min((begin + s.chunk - 1) & -s.chunk, end);
    const int64_t last = max(end & -s.chunk, first);
    Pack sum = {};
    s.AddTokens(sum, column, begin, first);
    s.Add(sum, s.of_chunks, DType::kF32, column, first / s.chunk, last / s.chunk,
          [](int64_t i) { return i; });
    s.AddTokens(sum, column, last, end);
    s.Store(d_weight, s.p.out_dtype, id, column, sum);
  });
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  const Params p = ParamsOf(problem);
  const int64_t count = p.ids.count;
  const int levels = std::bit_width<uint64_t>(count);
  // A little below the square root of the count, so that neither level's sums are long.
  const int64_t chunk = int64_t{1} << std::max(levels / 2 - 2, 4);
  BufferLayout workspace;
  const int64_t tokens_at = workspace.Add(count * int64_t{sizeof(Token)});
  const int64_t spare_at = workspace.Add(count * int64_t{sizeof(Token)});
  const int64_t chunks_at = workspace.Add(count / chunk * p.width * int64_t{sizeof(float)});
  const int64_t table_bytes = problem.output(0).bytes();
  const int64_t packs = CeilDiv(p.width, kPack);
  // A search reads a sector at each level, and a thread's terms come one after another.
  const double searches = static_cast<double>(count) * levels;
  const Cost cost = {problem.cost.flops, problem.cost.bytes + 32 * searches * levels};
  return Plan{
      .workspace_bytes = workspace.bytes(),
      .estimated_seconds = EstimateSeconds(cost, device, 0.01) + 4e-6 * static_cast<double>(chunk),
      .launch = [=](const LaunchArgs& args) -> Status {
        auto* tokens = args.workspace_at<Token>(tokens_at);
        auto* spare = args.workspace_at<Token>(spare_at);
        KS_RETURN_IF_ERROR(gpu::Launch(SortRunsKernel, {CeilDiv(count, kFirstRun), kFirstRun},
                                       args.stream, p.ids, args.inputs[kIds], tokens, args.error));
        for (int64_t run = kFirstRun; run < count; run *= 2) {
          KS_RETURN_IF_ERROR(gpu::Launch(MergeRunsKernel, gpu::StridingGrid(count), args.stream,
                                         tokens, spare, count, run));
          std::swap(tokens, spare);
        }
        const Sums sums = {p, chunk, args.inputs[kDOut], tokens,
                           args.workspace_at<float>(chunks_at)};
        KS_RETURN_IF_ERROR(gpu::Launch(SumChunksKernel, gpu::StridingGrid(count / chunk * packs),
                                       args.stream, sums));
        KS_RETURN_IF_ERROR(args.stream->FillBytes(args.outputs[0], 0, table_bytes));
        return gpu::Launch(SumTableKernel, gpu::StridingGrid(count * packs), args.stream, sums,
                           args.outputs[0]);
      }};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "embedding_backward", "Sorts the ids, and sums each row without atomics.", PlanPortable);

}  // namespace
}  // namespace kernelserve::embedding_backward
