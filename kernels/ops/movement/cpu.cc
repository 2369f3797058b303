#include <algorithm>
#include <cstring>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/ops/movement/op.h"

namespace kernelserve::movement {
namespace {

constexpr int64_t kGrainBytes = 1 << 18;

// A size that is known here turns each memcpy into one move.
template <int kUnit>
void MoveUnits(char* to, const char* from, int64_t count, Copy::Offsets stride) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * stride.to * kUnit, from + i * stride.from * kUnit, kUnit);
  }
}

// `count` units along axis 0.
void MoveRun(const Copy& copy, const LaunchArgs& args, Copy::Offsets at, int64_t count) {
  char* to = static_cast<char*>(args.outputs[0]) + at.to * copy.unit;
  const char* from = static_cast<const char*>(args.inputs[copy.input]) + at.from * copy.unit;
  const Copy::Offsets stride = copy.axes[0].stride;
  if (stride.from == 1 && stride.to == 1) {
    std::memcpy(to, from, count * copy.unit);
    return;
  }
  constexpr std::array kMovers = {MoveUnits<1>, MoveUnits<2>, MoveUnits<4>, MoveUnits<8>,
                                  MoveUnits<16>};
  kMovers.at(std::countr_zero(static_cast<unsigned>(copy.unit)))(to, from, count, stride);
}

void Move(const Copy& copy, const LaunchArgs& args) {
  if (copy.tiled) {
    ParallelRanges(copy.tiles(), 16, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Copy::Tile tile = copy.TileAt(index);
        for (int i = 0; i < tile.size1; ++i) {
          MoveRun(copy, args, {tile.at.from + i, tile.at.to + i * copy.axes[1].stride.to},
                  tile.size0);
        }
      }
    });
    return;
  }
  const int64_t width = copy.axes[0].size;
  ParallelRanges(copy.units, kGrainBytes / copy.unit, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t count = std::min(end - begin, width - begin % width);
      MoveRun(copy, args, copy.Locate(begin), count);
      begin += count;
    }
  });
}

// How many neighbouring units have one id.
int64_t RunOf(const Copy& walk) { return walk.axes[0].stride.to == 0 ? walk.axes[0].size : 1; }

void LookUp(const Lookup& lookup, const LaunchArgs& args) {
  const Copy& walk = lookup.walk;
  const int64_t run_bytes = RunOf(walk) * walk.unit;
  ParallelRanges(
      lookup.ids.count, kGrainBytes / (run_bytes + 8) + 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t id = LoadIndex(args.inputs[kIds], lookup.ids.dtype, i);
          if (!lookup.ids.Holds(id)) return ReportError(args.error, 1, i, id);
          const int64_t from = walk.Locate(i * RunOf(walk)).from + id * lookup.id_stride;
          std::memcpy(static_cast<char*>(args.outputs[0]) + i * run_bytes,
                      static_cast<const char*>(args.inputs[kTable]) + from * walk.unit, run_bytes);
        }
      });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  constexpr double kRunSeconds = 4e-8;  // Finding a run of bytes, and missing the cache on it.
  Plan plan = {.estimated_seconds = EstimateSeconds(problem.cost, device, 1)};
  double runs = 0;
  if (IsLookup(problem)) {
    const Lookup lookup = LookupOf(problem);
    runs = static_cast<double>(lookup.ids.count);
    plan.launch = OnCpuStream([lookup](const LaunchArgs& args) { LookUp(lookup, args); });
  } else {
    const std::vector<Copy> copies = CopiesOf(problem);
    for (const Copy& copy : copies) {
      const int64_t run = copy.axes[0].stride.from == 1 ? copy.axes[0].size : 8;
      runs += static_cast<double>(CeilDiv(copy.units, std::min(run, copy.axes[0].size)));
    }
    plan.launch = OnCpuStream([copies](const LaunchArgs& args) {
      for (const Copy& copy : copies) Move(copy, args);
    });
  }
  plan.estimated_seconds += runs * kRunSeconds / device.processors;
  return plan;
}

const bool kRegistered = std::ranges::all_of(
    kOperators, [](const std::string& op) { return RegisterCpuKernel(op, "Threaded.", PlanCpu); });

}  // namespace
}  // namespace kernelserve::movement
