// The jobs on any GPU: gather the pieces, merge them, map. A dense line of up to 16,384 values does
// all three in one kernel and is read once. A longer one is cut up among many blocks.
#include <algorithm>
#include <bit>

#include "kernels/backends/gpu/pdl.cuh"
#include "kernels/core/registry.h"
#include "kernels/lib/gpu/id_check.cuh"
#include "kernels/ops/reduction/columns.cuh"
#include "kernels/ops/reduction/rows.cuh"
#include "kernels/ops/reduction/strips.cuh"
#include "kernels/ops/reduction/typed_rows.cuh"

namespace kernelserve::reduction {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kMaxTeam) RowKernel(const Job job, const Cut cut) {
  RowPiece(job, cut).Run();
}

// Two of the largest blocks fit on a multiprocessor, so one loads while the other computes.
template <typename T>
__global__ void __launch_bounds__(2 * kMaxTeam) TypedRowKernel(const Job job, const Cut cut) {
  gpu::PdlLaunchDependents();
  TypedRowPiece<T>(job, cut).Run();
}

template <typename T>
__global__ void __launch_bounds__(2 * kMaxTeam) StripKernel(const Job job, const Cut cut) {
  gpu::PdlLaunchDependents();
  GatherStrip<T>(job, cut);
}

__global__ void __launch_bounds__(kThreads) ColumnKernel(const Job job, const Cut cut) {
  GatherColumns(job, cut);
}

// A team for each group, whose `each` partials are neighbours.
__global__ void __launch_bounds__(kMaxTeam)
    MergeKernel(const Job job, const Partial* partials, int64_t each, int team) {
  const Statistic statistic = job.statistic;
  const int64_t group = gpu::GlobalThread() / team;
  const int lane = static_cast<int>(threadIdx.x) & (team - 1);
  Partial own = {Neutral(statistic), 0, 0};
#pragma unroll 2
  for (int64_t i = lane; i < each && group < job.groups; i += team) {
    own = Combine(statistic, own, partials[group * each + i]);
  }
  Partial total = {0, 0, TeamReduce(own.count, team, false)};
  const bool moments = statistic == Statistic::kMoments;
  total.center =
      TeamReduce(moments ? own.center * own.count : own.center, team, TakesMax(statistic));
  if (HasSpread(statistic)) {
    if (moments) total.center /= total.count;
    total.spread = TeamReduce(SpreadAbout(statistic, own, total.center), team, false);
  }
  if (group < job.groups && lane == 0) PublishMerged(job, group, total);
}

// The same for plain sums and maxima. After a pass over memory, fetching MergeKernel's code would
// take longer than running it.
__global__ void __launch_bounds__(kMaxTeam)
    MergeCentersKernel(const Job job, const Partial* partials, int64_t each, int team) {
  const bool max = TakesMax(job.statistic);
  const int64_t group = gpu::GlobalThread() >> (__ffs(team) - 1);
  const int lane = static_cast<int>(threadIdx.x) & (team - 1);
  const int64_t end = group < job.groups ? each : 0;
  float center = Neutral(job.statistic);
  gpu::PdlWait();
#pragma unroll 1
  for (int64_t i = lane; i < end; i += 2 * team) {
    const float first = partials[group * each + i].center;
    const float second =
        i + team < end ? partials[group * each + i + team].center : Neutral(job.statistic);
    center = max ? FastLarger(center, FastLarger(first, second)) : center + (first + second);
  }
  center = TeamReduce(center, team, max);
  if (group < job.groups && lane == 0) StoreReduced(job, group, center);
}

// A run of the map lies along the last axis of the view that is longer than 1.
__host__ __device__ int64_t MapWidth(const Job& job) {
  return job.view.inner == 1 ? job.view.length : job.view.inner;
}

// One part of the Norms of a run: the same for all of a dense line.
__device__ Pack NormPart(const Array& part, bool dense, int64_t group, int count, float usual) {
  if (part.present() && !dense) return gpu::LoadPack(part.data, DType::kF32, group, count);
  Pack pack;
  const float shared = part.present() ? part.floats()[group] : usual;
#pragma unroll
  for (float& value : pack.values) value = shared;
  return pack;
}

__global__ void __launch_bounds__(kThreads) MapKernel(const Job job, int64_t runs) {
  if (gpu::GlobalThread() >= runs) return;
  const bool dense = job.view.inner == 1;
  const int64_t width = MapWidth(job);
  const int64_t row = gpu::GlobalThread() / CeilDiv(width, kPack);
  const int64_t column = (gpu::GlobalThread() - row * CeilDiv(width, kPack)) * kPack;
  const int64_t first = row * width + column;
  const int count = gpu::PackCount(width - column);
  const gpu::PackBits bits = gpu::FetchPack(job.x.data, job.x.dtype, first, count);

  const int64_t period = dense ? job.groups : job.view.length;
  const int64_t slab = row / period;
  const int64_t group = dense ? row - slab * period : slab * width + column;
  const int64_t position = dense ? column : row - slab * period;
  const float gain = 1 / Divisor(job);
  const Pack shifts = NormPart(job.shifts, dense, group, count, 0);
  const Pack scales = NormPart(job.scales, dense, group, count, gain);
  const Pack offsets = NormPart(job.offsets, dense, group, count, 0);
  Pack pack = gpu::DecodePack(bits, job.x.dtype);
  Subtract(job, first, count, pack);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    pack.values[i] = Mapped(job.formula, pack.values[i],
                            {shifts.values[i], scales.values[i], offsets.values[i]});
  }
  if (job.target.present()) {
    int64_t target = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i == 0 || (!dense && i < count))
        target = LoadIndex(job.target.data, job.target.dtype, group + i);
      pack.values[i] =
          LossGradient(job, pack.values[i], dense ? position + i : position, target, gain);
    }
  }
  StoreMapped(job, first, position, count, pack);
}

