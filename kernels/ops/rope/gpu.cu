// rope.portable. A group of threads takes one head of one token, and each thread eight of its
// pairs. In a decode step only latency counts, so every load starts as soon as its address is
// known.
#include <algorithm>
#include <array>
#include <bit>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/all_reduce.cuh"
#include "kernels/ops/rope/op.h"

namespace kernelserve::rope {
namespace {

using gpu::kPack;
using gpu::Pack;
using gpu::PackBits;

constexpr int kThreads = 128;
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
  uint32_t token_blocks;
  bool early;  // No launch that may still be running writes an input but qkv.
  EarlierErrors earlier;
  ErrorWord* error;
};

// T is the 16-bit type of a problem whose packs are whole, or void for any problem.
template <typename T>
__global__ void __launch_bounds__(kThreads) RopeKernel(const Params p, const LaunchParams launch) {
  const DType dtype = std::is_void_v<T> ? p.dtype : gpu::kDTypeOf<T>;
  const auto thread = static_cast<int>(threadIdx.x);
  gpu::PdlLaunchDependents();
  const uint32_t token = blockIdx.x / launch.token_blocks;
  const int group =
      static_cast<int>((blockIdx.x - token * launch.token_blocks) * kThreads + thread) >>
      reduction::Log2(launch.lanes);
  const Head head = p.HeadAt(group);
  // Groups past the last head hold nothing, but must reach the barriers.
  const int lane = group < p.heads() ? reduction::GroupLane(launch.lanes) : kThreads;
  const Share<!std::is_void_v<T>> share(p, lane);

  PackBits bits[2];
  uint32_t earlier_codes = 0;
  const auto wait_and_fetch = [&] {
    gpu::PdlWait();
    share.Fetch(bits, p.qkv, dtype, (int64_t{token} * p.heads() + group) * p.head_dim);
    // With a word for each thread, all of them take one trip to memory.
    if (thread < launch.earlier.count) earlier_codes = launch.earlier.words[thread].code;
  };
  if (!launch.early) wait_and_fetch();
  PackBits norm_weight[2] = {};
  if (head.norm_weight != nullptr) share.Fetch(norm_weight, head.norm_weight, dtype, 0);
  const int64_t position = p.PositionOf(token);
  const bool rotates = head.rotates && share.rotates && p.HasAngles(position);
  const int angles = rotates ? share.pairs : 0;
  const int64_t first_angle = (rotates ? position : 0) * p.rotary_dim + share.first_pair;
  const PackBits cosines = share.Fetch(p.cos_sin, DType::kF32, first_angle, angles);
  const PackBits sines =
      share.Fetch(p.cos_sin, DType::kF32, first_angle + p.rotary_dim / 2, angles);
  const auto [row, bad] = p.Place(token, position, p.cached && group >= p.q_heads);
  if (launch.early) wait_and_fetch();

#pragma unroll 1
  for (int i = kThreads + thread; i < launch.earlier.count; i += kThreads) {
    earlier_codes |= launch.earlier.words[i].code;
  }
  if (__syncthreads_or(earlier_codes != 0) != 0) {
    if (thread == 0) launch.error->code = kSkipped;
    return;
  }

  Pack packs[2] = {gpu::DecodePack(bits[0], dtype), gpu::DecodePack(bits[1], dtype)};
  if (p.q_norm_weight != nullptr || p.k_norm_weight != nullptr) {
    const float scale = InverseRms(p, packs, launch.lanes);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (head.norm_weight == nullptr) break;
      const Pack weight = gpu::DecodePack(norm_weight[i], dtype);
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        packs[i].values[j] = packs[i].values[j] * scale * weight.values[j];
      }
    }
  }
  if (rotates && p.interleaved) Rotate<true>(packs, cosines, sines);
  if (rotates && !p.interleaved) Rotate<false>(packs, cosines, sines);
  if (position == kAbsent) packs[0] = packs[1] = {};
  share.Store(packs, head.out, dtype, (int64_t{token} * head.count + head.index) * p.head_dim);
  if (row != kAbsent) share.Store(packs, head.cache, dtype, p.CacheRow(row, head) * p.head_dim);
  if (bad.code != 0 && head.index == 0 && lane == 0) {
    gpu::ReportError(launch.error, bad.code, bad.position, bad.value);
  }
}

bool LooksUpConstants(const LaunchArgs& args) {
  return std::ranges::all_of(
      std::array{kPositions, kCosSin, kQNormWeight, kKNormWeight, kSlots, kBlockTable, kSequence},
      [&](Input input) { return args.inputs[input] == nullptr || args.is_constant(input); });
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  const int lanes = static_cast<int>(
      std::bit_ceil<uint32_t>(LanesFor(p.rotary_dim) + LanesFor(p.head_dim - p.rotary_dim)));
  const auto token_blocks = static_cast<uint32_t>(CeilDiv(p.heads() * lanes, kThreads));
  const gpu::Grid grid = {
      .blocks = p.tokens * token_blocks, .threads = kThreads, .pdl = gpu::SupportsPdl(device)};
  auto kernel = &RopeKernel<void>;
  if (p.dtype != DType::kF32 && p.head_dim % (2 * kPack) == 0 && p.rotary_dim % (2 * kPack) == 0) {
    kernel = gpu::Dispatch16Bit(p.dtype, [&]<typename T>() { return &RopeKernel<T>; });
  }
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.01),
              .launch =
                  [=](const LaunchArgs& args) {
                    return gpu::Launch(
                        kernel, grid, args.stream, p.Bind(args),
                        {lanes, token_blocks, LooksUpConstants(args), args.earlier, args.error});
                  },
              .skips_after_error = true};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "rope", "One launch, with a group of threads for each head of each token.", PlanPortable);

}  // namespace
}  // namespace kernelserve::rope
