#include <algorithm>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/id_check.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/movement/op.h"

namespace kernelserve::movement {
namespace {

constexpr int kThreads = 256;
// Up to this size a kernel beats the runtime's copy, which no launch can overlap.
constexpr int64_t kSmallBytes = 16 << 20;
// Up to this many units, launching costs more than moving does, so a concat is one launch.
constexpr int64_t kFewUnits = 1 << 20;
constexpr int kUnitsPerThread = 4;

// Calls run with a value of a type that has `unit` bytes, unless that is 0.
template <typename Run>
__device__ void WithUnit(int unit, const Run& run) {
  if (unit == 16) return run(gpu::Vector<uint32_t>());
  if (unit == 8) return run(uint64_t());
  if (unit == 4) return run(uint32_t());
  if (unit == 2) return run(uint16_t());
  if (unit == 1) return run(uint8_t());
}

// A thread's units lie `step` apart in one row of a walk. It finds that row once, and has all its
// loads in flight together.
struct RowSplit {
  explicit RowSplit(const Copy& walk)
      : width(std::max<int64_t>(walk.axes[0].size, 1)),
        rows(walk.units / width),
        step(CeilDiv(width, kUnitsPerThread)) {}

  gpu::Grid grid(bool pdl) const {
    return gpu::WithPdl({CeilDiv(rows * step, kThreads), kThreads}, pdl);
  }

  __device__ int64_t Row() const { return gpu::GlobalThread() / step; }

  // Calls visit(i, column) for each of this thread's units.
  template <typename Visit>
  __device__ void ForEach(int64_t row, const Visit& visit) const {
    const int64_t first = gpu::GlobalThread() - row * step;
    const int64_t end = row < rows ? width : 0;
#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (first + i * step < end) visit(i, first + i * step);
    }
  }

