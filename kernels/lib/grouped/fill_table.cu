#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/reduce/scan.cuh"

namespace kernelserve::grouped {
namespace {

constexpr int kThreads = 128;

// One block. Each thread takes a run of experts, whose entries hold their sizes until the sums
// before that run are known.
__global__ void __launch_bounds__(kThreads)
    FillTableKernel(const Params params, const void* sizes, const GroupTable table,
                    ErrorWord* error) {
  __shared__ GroupStart sums[kThreads];
  __shared__ int first_bad;
  gpu::PdlLaunchDependents();
  const int groups = static_cast<int>(params.groups);
  const int run = CeilDiv(groups, kThreads);
  const int begin = static_cast<int>(threadIdx.x) * run;
  const int end = min(begin + run, groups);
  if (threadIdx.x == 0) first_bad = groups;
  __syncthreads();

  GroupStart sum = {};
  for (int group = begin; group < end; ++group) {
    const int64_t size = params.SizeOfGroup(sizes, group);
    const bool bad = size < 0 || size > params.rows;
    const GroupStart extent = {size, bad ? 0 : CeilDiv(size, table.tile_rows)};
    table.starts[group] = extent;
    if (bad) {
      atomicMin(&first_bad, group);
      break;
    }
    sum = sum + extent;
  }
  gpu::BlockPrefixSums(sum, sums);

  const GroupStart total = sums[kThreads - 1];
  const bool valid = first_bad == groups && total.row <= params.rows;
  if (threadIdx.x == 0) {
    table.starts[groups] = valid ? total : GroupStart{};
    *table.counter() = 0;
    if (first_bad < groups) {
      gpu::ReportError(error, kBadSize, first_bad, table.starts[first_bad].row);
    } else if (!valid) {
      gpu::ReportError(error, kBadSum, 0, total.row);
    }
  }
  if (!valid) return;
  GroupStart next = threadIdx.x == 0 ? GroupStart{} : sums[threadIdx.x - 1];
  for (int group = begin; group < end; ++group) {
    const GroupStart extent = table.starts[group];
    table.starts[group] = next;
    next = next + extent;
  }
}

}  // namespace

Status LaunchFillTable(const Params& params, const void* sizes, const GroupTable& table,
                       const LaunchArgs& args) {
  return gpu::Launch(FillTableKernel, {1, kThreads}, args.stream, params, sizes, table, args.error);
}

}  // namespace kernelserve::grouped
