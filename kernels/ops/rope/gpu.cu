// rope.portable. A group of threads takes one head of one token, and each thread eight of its
// pairs. In a decode step only latency counts, so every load starts as soon as its address is
// known. With many tokens a group takes several heads, which share the token's angles and its place
// in the cache, and whose loads are in flight together.
#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/all_reduce.cuh"
#include "kernels/ops/rope/op.h"

namespace kernelserve::rope {
namespace {

using gpu::kPack;
using gpu::Pack;
using gpu::PackBits;

constexpr int kThreads = 128;
constexpr int kSeveralHeads = 4;
static_assert(kMaxHeadDim / 2 / kPack + 1 <= kThreads, "a block holds the largest head");

KS_HOST_DEVICE inline int LanesFor(uint32_t values) {
  return static_cast<int>(CeilDiv(values, 2U * kPack));
}

// The two packs of a head that one thread holds. The first lanes take the values that rotate, and
// the next the others. Any further lanes hold nothing. With kWhole, every pack is empty, or whole
// and aligned, which leaves little code to fetch and run.
template <bool kWhole>
struct Share {
  __device__ Share(const Params& p, int lane) : rotates(lane < LanesFor(p.rotary_dim)) {
    const int rest = p.rotary_start == 0 ? p.rotary_dim : 0;
    const int start = rotates ? p.rotary_start : rest;
    const int half = (rotates ? p.rotary_dim : p.head_dim - p.rotary_dim) >> 1;
    first_pair = (rotates ? lane : lane - LanesFor(p.rotary_dim)) * kPack;
    pairs = min(half - first_pair, kPack);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      offset[i] = start + (p.interleaved ? 2 * first_pair + i * kPack : first_pair + i * half);
      count[i] = !kWhole && p.interleaved ? min(2 * pairs - i * kPack, kPack) : pairs;
    }
  }

  __device__ static PackBits Fetch(const void* data, DType dtype, int64_t first, int values) {
    if (!kWhole) return gpu::FetchPack(data, dtype, first, values);
    return values > 0 ? gpu::FetchWholePack(data, dtype, first) : PackBits{};
  }

  // `head` is the index of its first element.
  __device__ void Fetch(PackBits (&bits)[2], const void* data, DType dtype, int64_t head) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) bits[i] = Fetch(data, dtype, head + offset[i], count[i]);
  }

  __device__ void Store(const Pack (&packs)[2], void* data, DType dtype, int64_t head) const {
    if (data == nullptr || pairs <= 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (kWhole) gpu::StoreWholePack(data, dtype, head + offset[i], packs[i]);
      if (!kWhole) gpu::StorePack(data, dtype, head + offset[i], count[i], packs[i]);
    }
  }

  bool rotates;
  int first_pair;
  int pairs;  // This and the counts may be negative.
  int offset[2];
  int count[2];
};

// Every thread of the block must call.
__device__ inline float InverseRms(const Params& p, const Pack (&packs)[2], int lanes) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    squares += packs[0].values[i] * packs[0].values[i] + packs[1].values[i] * packs[1].values[i];
  }
  squares = reduction::GroupAllReduce<reduction::Sum>(squares, lanes);
  return 1 / sqrtf(squares / static_cast<float>(p.head_dim) + p.eps);
}

__device__ inline void Scale(Pack (&packs)[2], float scale, const PackBits (&weights)[2],
                             DType dtype) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Pack weight = gpu::DecodePack(weights[i], dtype);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      packs[i].values[j] = packs[i].values[j] * scale * weight.values[j];
    }
  }
}

template <bool kInterleaved>
__device__ void Rotate(Pack (&packs)[2], const PackBits& cosines, const PackBits& sines) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    float& real = kInterleaved ? packs[2 * i / kPack].values[2 * i % kPack] : packs[0].values[i];
    float& imaginary =
        kInterleaved ? packs[2 * i / kPack].values[2 * i % kPack + 1] : packs[1].values[i];
    const float cosine = __uint_as_float(cosines.words[i]);
    const float sine = __uint_as_float(sines.words[i]);
    const float turned = real * cosine - imaginary * sine;
    imaginary = imaginary * cosine + real * sine;
    real = turned;
  }
}

struct LaunchParams {
  int lanes;  // In a group: a power of two.
  int token_groups;
  bool early;  // No launch that may still be running writes an input but qkv.
  EarlierErrors earlier;
  ErrorWord* error;
};

