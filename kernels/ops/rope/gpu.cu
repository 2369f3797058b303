// rope.portable. A group of threads takes one head of one token, and each thread eight of its
// pairs. In a decode step only latency counts, so every load starts as soon as its address is
// known.
#include <bit>

#include "kernels/core/registry.h"
#include "kernels/lib/reduce/all_reduce.cuh"
#include "kernels/ops/rope/op.h"

namespace kernelserve::rope {
namespace {

using gpu::kPack;
using gpu::Pack;
using gpu::PackBits;

constexpr int kThreads = 128;
static_assert(kMaxHeadDim / 2 / kPack + 1 <= kThreads, "a block holds the largest head");

KS_HOST_DEVICE inline int LanesFor(int values) { return CeilDiv(values / 2, kPack); }

// The two packs of a head that one thread holds. The first lanes take the values that rotate, and
// the next the others. Any further lanes hold nothing.
struct Share {
  __device__ Share(const Params& p, int lane) : rotates(lane < LanesFor(p.rotary_dim)) {
    const int start = rotates ? 0 : p.rotary_dim;
    const int half = (rotates ? p.rotary_dim : p.head_dim - p.rotary_dim) / 2;
    first_pair = (rotates ? lane : lane - LanesFor(p.rotary_dim)) * kPack;
    pairs = gpu::PackCount(half - first_pair);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      offset[i] = start + (p.interleaved ? 2 * first_pair + i * kPack : first_pair + i * half);
      count[i] = p.interleaved ? gpu::PackCount(2 * pairs - i * kPack) : pairs;
    }
  }

  bool rotates;
  int first_pair;
  int pairs;
  int offset[2];
  int count[2];
};

// With kWhole, every pack is empty or whole and aligned, which leaves little code to fetch.
template <bool kWhole>
__device__ PackBits Fetch(const void* data, DType dtype, int64_t first, int count) {
  if (!kWhole) return gpu::FetchPack(data, dtype, first, count);
  return count > 0 ? gpu::FetchWholePack(data, dtype, first) : PackBits{};
}

// All that a thread reads, other than qkv.
struct Lookup {
  PackBits cosines = {};
  PackBits sines = {};
  PackBits norm_weight[2] = {};
  Placement placement;
};

template <bool kWhole>
__device__ Lookup LookUp(const Params& p, DType dtype, int64_t index, const Head& head,
                         const Share& share) {
  Lookup found;
  const Token token = p.Read(index);
  if (head.norm_weight != nullptr) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      found.norm_weight[i] =
          Fetch<kWhole>(head.norm_weight, dtype, share.offset[i], share.count[i]);
    }
  }
  if (head.rotates && share.rotates && p.HasAngles(token)) {
    const int64_t first = token.position * p.rotary_dim + share.first_pair;
    found.cosines = Fetch<kWhole>(p.cos_sin, DType::kF32, first, share.pairs);
    found.sines = Fetch<kWhole>(p.cos_sin, DType::kF32, first + p.rotary_dim / 2, share.pairs);
  }
  found.placement = p.Place(token);
  return found;
}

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
__device__ void Rotate(Pack (&packs)[2], const Lookup& lookup) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    float& real = kInterleaved ? packs[2 * i / kPack].values[2 * i % kPack] : packs[0].values[i];
    float& imaginary =
        kInterleaved ? packs[2 * i / kPack].values[2 * i % kPack + 1] : packs[1].values[i];
    const float cosine = __uint_as_float(lookup.cosines.words[i]);
    const float sine = __uint_as_float(lookup.sines.words[i]);
    const float turned = real * cosine - imaginary * sine;
    imaginary = imaginary * cosine + real * sine;
    real = turned;
  }
}

