// One block draws from a short row. A long one is spread over the device, in up to four launches:
//
//   RowMaxKernel     finds the top token, and clears the workspace.
//   HistogramKernel  sums the tokens' number and mass in bins of depth.
//   RaceKernel       races the tokens of the bins that the filters keep whole, and lists those of
//                    the bins in which a filter ends: the candidates.
//   FinishKernel     finds exactly which candidates are kept, and races them too.
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/id_range.h"
#include "kernels/lib/select/radix_select.cuh"
#include "kernels/lib/select/row_max.cuh"
#include "kernels/ops/sample/row.h"

namespace kernelserve::sample {
namespace {

using gpu::kPack;
using selection::Greater;
using selection::kThreads;
using selection::RowSplits;
using selection::Thread;

constexpr int kShortRow = 1024;
constexpr int kBinsPerThread = 4;
constexpr int kBins = kBinsPerThread * kThreads;
constexpr int kBlockPack = kThreads * kPack;

using Atomic64 = unsigned long long;

struct Bins {
  Atomic64 masses[kBins];
  unsigned counts[kBins];
};

// What RaceKernel leaves for FinishKernel.
struct Progress {
  Atomic64 best = 0;  // The key of the best score so far.
  unsigned candidates = 0;
  unsigned count_above = 0;  // Of the tokens that rank above every candidate.
  uint64_t mass_above = 0;
  uint64_t mass_below = 0;  // Of those that rank below them all, and that top-k keeps.
};

// The rows that are in the workspace together. Each array has a part for each of them.
struct Slab {
  Call call;
  int64_t first_row;
  int64_t rows;
  int top_splits;
  RowSplits splits;  // Each has a block.
  Progress* progress;
  Bins* bins;
  uint64_t* tops;
  uint64_t* candidates;
};

__device__ Row LoadRow(const Slab& s, int64_t index) {
  Row row(s.call, s.first_row + index);
  row.SetTop(selection::MergeSplits(s.tops + index * s.top_splits, s.top_splits));
  return row;
}

// What the maxima of a row's splits tell about the rest of it.
class Binning {
 public:
  __device__ Binning(const Slab& s, int64_t index, const Row& row) : row_(row) {
    const float least_top = selection::ValueOf(
        selection::MergeSplits(s.tops + index * s.top_splits, s.top_splits, ~uint64_t{0},
                               [](uint64_t a, uint64_t b) { return a < b ? a : b; }));
    if (row.top_k() > 0 && row.top_k() <= s.top_splits) floor_ = least_top;
    // Normal logits lie within about four times the spread of those maxima. Narrower bins keep a
    // flat row from falling into one.
    const float range = 8 * row.Depth(least_top);
    if (s.top_splits >= 16 && range > 1e-30F && range < kMaxDepth) per_depth_ = kBins / range;
  }

  // Top-k keeps no logit below this.
  __device__ float floor() const { return floor_; }

  // kBins for a token that is left out.
  __device__ int BinOf(float logit) const {
    const float depth = row_.Depth(logit);
    return Row::Counts(depth) ? static_cast<int>(fminf(depth * per_depth_, kBins - 1)) : kBins;
  }

 private:
  const Row& row_;
  float floor_ = -INFINITY;
  float per_depth_ = kBins / kMaxDepth;
};

// A block's part of a row. It asks for each pack early, and for the first when it is made.
class Split {
 public:
  __device__ explicit Split(const Slab& s)
      : s_(s),
        row_(blockIdx.x / s.splits.count),
        at_(blockIdx.x % s.splits.count * s.splits.span),
        end_(min(at_ + s.splits.span, s.splits.length)) {
    at_ += Thread() * kPack;
    Fetch();
  }

  __device__ int64_t row() const { return row_; }

  // Calls visit(logits, first token) for this thread's packs, which are padded with -inf. It skips
  // those that lie wholly below `floor`.
  template <typename Visit>
  __device__ void ForEachPack(float floor, const Visit& visit) {
#pragma unroll 1
    while (at_ < end_) {
      const int64_t first = at_;
      const int count = gpu::PackCount(end_ - first);
      gpu::Pack pack = gpu::DecodePack(bits_, s_.call.p.dtype);
      at_ += kBlockPack;
      Fetch();
#pragma unroll
      for (int i = 0; i < kPack; ++i) pack.values[i] = i < count ? pack.values[i] : -INFINITY;
      float greatest = -INFINITY;
#pragma unroll
      for (const float logit : pack.values) greatest = fmaxf(greatest, logit);
      if (greatest >= floor) visit(pack.values, first);
    }
  }