// T is the 16-bit type of a problem whose packs are whole, or void for any problem. A group takes
// kHeads neighbouring heads.
template <typename T, int kHeads>
__global__ void __launch_bounds__(kThreads) RopeKernel(const Params p, const LaunchParams launch) {
  const DType dtype = std::is_void_v<T> ? p.dtype : gpu::kDTypeOf<T>;
  const auto thread = static_cast<int>(threadIdx.x);
  gpu::PdlLaunchDependents();
  const int64_t group = gpu::GlobalThread() >> reduction::Log2(launch.lanes);
  // Groups past the last token's heads hold nothing, but must reach the barriers.
  const int64_t token = min(group / launch.token_groups, p.tokens - 1);
  const int first_head = static_cast<int>(group - token * launch.token_groups) * kHeads;
  const int lane = first_head < p.heads() ? reduction::GroupLane(launch.lanes) : kThreads;
  const Share<!std::is_void_v<T>> share(p, lane);
  const auto exists = [&](int i) { return i == 0 || first_head + i < p.heads(); };

  PackBits bits[kHeads][2] = {};
  uint32_t earlier_codes = 0;
  const auto wait_and_fetch = [&] {
    gpu::PdlWait();
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const int64_t row = token * p.heads() + first_head + i;
      if (exists(i)) share.Fetch(bits[i], p.qkv, dtype, row * p.head_dim);
    }
    // With a word for each thread, all of them take one trip to memory.
    if (thread < launch.earlier.count) earlier_codes = launch.earlier.words[thread].code;
  };
  PackBits norm_weight[2] = {};
  const auto fetch_norm_weight = [&](const Head& head) {
    if (head.norm_weight != nullptr) share.Fetch(norm_weight, head.norm_weight, dtype, 0);
  };
  if (!launch.early) wait_and_fetch();
  fetch_norm_weight(p.HeadAt(first_head));
  const int64_t position = p.PositionOf(token);
  // The heads that rotate come first.
  const bool has_angles = p.HeadAt(first_head).rotates && share.rotates && p.HasAngles(position);
  const int angles = has_angles ? share.pairs : 0;
  const int64_t first_angle = (has_angles ? position : 0) * p.rotary_dim + share.first_pair;
  const PackBits cosines = share.Fetch(p.cos_sin, DType::kF32, first_angle, angles);
  const PackBits sines =
      share.Fetch(p.cos_sin, DType::kF32, first_angle + p.rotary_dim / 2, angles);
  const bool appends = p.cached && p.kv_heads > 0 && first_head + kHeads > p.q_heads;
  const auto [row, bad] = p.Place(token, position, appends);
  if (launch.early) wait_and_fetch();

#pragma unroll 1
  for (int i = kThreads + thread; i < launch.earlier.count; i += kThreads) {
    earlier_codes |= launch.earlier.words[i].code;
  }
  if (__syncthreads_or(earlier_codes != 0) != 0) {
    if (thread == 0) launch.error->code = kSkipped;
    return;
  }

#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const Head head = p.HeadAt(first_head + i);
    Pack packs[2] = {gpu::DecodePack(bits[i][0], dtype), gpu::DecodePack(bits[i][1], dtype)};
    if (p.q_norm_weight != nullptr || p.k_norm_weight != nullptr) {
      if (i > 0) fetch_norm_weight(head);
      const float scale = InverseRms(p, packs, launch.lanes);
      if (head.norm_weight != nullptr) Scale(packs, scale, norm_weight, dtype);
    }
    if (has_angles && head.rotates && p.interleaved) Rotate<true>(packs, cosines, sines);
    if (has_angles && head.rotates && !p.interleaved) Rotate<false>(packs, cosines, sines);
    if (position == kAbsent) packs[0] = packs[1] = {};
    if (!exists(i)) continue;
    share.Store(packs, head.out, dtype, (token * head.count + head.index) * p.head_dim);
    if (row != kAbsent) share.Store(packs, head.cache, dtype, p.CacheRow(row, head) * p.head_dim);
  }
  // A token's last group has seen every check.
  if (bad.code != 0 && first_head + kHeads >= p.heads() && lane == 0) {
    gpu::ReportError(launch.error, bad.code, bad.position, bad.value);
  }
}

bool LooksUpConstants(const LaunchArgs& args) {
  return std::ranges::all_of(
      std::array{kPositions, kCosSin, kQNormWeight, kKNormWeight, kSlots, kBlockTable, kSequence},
      [&](Input input) { return args.inputs[input] == nullptr || args.is_constant(input); });
}

std::string ConfigName(int heads) { return StrCat("heads", heads); }

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  constexpr int64_t kThreadsToFillProcessor = 1024;
  const Params p = ParamsOf(problem);
  const int lanes = static_cast<int>(
      std::bit_ceil<uint32_t>(LanesFor(p.rotary_dim) + LanesFor(p.head_dim - p.rotary_dim)));
  const bool whole =
      p.dtype != DType::kF32 && p.head_dim % (2 * kPack) == 0 && p.rotary_dim % (2 * kPack) == 0;
  bool several =
      whole && p.tokens * p.heads() * lanes > kThreadsToFillProcessor * device.processors;
  if (!options.config.empty()) several = options.config == ConfigName(kSeveralHeads);
  if (several && !whole) {
    return Decline("this configuration needs 16-bit values, and D and R that are multiples of 16");
  }
  auto kernel = &RopeKernel<void, 1>;
  if (whole) {
    kernel = gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
      return several ? &RopeKernel<T, kSeveralHeads> : &RopeKernel<T, 1>;
    });
  }
  const int heads = several ? kSeveralHeads : 1;
  const int token_groups = CeilDiv(p.heads(), heads);
  const gpu::Grid grid = {.blocks = CeilDiv(p.tokens * token_groups * lanes, kThreads),
                          .threads = kThreads,
                          .pdl = gpu::SupportsPdl(device)};
  return Plan{.config = ConfigName(heads),
              .estimated_seconds = EstimateSeconds(problem.cost, device, 0.01),
              .launch =
                  [=](const LaunchArgs& args) {
                    return gpu::Launch(
                        kernel, grid, args.stream, p.Bind(args),
                        {lanes, token_groups, LooksUpConstants(args), args.earlier, args.error});
                  },
              .skips_after_error = true};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "rope", "One launch, with a group of threads for one or four heads of a token.", PlanPortable,
    {ConfigName(1), ConfigName(kSeveralHeads)});

}  // namespace
}  // namespace kernelserve::rope