  int64_t width;
  int64_t rows;
  int64_t step;
};

__global__ void __launch_bounds__(kThreads)
    StridedKernel(const Copy copy, const RowSplit split, const void* from, void* to) {
  const int64_t row = split.Row();
  const Copy::Offsets at = copy.Locate(row, 1);
  const Copy::Offsets stride = copy.axes[0].stride;
  gpu::PdlBegin();
  WithUnit(copy.unit, [&]<typename Unit>(Unit) {
    Unit units[kUnitsPerThread] = {};
    split.ForEach(row, [&](int i, int64_t column) {
      units[i] = static_cast<const Unit*>(from)[at.from + column * stride.from];
    });
    split.ForEach(row, [&](int i, int64_t column) {
      static_cast<Unit*>(to)[at.to + column * stride.to] = units[i];
    });
  });
}

// A block turns one square through shared memory, so that it reads and writes whole rows.
template <typename Unit>
__global__ void __launch_bounds__(kThreads)
    TiledKernel(const Copy copy, const void* from, void* to) {
  constexpr int kRowStep = kThreads / Copy::kTile;
  // The spare word in each row spreads a column over the banks.
  __shared__ Unit square[Copy::kTile][Copy::kTile + CeilDiv(4, sizeof(Unit))];
  const Copy::Tile tile = copy.TileAt(blockIdx.x);
  const int column = static_cast<int>(threadIdx.x) % Copy::kTile;
  const int first_row = static_cast<int>(threadIdx.x) / Copy::kTile;
  const Unit* source = static_cast<const Unit*>(from) + tile.at.from + column;
#pragma unroll
  for (int step = 0; step < Copy::kTile; step += kRowStep) {
    const int row = first_row + step;
    if (row < tile.size0 && column < tile.size1) {
      square[row][column] = source[row * copy.axes[0].stride.from];
    }
  }
  __syncthreads();
  if (column >= tile.size0) return;
  Unit* target = static_cast<Unit*>(to) + tile.at.to + column;
  for (int row = first_row; row < tile.size1; row += kRowStep) {
    target[row * copy.axes[1].stride.to] = square[column][row];
  }
}

// The same for 2-byte units, which would take too many accesses alone. A thread reads a pair from
// each of two rows, and writes a pair to each of two.
__global__ void __launch_bounds__(kThreads)
    PairTiledKernel(const Copy copy, const uint16_t* from, uint16_t* to) {
  constexpr int kPairs = Copy::kTile / 2;
  constexpr int kStep = kThreads / kPairs;
  __shared__ uint32_t square[2][kPairs][kPairs + 1];  // The even rows, then the odd ones.
  const Copy::Tile tile = copy.TileAt(blockIdx.x);
  const int lane = static_cast<int>(threadIdx.x) % kPairs;
  const int first = static_cast<int>(threadIdx.x) / kPairs;
  // Through registers, so that all the loads are in flight before the first is waited for.
  uint32_t words[Copy::kTile / kStep];
  const uint32_t* const source = reinterpret_cast<const uint32_t*>(from + tile.at.from) + lane;
#pragma unroll
  for (int i = 0; i < Copy::kTile / kStep; ++i) {
    const int row = first + i * kStep;
    const bool exists = row < tile.size0 && 2 * lane < tile.size1;
    words[i] = exists ? source[row * (copy.axes[0].stride.from >> 1)] : 0;
  }
#pragma unroll
  for (int i = 0; i < Copy::kTile / kStep; ++i) {
    const int row = first + i * kStep;
    square[row % 2][row / 2][lane] = words[i];
  }
  __syncthreads();
  const int64_t stride = copy.axes[1].stride.to;
#pragma unroll
  for (int step = 0; step < kPairs; step += kStep) {
    const int pair = first + step;
    if (2 * pair >= tile.size1 || 2 * lane >= tile.size0) continue;
    const uint32_t even = square[0][lane][pair];
    const uint32_t odd = square[1][lane][pair];
    uint16_t* target = to + tile.at.to + 2 * pair * stride;
    reinterpret_cast<uint32_t*>(target)[lane] = (even & 0xffffU) | odd << 16;
    reinterpret_cast<uint32_t*>(target + stride)[lane] = even >> 16 | (odd & 0xffff0000U);
  }
}

// Whether each row of each tile, at both ends, is whole pairs of 2-byte units on 4-byte boundaries.
bool MovesPairs(const Copy& copy) {
  const Copy::Axis* const axes = copy.axes;
  int64_t all = copy.start.from | copy.start.to | axes[0].size | axes[1].size |
                axes[0].stride.from | axes[1].stride.to;
  for (int i = 2; i < copy.rank; ++i) all |= axes[i].stride.from | axes[i].stride.to;
  return copy.unit == 2 && all % 2 == 0;
}

__global__ void __launch_bounds__(kThreads, 4)
    LookupKernel(const Lookup lookup, const RowSplit split, const void* table, const void* ids,
                 void* out, ErrorWord* error) {
  const Copy& walk = lookup.walk;
  const Copy::Axis inner = walk.axes[0];
  const int64_t row = split.Row();
  const Copy::Offsets at = walk.Locate(row, 1);
  const auto each = [&](const auto& visit) { split.ForEach(row, visit); };
  gpu::PdlBegin();

  int64_t chosen[kUnitsPerThread] = {};
  const auto load_ids = [&](DType dtype) {
    each([&](int i, int64_t column) {
      chosen[i] = LoadIndex(ids, dtype, at.to + column * inner.stride.to);
    });
  };
  lookup.ids.dtype == DType::kI64 ? load_ids(DType::kI64) : load_ids(DType::kI32);
  ErrorWord bad;
  each([&](int i, int64_t column) {
    if (!lookup.ids.Holds(chosen[i])) bad = {1, at.to + column * inner.stride.to, chosen[i]};
  });
  WithUnit(bad.code == 0 ? walk.unit : 0, [&]<typename Unit>(Unit) {
    const Unit* const from = static_cast<const Unit*>(table) + at.from;
    Unit units[kUnitsPerThread] = {};
    each([&](int i, int64_t column) {
      units[i] = from[column * inner.stride.from + chosen[i] * lookup.id_stride];
    });
    each([&](int i, int64_t column) {
      static_cast<Unit*>(out)[row * split.width + column] = units[i];
    });
  });
  gpu::ReportFromBlock(bad, error);
}

// The parts of a small concat, which has no tiles. Each has the same number of blocks.
struct Parts {
  struct Part {
    const void* from;
    int unit;
    int units;
    int width;  // Of the runs that are dense at both ends.
    int start;
    int stride;  // From one run to the next, in the output.
  };
  Part parts[kMaxParts];
  int blocks;
};

__global__ void __launch_bounds__(kThreads) ConcatKernel(const Parts all, void* to) {
  gpu::PdlBegin();
  const int block = blockIdx.x;
  const Parts::Part& part = all.parts[block / all.blocks];
  const int i = block % all.blocks * kThreads + static_cast<int>(threadIdx.x);
  if (i >= part.units) return;
  const int at = part.start + i / part.width * part.stride + i % part.width;
  WithUnit(part.unit, [&]<typename Unit>(Unit) {
    static_cast<Unit*>(to)[at] = static_cast<const Unit*>(part.from)[i];
  });
}

Status LaunchSmallConcat(const std::vector<Copy>& copies, bool pdl, const LaunchArgs& args) {
  Parts all = {};
  for (size_t i = 0; i < copies.size(); ++i) {
    const Copy& copy = copies[i];
    const bool has_runs = copy.axes[0].stride.to == 1;
    all.parts[i] = {
        args.inputs[copy.input],         copy.unit,
        static_cast<int>(copy.units),    static_cast<int>(has_runs ? copy.axes[0].size : 1),
        static_cast<int>(copy.start.to), static_cast<int>(copy.axes[copy.rank - 1].stride.to)};
    all.blocks = std::max(all.blocks, CeilDiv(all.parts[i].units, kThreads));
  }
  return gpu::Launch(ConcatKernel, gpu::WithPdl({all.blocks * std::ssize(copies), kThreads}, pdl),
                     args.stream, all, args.outputs[0]);
}

Status LaunchCopy(const Copy& copy, bool pdl, const LaunchArgs& args) {
  const void* from = args.inputs[copy.input];
  void* to = args.outputs[0];
  if (copy.dense() && copy.units * copy.unit > kSmallBytes) {
    return args.stream->CopyOnDevice(static_cast<char*>(to) + copy.start.to * copy.unit,
                                     static_cast<const char*>(from) + copy.start.from * copy.unit,
                                     copy.units * copy.unit);
  }
  if (!copy.tiled) {
    const RowSplit split(copy);
    return gpu::Launch(StridedKernel, split.grid(pdl), args.stream, copy, split, from, to);
  }
  if (MovesPairs(copy)) {
    return gpu::Launch(PairTiledKernel, {copy.tiles(), kThreads}, args.stream, copy,
                       static_cast<const uint16_t*>(from), static_cast<uint16_t*>(to));
  }
  auto* kernel = copy.unit == 1 ? TiledKernel<uint8_t> : TiledKernel<uint16_t>;
  if (copy.unit > 2) kernel = copy.unit == 4 ? TiledKernel<uint32_t> : TiledKernel<uint64_t>;
  return gpu::Launch(kernel, {copy.tiles(), kThreads}, args.stream, copy, from, to);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  // A unit that moves alone can cost a whole sector of memory at each end.
  constexpr double kSectorBytes = 32;
  Cost cost = problem.cost;
  const bool pdl = gpu::SupportsPdl(device);
  LaunchFn launch;
  if (IsLookup(problem)) {
    const Lookup lookup = LookupOf(problem);
    const RowSplit split(lookup.walk);
    cost.bytes += kSectorBytes * static_cast<double>(lookup.walk.units);
    launch = [=](const LaunchArgs& args) {
      return gpu::Launch(LookupKernel, split.grid(pdl), args.stream, lookup, split,
                         args.inputs[kTable], args.inputs[kIds], args.outputs[0], args.error);
    };
  } else {
    const std::vector<Copy> copies = CopiesOf(problem);
    int64_t units = 0;
    for (const Copy& copy : copies) {
      units += copy.units;
      if (!copy.dense() && !copy.tiled)
        cost.bytes += kSectorBytes * static_cast<double>(copy.units);
    }
    const bool at_once = copies.size() > 1 && units <= kFewUnits;
    launch = [=](const LaunchArgs& args) -> Status {
      if (at_once) return LaunchSmallConcat(copies, pdl, args);
      for (const Copy& copy : copies) KS_RETURN_IF_ERROR(LaunchCopy(copy, pdl, args));
      return {};
    };
  }
  return Plan{.estimated_seconds = EstimateSeconds(cost, device, 1), .launch = launch};
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return gpu::RegisterPortableKernel(op, "Moves up to 16 bytes at a time, on any GPU.",
                                     PlanPortable);
});

}  // namespace
}  // namespace kernelserve::movement