 private:
  __device__ void Fetch() {
    bits_ =
        gpu::FetchPack(s_.call.inputs[kLogits], s_.call.p.dtype,
                       (s_.first_row + row_) * s_.splits.length + at_, gpu::PackCount(end_ - at_));
  }

  const Slab& s_;
  int64_t row_;
  int64_t at_;
  int64_t end_;
  gpu::PackBits bits_;
};

__global__ void __launch_bounds__(kThreads) HistogramKernel(const Slab s) {
  __shared__ selection::Histogram<kBins> masses;
  __shared__ unsigned counts[kBins];
  masses.Clear();
  for (int bin = Thread(); bin < kBins; bin += kThreads) counts[bin] = 0;
  __syncthreads();
  gpu::PdlBegin();
  Split split(s);
  const Row row = LoadRow(s, split.row());
  const Binning binning(s, split.row(), row);
  if (__syncthreads_or(!row.draws() || !row.filters()) != 0) return;
  split.ForEachPack(binning.floor(), [&](const float (&logits)[kPack], int64_t /*first*/) {
#pragma unroll
    for (const float logit : logits) {
      const int bin = binning.BinOf(logit);
      if (bin == kBins) continue;
      atomicAdd(&counts[bin], 1U);
      if (row.has_top_p()) masses.Add(bin, row.Mass(logit));
    }
  });
  __syncthreads();
  Bins& bins = s.bins[split.row()];
  for (int bin = Thread(); bin < kBins; bin += kThreads) {
    if (counts[bin] != 0) atomicAdd(&bins.counts[bin], counts[bin]);
    if (masses[bin] != 0) atomicAdd(&bins.masses[bin], Atomic64{masses[bin]});
  }
}

// The bins from `first` to `last` hold the candidates, and those before them are kept whole.
struct Bracket {
  int first = kBins;
  int last = kBins;
};

// The mass that top-k keeps is known only to within its last bin. So with both filters, the bracket
// runs from the earliest bin in which top-p can end to the bin in which top-k does.
__device__ Bracket FindBracket(const Row& row, const Bins& bins, Progress& progress) {
  struct Edge {
    int bin;
    uint64_t count_before, mass_before, mass;
  };
  __shared__ Edge edges[2];
  uint64_t counts[kBinsPerThread];
  uint64_t masses[kBinsPerThread];
  uint64_t own_count = 0;
  uint64_t own_mass = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    own_count += counts[i] = bins.counts[Thread() * kBinsPerThread + i];
    own_mass += masses[i] = bins.masses[Thread() * kBinsPerThread + i];
  }
  if (Thread() < 2) edges[Thread()] = {kBins, 0, 0, 0};
  const selection::Prefix count = selection::BlockPrefix(own_count);
  const selection::Prefix mass = selection::BlockPrefix(own_mass);
  const auto find = [&](bool by_mass, uint64_t target) {
    Edge edge = {Thread() * kBinsPerThread, count.before, mass.before, 0};
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      const uint64_t before = by_mass ? edge.mass_before : edge.count_before;
      edge.mass = masses[i];
      if (before < target && target <= before + (by_mass ? masses[i] : counts[i]))
        edges[by_mass] = edge;
      edge = {edge.bin + 1, edge.count_before + counts[i], edge.mass_before + masses[i], 0};
    }
    __syncthreads();
    return edges[by_mass];
  };
  const Edge of_k = find(false, row.top_k());
  const bool k_cuts = of_k.bin < kBins;
  const Edge of_p = find(true, row.MassNeeded(k_cuts ? of_k.mass_before : mass.total));
  const Edge first = row.has_top_p() ? of_p : of_k;
  if (Thread() == 0) {  // Every block of the row writes the same.
    progress.count_above = static_cast<unsigned>(first.count_before);
    progress.mass_above = first.mass_before;
    progress.mass_below = k_cuts ? 0 : mass.total - first.mass_before - first.mass;
  }
  return {first.bin, k_cuts ? of_k.bin : first.bin};
}