// T is the 16-bit type of a problem whose packs are whole, or void for any problem. With `early`,
// no running launch writes an input but qkv.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    RopeKernel(const Params p, int lanes, bool early, const EarlierErrors earlier,
               ErrorWord* error) {
  constexpr bool kWhole = !std::is_void_v<T>;
  const DType dtype = kWhole ? gpu::kDTypeOf<T> : p.dtype;
  gpu::PdlLaunchDependents();
  // Groups past the end repeat the last one's loads, as they must reach the barriers.
  const int64_t group = gpu::GlobalThread() >> reduction::Log2(lanes);
  const int64_t row = min(group, p.tokens * p.heads() - 1);
  const int64_t token = row / p.heads();
  const Head head = p.HeadAt(row - token * p.heads());
  const Share share(p, reduction::GroupLane(lanes));
  Lookup lookup;
  if (early) lookup = LookUp<kWhole>(p, dtype, token, head, share);
  gpu::PdlWait();

  PackBits bits[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    bits[i] = Fetch<kWhole>(p.qkv, dtype, row * p.head_dim + share.offset[i], share.count[i]);
  }
  if (!early) lookup = LookUp<kWhole>(p, dtype, token, head, share);
  // Each thread reads one earlier word, so that all of them take one trip to memory.
  bool skip = false;
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < earlier.count; i += kThreads) {
    skip |= EarlierErrors{earlier.words + i, 1}.Skip(error);
  }
  if (__syncthreads_or(skip) != 0) return;

  Pack packs[2] = {gpu::DecodePack(bits[0], dtype), gpu::DecodePack(bits[1], dtype)};
  if (p.q_norm_weight != nullptr || p.k_norm_weight != nullptr) {
    const float scale = InverseRms(p, packs, lanes);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (head.norm_weight == nullptr) break;
      const Pack weight = gpu::DecodePack(lookup.norm_weight[i], dtype);
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        packs[i].values[j] = packs[i].values[j] * scale * weight.values[j];
      }
    }
  }
  if (head.rotates && share.rotates) {
    p.interleaved ? Rotate<true>(packs, lookup) : Rotate<false>(packs, lookup);
  }
  if (group != row) return;

  const auto store = [&](void* to, int64_t to_row) {
    if (to == nullptr || to_row == kAbsent) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t first = (to_row * head.count + head.index) * p.head_dim + share.offset[i];
      if (!kWhole) gpu::StorePack(to, dtype, first, share.count[i], packs[i]);
      if (kWhole && share.pairs > 0) gpu::StoreWholePack(to, dtype, first, packs[i]);
    }
  };
  const Placement& placement = lookup.placement;
  if (!placement.live) packs[0] = packs[1] = {};
  store(head.out, token);
  store(head.cache, placement.slot);
  const ErrorWord& bad = placement.error;
  if (bad.code != 0 && row == token * p.heads() && reduction::GroupLane(lanes) == 0) {
    gpu::ReportError(error, bad.code, bad.position, bad.value);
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
  const gpu::Grid grid = {.blocks = CeilDiv(p.tokens * p.heads(), kThreads / lanes),
                          .threads = kThreads,
                          .pdl = gpu::SupportsPdl(device)};
  auto kernel = &RopeKernel<void>;
  if (p.dtype != DType::kF32 && p.head_dim % (2 * kPack) == 0 && p.rotary_dim % (2 * kPack) == 0) {
    kernel = gpu::Dispatch16Bit(p.dtype, [&]<typename T>() { return &RopeKernel<T>; });
  }
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.01),
              .launch =
                  [=](const LaunchArgs& args) {
                    return gpu::Launch(kernel, grid, args.stream, p.Bind(args), lanes,
                                       LooksUpConstants(args), args.earlier, args.error);
                  },
              .skips_after_error = true};
}

const bool kRegistered = RegisterKernel({
    .op = "rope",
    .name = "rope.portable",
    .doc = "One launch, with a group of threads for each head of each token.",
    .backend = gpu::kBackend,
    .plan = PlanPortable,
});

}  // namespace
}  // namespace kernelserve::rope