__global__ void CheckClassesKernel(const IdRange classes, const void* target, ErrorWord* error) {
  gpu::CheckIdsOnGrid(classes, target, error);
}

// The smallest team with a thread for each of `shares`.
int TeamFor(int64_t shares) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint32_t>(std::clamp<int64_t>(shares, 1, kMaxTeam))));
}

gpu::Grid TeamGrid(int64_t teams, int team) {
  const int threads = std::max(team, kThreads);
  return {CeilDiv(teams, threads / team), threads};
}

bool IsPlain(const Job& job) {
  return job.statistic == Statistic::kSum || job.statistic == Statistic::kMax;
}

bool IsAligned(const Job& job) { return MapWidth(job) % kPack == 0; }

// Combs need a team of kCombStep threads. They also suit a map of f32, whose packs would each take
// two accesses that coalesce only together.
bool IsCombed(const Job& job) {
  return job.view.inner == 1 && job.view.length > kCombStep / 2 * kPerThread &&
         (!IsAligned(job) || (job.x.dtype == DType::kF32 && job.mapped.present()));
}

// Whether the kernels of typed.cuh can take the job.
bool IsTyped(const Job& job) {
  // That bound keeps the number of teams, each with a pack or more, in 32 bits.
  return job.elements() > 0 && job.elements() / kPack <= INT32_MAX &&
         (IsAligned(job) || IsCombed(job)) && !job.subtracted.present() && job.has_one_dtype();
}

Cut CutColumns(const Job& job, const DeviceInfo& device) {
  const auto [outer, length, inner] = job.view;
  const int64_t threads = std::max<int64_t>(outer * CeilDiv(inner, kPack), 1);
  if (IsTyped(job) && IsPlain(job)) {
    // As many threads as the device runs at once, as long as each has a turn's worth of rows.
    const int64_t sharers = std::clamp<int64_t>(int64_t{2} * kMaxTeam * device.processors / threads,
                                                1, std::max<int64_t>(length / kHeld, 1));
    const auto team =
        static_cast<int>(std::bit_floor<uint64_t>(std::min<int64_t>(sharers, kMaxStripTeam)));
    return {.team = team, .pieces = sharers / team, .typed = true};
  }
  // Enough threads to fill the device, as long as each has rows enough to repay its partials.
  constexpr int64_t kLeastRows = 32;
  const int64_t wanted = int64_t{kMaxTeam} * device.processors;
  return {.pieces = std::max<int64_t>(std::min(wanted / threads, length / kLeastRows), 1)};
}

Cut CutRows(const Job& job) {
  const int64_t length = job.view.length;
  Cut cut = {.pieces = 1, .piece_length = length, .typed = IsTyped(job), .combed = IsCombed(job)};
  if (length <= kMaxTeam * kPerThread) {
    cut.team = TeamFor(CeilDiv(length, kPerThread));
    return cut;
  }
  // Where a piece may take several turns, the partials stay few enough for one team to merge fast.
  constexpr int64_t kTurn = kThreads * kPerThread;
  constexpr int64_t kFewPieces = 2048;
  cut.team = kThreads;
  cut.piece_length = HasSpread(job.statistic) ? kTurn : RoundUp(CeilDiv(length, kFewPieces), kTurn);
  cut.pieces = CeilDiv(length, cut.piece_length);
  return cut;
}

Cut CutOf(const Job& job, const DeviceInfo& device) {
  if (!job.gathers()) return {};
  const bool dense = job.view.inner == 1;
  Cut cut = dense ? CutRows(job) : CutColumns(job, device);
  const bool merges = cut.typed && (job.target.present() || job.affine_by_group);
  cut.whole = job.lines_per_group() * cut.pieces == 1 && !merges;
  cut.fused = cut.whole && dense && job.mapped.present() && !job.affine_by_group;
  cut.last_use = !job.shifts.present();
  cut.merges_early = IsPlain(job) && gpu::SupportsPdl(device);
  return cut;
}

Status LaunchRows(const Job& job, const Cut& cut, Stream* stream) {
  const gpu::Grid grid = TeamGrid(job.lines() * cut.pieces, cut.team);
  if (!cut.typed) return gpu::Launch(RowKernel, grid, stream, job, cut);
  return gpu::DispatchFloat(job.x.dtype, [&]<typename T>() {
    return gpu::Launch(TypedRowKernel<T>, grid, stream, job, cut);
  });
}