__global__ void __launch_bounds__(kThreads, 4) RaceKernel(const Slab s) {
  gpu::PdlBegin();
  Split split(s);
  const Row row = LoadRow(s, split.row());
  const Binning binning(s, split.row(), row);
  if (__syncthreads_or(!row.draws()) != 0) return;
  Progress& progress = s.progress[split.row()];
  Bracket bracket;
  if (s.call.p.may_filter) bracket = FindBracket(row, s.bins[split.row()], progress);
  bracket.last = min(bracket.last, kBins - 1);
  const uint64_t start = row.StartRace();
  uint64_t best = start;
  split.ForEachPack(binning.floor(), [&](const float (&logits)[kPack], int64_t first) {
    unsigned listed = 0;  // A bit for each candidate.
    unsigned count = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int bin = binning.BinOf(logits[i]);
      if (bin < bracket.first) {
        best = row.Race(best, logits[i], first + i);
      } else if (bin <= bracket.last) {
        listed |= 1U << i;
        ++count;
      }
    }
    if (count == 0) return;
    uint64_t* next =
        s.candidates + split.row() * s.splits.length + atomicAdd(&progress.candidates, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if ((listed >> i & 1) != 0) *next++ = selection::RankKey(logits[i], first + i);
    }
  });
  best = gpu::LaneReduce<selection::kLanes>(best, Greater());
  if (Thread() % selection::kLanes == 0 && best > start) atomicMax(&progress.best, Atomic64{best});
}

// The key of the winning score.
__device__ uint64_t Finish(const Row& row, const Progress& progress, const uint64_t* candidates) {
  const auto for_each = [&](const auto& visit) {
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < progress.candidates; first += kInFlight * kThreads) {
      uint64_t keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        keys[i] = first + i * kThreads < progress.candidates ? candidates[first + i * kThreads] : 0;
      }
#pragma unroll
      for (const uint64_t key : keys) {
        if (key != 0) visit(key);
      }
    }
  };
  const auto mass_of = [&](uint64_t key) { return row.Mass(selection::ValueOf(key)); };
  uint64_t least = 0;
  if (row.top_k() > 0 && row.top_k() - progress.count_above < progress.candidates) {
    least =
        selection::BelowTies(selection::RadixSelect(for_each, row.top_k() - progress.count_above));
  }
  if (row.has_top_p()) {
    uint64_t mass = 0;
    for_each([&](uint64_t key) { mass += key >= least ? mass_of(key) : 0; });
    mass = progress.mass_above + selection::BlockSum(mass) + progress.mass_below;
    least = selection::RadixSelect(for_each, least, row.MassNeeded(mass) - progress.mass_above,
                                   mass_of);
  }
  uint64_t best = Greater()(progress.best, row.StartRace());
  for_each([&](uint64_t key) {
    if (key >= least) best = row.Race(best, key);
  });
  return selection::BlockReduce(best, Greater());
}

// Every token of a short row is a candidate.
__global__ void __launch_bounds__(kThreads) FinishKernel(const Slab s) {
  __shared__ uint64_t keys[kShortRow];
  // The threads must agree on the settings, even if a client changes them under the call.
  alignas(Row) __shared__ char agreed[sizeof(Row)];
  gpu::PdlBegin();
  const Params& p = s.call.p;
  const bool is_short = p.length <= kShortRow;
  ErrorWord bad;
#pragma unroll 1
  for (int64_t index = blockIdx.x; index < s.rows; index += gridDim.x) {
    Row row(s.call, s.first_row + index);
    Progress progress = {0, static_cast<unsigned>(p.length)};
    if (is_short) {
      uint64_t top = 0;
      for (int i = Thread(); i < p.length; i += kThreads) {
        const int64_t at = (s.first_row + index) * p.length + i;
        keys[i] = selection::RankKey(gpu::LoadFloat(s.call.inputs[kLogits], p.dtype, at), i);
        top = Greater()(top, keys[i]);
      }
      row.SetTop(selection::BlockReduce(top, Greater()));
    } else {
      progress = s.progress[index];
      row.SetTop(selection::MergeSplits(s.tops + index * s.top_splits, s.top_splits));
    }
    if (Thread() == 0) *reinterpret_cast<Row*>(agreed) = row;
    __syncthreads();
    row = *reinterpret_cast<const Row*>(agreed);
    if (bad.code == 0) bad = row.Check(s.first_row + index);
    uint64_t winner = row.top();
    if (row.draws())
      winner = Finish(row, progress, is_short ? keys : s.candidates + index * p.length);
    if (Thread() == 0) selection::StoreIndex(s.call.out, p.out_dtype, s.first_row + index, winner);
    __syncthreads();
  }
  if (Thread() == 0 && bad.code != 0)
    gpu::ReportError(s.call.error, bad.code, bad.position, bad.value);
}

// Each block may report, so there are no more of them than may.
Status LaunchFinish(const Slab& s, bool pdl, Stream* stream) {
  return gpu::Launch(FinishKernel,
                     gpu::WithPdl({std::min(s.rows, IdRange::kMaxThreads), kThreads}, pdl), stream,
                     s);
}

// It lays out the workspace, with what must be cleared first.
Status LaunchLongRows(Slab s, const RowSplits& top_splits, bool pdl, const LaunchArgs& args) {
  const Params& p = s.call.p;
  uint64_t* const start = args.workspace_at<uint64_t>(0);
  s.progress = reinterpret_cast<Progress*>(start);
  s.bins = reinterpret_cast<Bins*>(s.progress + s.rows);
  s.tops = reinterpret_cast<uint64_t*>(s.bins + (p.may_filter ? s.rows : 0));
  s.candidates = s.tops + s.rows * s.top_splits;
  KS_RETURN_IF_ERROR(selection::LaunchRowMax({args.inputs[kLogits],
                                              p.dtype,
                                              s.first_row,
                                              s.rows,
                                              top_splits,
                                              {s.tops},
                                              start,
                                              s.tops - start},
                                             pdl, args.stream));
  const gpu::Grid grid = gpu::WithPdl({s.rows * s.splits.count, kThreads}, pdl);
  if (p.may_filter) KS_RETURN_IF_ERROR(gpu::Launch(HistogramKernel, grid, args.stream, s));
  if (p.may_draw) KS_RETURN_IF_ERROR(gpu::Launch(RaceKernel, grid, args.stream, s));
  return LaunchFinish(s, pdl, args.stream);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  // The worst case, in which one block has the whole row as candidates.
  constexpr double kSecondsPerRow = 5e-6;
  constexpr double kSecondsPerToken = 2e-9;
  constexpr int kBlocksPerProcessor = 4;
  const Params p = ParamsOf(problem);
  const bool pdl = gpu::SupportsPdl(device);
  Plan plan = {.estimated_seconds =
                   static_cast<double>(CeilDiv(p.rows, device.processors)) *
                   (kSecondsPerRow + static_cast<double>(p.length) * kSecondsPerToken)};
  if (p.length <= kShortRow || p.rows == 0) {
    plan.launch = [=](const LaunchArgs& args) {
      return LaunchFinish({Call::Of(p, args), 0, p.rows}, pdl, args.stream);
    };
    return plan;
  }
  const RowSplits top_splits = selection::RowMaxSplits(p.rows, p.length);
  const int64_t row_bytes = sizeof(Progress) + top_splits.count * sizeof(uint64_t) +
                            (p.may_filter ? sizeof(Bins) + p.length * sizeof(uint64_t) : 0);
  const int64_t at_once = selection::RowsAtOnce(p.rows, row_bytes, options);
  const RowSplits splits =
      RowSplits::Of(at_once, p.length, kBlockPack, kBlocksPerProcessor * device.processors);
  plan.workspace_bytes = at_once * row_bytes;
  plan.launch = [=](const LaunchArgs& args) -> Status {
    for (int64_t first = 0; first < p.rows; first += at_once) {
      const Slab slab = {Call::Of(p, args), first, std::min(at_once, p.rows - first),
                         top_splits.count, splits};
      KS_RETURN_IF_ERROR(LaunchLongRows(slab, top_splits, pdl, args));
    }
    return {};
  };
  return plan;
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "sample", "A histogram over the whole device, then radix selection where the filters end.",
    PlanPortable);

}  // namespace
}  // namespace kernelserve::sample