Status LaunchColumns(const Job& job, const Cut& cut, Stream* stream) {
  const int64_t bands = job.view.outer * CeilDiv(job.view.inner, kPack);
  if (!cut.typed) {
    return gpu::Launch(ColumnKernel, TeamGrid(bands * cut.pieces, 1), stream, job, cut);
  }
  const gpu::Grid grid = {CeilDiv(bands, kMaxTeam / cut.team) * cut.pieces, kMaxTeam};
  return gpu::DispatchFloat(job.x.dtype, [&]<typename T>() {
    return gpu::Launch(StripKernel<T>, grid, stream, job, cut);
  });
}

Status LaunchMap(const Job& job, Stream* stream) {
  const int64_t width = MapWidth(job);
  if (job.view.inner == 1 && IsTyped(job) && job.shifts.present() && !job.target.present()) {
    const int team = std::min(TeamFor(CeilDiv(width, kPerThread)), kThreads);
    const Cut cut = {.team = team,
                     .pieces = CeilDiv(width, team * kPerThread),
                     .piece_length = int64_t{team} * kPerThread,
                     .typed = true,
                     .combed = IsCombed(job),
                     .only_maps = true};
    return LaunchRows(job, cut, stream);
  }
  const int64_t runs = job.elements() / width * CeilDiv(width, kPack);
  return gpu::Launch(MapKernel, TeamGrid(runs, 1), stream, job, runs);
}

Status LaunchJob(const Job& job, const Cut& cut, const LaunchArgs& args) {
  Stream* const stream = args.stream;
  if (job.gathers() && job.target.present()) {
    const gpu::Grid grid = gpu::StridingGrid(std::min(job.groups, IdRange::kMaxThreads));
    KS_RETURN_IF_ERROR(
        gpu::Launch(CheckClassesKernel, grid, stream, job.classes, job.target.data, args.error));
  }
  KS_RETURN_IF_ERROR((job.view.inner == 1 ? LaunchRows : LaunchColumns)(job, cut, stream));
  if (job.statistic != Statistic::kNone && !cut.whole) {
    const int64_t each = job.lines_per_group() * cut.pieces;
    const int team = TeamFor(each / 2);
    gpu::Grid grid = TeamGrid(job.groups, team);
    grid.pdl = cut.merges_early;
    KS_RETURN_IF_ERROR(gpu::Launch(IsPlain(job) ? MergeCentersKernel : MergeKernel, grid, stream,
                                   job, cut.partials, each, team));
  }
  if (!job.mapped.present() || cut.fused || job.elements() == 0) return {};
  return LaunchMap(job, stream);
}

double SecondsOf(const Job& job, const Cut& cut, const DeviceInfo& device) {
  constexpr double kLineBytes = 64;      // A short line wastes most of each access.
  constexpr double kLoadSeconds = 1e-6;  // For a thread that waits on one load after another.
  const double passes = (job.gathers() ? 1 : 0) + (job.mapped.present() ? 2 : 0);
  const double bytes = passes * (static_cast<double>(job.elements()) * SizeOf(job.x.dtype) +
                                 kLineBytes * static_cast<double>(job.lines() + job.groups));
  int64_t serial = job.lines_per_group() * cut.pieces / kMaxTeam;
  if (job.gathers() && job.view.inner != 1)
    serial += job.view.length / (cut.pieces * cut.team * kHeld);
  return EstimateSeconds({0, bytes}, device, 1) + kLoadSeconds * static_cast<double>(serial);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  Jobs plan = JobsOf(problem);
  std::vector<Cut> cuts;
  int64_t partials = 0;
  double seconds = 0;
  for (Job& job : plan.jobs) {
    const Cut& cut = cuts.emplace_back(CutOf(job, device));
    if (cut.fused) job.shifts = {};
    if (!cut.whole) partials = std::max(partials, job.lines() * cut.pieces);
    seconds += SecondsOf(job, cut, device);
  }
  const int64_t partials_at = plan.workspace.Add(partials * int64_t{sizeof(Partial)});
  return Plan{.workspace_bytes = plan.workspace.bytes(),
              .estimated_seconds = seconds,
              .launch = [jobs = plan.jobs, cuts, partials_at](const LaunchArgs& args) -> Status {
                for (size_t i = 0; i < jobs.size(); ++i) {
                  Cut cut = cuts[i];
                  cut.partials = args.workspace_at<Partial>(partials_at);
                  KS_RETURN_IF_ERROR(LaunchJob(Bind(jobs[i], args), cut, args));
                }
                return {};
              }};
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return RegisterKernel(
      {.op = op,
       .name = op + ".portable",
       .doc = "Holds short rows in registers, and cuts long ones up among blocks.",
       .backend = gpu::kBackend,
       .plan = PlanPortable});
});

}  // namespace
}  // namespace kernelserve::reduction
