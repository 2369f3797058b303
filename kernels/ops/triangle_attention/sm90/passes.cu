// Both passes are bound by memory, and keep their weights in shared memory. A warpgroup takes 64
// pairs at a time, and moves them between global memory and its fragments as PairRows does.
#include <bit>

#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/triangle_attention/sm90/projections.cuh"

namespace kernelserve::triangle_attention {
namespace {

// ---- The packed weights ----

template <int kChannels>
struct alignas(1024) SharedWeights {
  WeightHeader header;
  sm90::NormTable<kChannels> norm;
  sm90::Barrier loaded;

  __device__ uint32_t chunks() const { return sm90::SharedAddress(this + 1); }
};

struct WeightPackArgs {
  TensorRef inputs[kBiasWeight + 1];
  int channels, width, heads;
  int run;  // Of x.
  WeightHeader* packed;
};

// A thread takes one element of each matrix.
__global__ void PackPassWeights(const WeightPackArgs args) {
  const auto index = static_cast<int>(gpu::GlobalThread());
  const int channels = args.channels;
  const auto load = [&](int input, int at) {
    return gpu::LoadFloat(args.inputs[input].data, args.inputs[input].dtype, at);
  };
  const int feature = index / channels;
  const int channel = index % channels;
  const int outer = sm90::ColumnOf(feature, 8);
  const int inner = sm90::ColumnOf(channel, args.run);
  auto* matrix = reinterpret_cast<BFloat16*>(args.packed + 1);
  for (int input = kQWeight; input <= kGateWeight; ++input, matrix += args.width * channels) {
    StoreWeight(matrix + outer / kChunkWidth * kChunkWidth * channels, kChunkWidth,
                outer % kChunkWidth, inner, load(input, index));
  }
  StoreWeight(matrix, channels, inner, outer, load(kToOutWeight, channel * args.width + feature));
  if (feature < kMaxHeads) {
    StoreWeight(args.packed->bias_weight, kMaxHeads, feature, inner,
                feature < args.heads ? load(kBiasWeight, index) : 0);
  }
}

// ---- What the passes share ----

struct PassArgs {
  const void* x;  // At the slice's corner, as `out` is.
  void* out;
  TensorRef norm_weight, norm_bias;
  const WeightHeader* packed;
  BFloat16* projected;
  float* bias;
  const BFloat16* attended;
  int64_t row_stride, token_stride;  // In x, counted in pairs.
  int64_t tensor_stride;             // From q to k.
  uint32_t pairs, n, rows;
  int heads, head_shift;  // D is 2^head_shift.
  int width_chunks;
  // Where a block cannot hold all the weights, block b takes the tensors of part b % parts.
  int parts, part_tensors;
  float eps;
  bool residual;
};

// As many warpgroups as there are registers for.
KS_HOST_DEVICE constexpr int PassThreads(int64_t channels, bool finishes) {
  return (channels > (finishes ? 64 : 128) ? 2 : 3) * sm90::kWarpgroupSize;
}

// One of the two pairs that a thread has a share of. Past the slice's end, it repeats the last.
struct HeldPair {
  __device__ HeldPair(const PassArgs& args, uint32_t tile, int half) {
    const uint32_t index = tile * kTilePairs + threadIdx.x % sm90::kWarpgroupSize / 32 * 16 +
                           sm90::LaneIndex() / 4 + 8 * half;
    exists = index < args.pairs;
    const uint32_t pair = min(index, args.pairs - 1);
    const uint32_t line = pair / args.n;
    const uint32_t token = pair % args.n;
    const uint32_t batch = line / args.rows;
    const uint32_t row = line % args.rows;
    const int64_t plane = int64_t{args.n} * args.n;
    in_x = batch * plane + row * args.row_stride + token * args.token_stride;
    in_bias = batch * plane * args.heads + row * args.n + token;
    in_heads = (int64_t{line} * args.heads * args.n + token) << args.head_shift;
  }

  // Where the thread's 8 of the features 32*group to 32*group+31 lie, in a tensor stored by head.
  __device__ int64_t ByHead(const PassArgs& args, int group) const {
    const int feature = 32 * group + threadIdx.x % 4 * 8;
    return in_heads + ((feature >> args.head_shift) * args.n << args.head_shift) +
           (feature & ((1 << args.head_shift) - 1));
  }

  bool exists;
  int64_t in_x, in_bias, in_heads;
};

template <typename X, int kChannels>
__device__ sm90::PairRows<X, kChannels> LoadPairs(const PassArgs& args,
                                                  const HeldPair (&pairs)[2]) {
  const auto* x = static_cast<const X*>(args.x);
  sm90::PairRows<X, kChannels> rows;
  rows.Load({x + pairs[0].in_x * kChannels, x + pairs[1].in_x * kChannels});
  return rows;
}

// Brings what a pass reads of a pair into L2. The lanes of its quad take turns at every 64 bytes.
template <typename X, int kChannels, bool kFinishes>
__device__ void Prefetch(const PassArgs& args, const HeldPair& pair) {
  constexpr int kRun = 64 / sizeof(X);
  const auto prefetch = [](const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); };
  for (int channel = threadIdx.x % 4 * kRun; channel < kChannels; channel += 4 * kRun) {
    prefetch(static_cast<const X*>(args.x) + pair.in_x * kChannels + channel);
  }
#pragma unroll 1
  for (int head = threadIdx.x % 4; kFinishes && head < args.heads; head += 4) {
    const int64_t at = pair.in_heads + (head * args.n << args.head_shift);
    prefetch(args.attended + at);
    if (StoresGate(kChannels)) prefetch(args.projected + 3 * args.tensor_stride + at);
  }
}

// Loads the header and some chunks, and calls body(weights, pairs) on each of the warpgroup's
// tiles.
template <typename X, int kChannels, bool kFinishes, typename Body>
__device__ void RunPass(const PassArgs& args, int first_chunk, int chunks, Body body) {
  constexpr int kBytes = ChunkBytes(kChannels);
  auto& shared = sm90::DynamicShared<SharedWeights<kChannels>>();
  gpu::PdlBegin();
  if (threadIdx.x == 0) {
    shared.loaded.Init(1);
    sm90::FenceBarrierInit();
    shared.loaded.ArriveExpecting(sizeof(WeightHeader) + chunks * kBytes);
    sm90::BulkLoad(sm90::SharedAddress(&shared.header), args.packed, sizeof(WeightHeader),
                   shared.loaded);
    const auto* source = reinterpret_cast<const std::byte*>(args.packed + 1);
    for (int i = 0; i < chunks; ++i) {
      sm90::BulkLoad(shared.chunks() + i * kBytes, source + (first_chunk + i) * kBytes, kBytes,
                     shared.loaded);
    }
  }
  shared.norm.Fill(args.norm_weight, args.norm_bias, 16 / sizeof(X));
  __syncthreads();
  shared.loaded.Wait(0);
  const uint32_t blocks = gridDim.x / args.parts;
  constexpr int kGroups = PassThreads(kChannels, kFinishes) / sm90::kWarpgroupSize;
  const uint32_t stride = blocks * kGroups;
  for (uint32_t tile = sm90::WarpgroupIndex() * blocks + blockIdx.x / args.parts;
       tile * kTilePairs < args.pairs; tile += stride) {
    // Two warpgroups are too few to hide each other's loads.
    if constexpr (kGroups == 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        Prefetch<X, kChannels, kFinishes>(args, {args, tile + stride, half});
    }
    const HeldPair pairs[] = {{args, tile, 0}, {args, tile, 1}};
    body(shared, pairs);
  }
}

// ---- The passes ----

template <typename X, int kChannels>
__global__ void __launch_bounds__(PassThreads(kChannels, false), 1)
    ProjectPairs(const PassArgs args) {
  const int first_tensor = blockIdx.x % args.parts * args.part_tensors;
  const auto project = [&](const SharedWeights<kChannels>& shared, const HeldPair(&pairs)[2]) {
    uint32_t normal[kChannels / 16][4];
    Normalize(normal, LoadPairs<X, kChannels>(args, pairs), shared.norm, args.eps);
    uint32_t weights = shared.chunks();
    for (int tensor = first_tensor; tensor < first_tensor + args.part_tensors; ++tensor) {
#pragma unroll 1
      for (int chunk = 0; chunk < args.width_chunks; ++chunk, weights += ChunkBytes(kChannels)) {
        ProjectChunk(normal, weights, [&](int half, int group, uint4 run) {
          BFloat16* at = args.projected + tensor * args.tensor_stride +
                         pairs[half].ByHead(args, 2 * chunk + group);
          if (pairs[half].exists) *reinterpret_cast<uint4*>(at) = run;
        });
      }
    }
    if (args.bias == nullptr || first_tensor != 0) return;
    ProjectHeads<kMaxHeads>(normal, shared.header.bias_weight, [&](int half, int head, float bias) {
      if (pairs[half].exists && head < args.heads) {
        args.bias[pairs[half].in_bias + int64_t{head} * args.n * args.n] = bias;
      }
    });
  };
  RunPass<X, kChannels, false>(args, first_tensor * args.width_chunks,
                               args.part_tensors * args.width_chunks, project);
}

// A thread's share of one chunk of a tensor that is stored by head.
class HeadValues {
 public:
  __device__ void Load(const PassArgs& args, const BFloat16* tensor, const HeldPair (&pairs)[2],
                       int chunk) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const BFloat16* at = tensor + pairs[i % 2].ByHead(args, 2 * chunk + i / 2);
      runs_[i % 2][i / 2] = __ldcg(reinterpret_cast<const uint4*>(at));
    }
  }

  // Indexed as an accumulator is.
  __device__ float operator[](int slot) const {
    const uint4& run = runs_[slot / 2 % 2][slot / 16];
    const uint32_t words[] = {run.x, run.y, run.z, run.w};
    const float2 pair = gpu::Unpack2<BFloat16>(words[slot % 16 / 4]);
    return slot % 2 == 0 ? pair.x : pair.y;
  }

 private:
  uint4 runs_[2][2];
};

template <typename X, int kChannels>
__global__ void __launch_bounds__(PassThreads(kChannels, true), 1)
    FinishPairs(const PassArgs args) {
  constexpr bool kStoredGate = StoresGate(kChannels);
  constexpr int kBytes = ChunkBytes(kChannels);
  const int gate_chunks = kStoredGate ? 0 : args.width_chunks;
  const auto finish = [&](const SharedWeights<kChannels>& shared, const HeldPair(&pairs)[2]) {
    HeadValues attended;
    std::conditional_t<kStoredGate, HeadValues, float[kChunkWidth / 2]> logits;
    const auto load = [&](int chunk) {
      attended.Load(args, args.attended, pairs, chunk);
      if constexpr (kStoredGate) {
        logits.Load(args, args.projected + 3 * args.tensor_stride, pairs, chunk);
      }
    };
    load(0);
    sm90::PairRows<X, kChannels> x;
    [[maybe_unused]] uint32_t normal[kChannels / 16][4];
    if constexpr (!kStoredGate) {
      x = LoadPairs<X, kChannels>(args, pairs);
      Normalize(normal, x, shared.norm, args.eps);
      Multiply(logits, normal, shared.chunks());
    }
    sm90::PairRows<X, kChannels> update = {};
#pragma unroll 1
    for (int chunk = 0; chunk < args.width_chunks; ++chunk) {
      const auto gate = [&](int slot) {
        return sm90::TimesSigmoid(attended[slot], -sm90::kLog2OfE * logits[slot]);
      };
      uint32_t gated[kChunkWidth / 16][4];
#pragma unroll
      for (int i = 0; i < kChunkWidth / 4; ++i) {
        gated[i / 4][i % 4] = gpu::Pack2<BFloat16>(gate(2 * i), gate(2 * i + 1));
      }
#pragma unroll
      for (auto& fragment : gated) sm90::KeepInRegisters(fragment);
      if (chunk + 1 < args.width_chunks) load(chunk + 1);
      sm90::KeepInRegisters(update.values);
      sm90::MmaFence();
      IssueProduct(update.values, gated, shared.chunks() + (gate_chunks + chunk) * kBytes, true);
      // The next chunk's gate, which the last chunk drops. If it is a product of its own,
      // nvcc 13.0 may give `gated` the registers of `normal`.
      if constexpr (!kStoredGate)
        IssueProduct(logits, normal, shared.chunks() + (chunk + 1) * kBytes, false);
      sm90::MmaCommit();
      sm90::MmaWait();
      sm90::KeepInRegisters(update.values);
      if constexpr (!kStoredGate) sm90::KeepInRegisters(logits);
    }
    if (args.residual) {
      if constexpr (kStoredGate) x = LoadPairs<X, kChannels>(args, pairs);
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) update.values[i] += x.values[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (pairs[half].exists)
        update.Store(half, static_cast<X*>(args.out) + pairs[half].in_x * kChannels);
    }
  };
  RunPass<X, kChannels, true>(args, 4 * args.width_chunks - gate_chunks,
                              gate_chunks + args.width_chunks, finish);
}

// ---- Launching ----

struct PassKernels {
  void (*project)(PassArgs);
  void (*finish)(PassArgs);
};

template <int kChannels>
PassKernels KernelsOf(DType dtype) {
  if (dtype == DType::kF32) {
    return {ProjectPairs<float, kChannels>, FinishPairs<float, kChannels>};
  }
  return {ProjectPairs<BFloat16, kChannels>, FinishPairs<BFloat16, kChannels>};
}

PassKernels KernelsFor(const Params& p) {
  if (p.channels == 64) return KernelsOf<64>(p.dtype);
  return p.channels == 128 ? KernelsOf<128>(p.dtype) : KernelsOf<256>(p.dtype);
}

PassArgs ArgsFor(const Passes& passes, const LaunchArgs& args, const Slice& slice,
                 const Intermediates& buffers) {
  const Params& p = passes.p;
  const int64_t row_stride = p.ending ? 1 : p.n;
  const int64_t corner =
      (slice.first_batch * p.n * p.n + slice.first_row * row_stride) * p.channels * SizeOf(p.dtype);
  const int64_t pairs = slice.batches * slice.rows * p.n;
  return {.x = static_cast<const std::byte*>(args.inputs[kX]) + corner,
          .out = static_cast<std::byte*>(args.outputs[0]) + corner,
          .norm_weight = passes.operands.input(args, kNormWeight),
          .norm_bias = passes.operands.input(args, kNormBias),
          .packed = static_cast<const WeightHeader*>(args.packed),
          .projected = static_cast<BFloat16*>(buffers.projected),
          .bias = buffers.bias,
          .attended = static_cast<const BFloat16*>(buffers.attended),
          .row_stride = row_stride,
          .token_stride = p.ending ? p.n : 1,
          .tensor_stride = pairs * p.heads * p.head_size,
          .pairs = static_cast<uint32_t>(pairs),
          .n = static_cast<uint32_t>(p.n),
          .rows = static_cast<uint32_t>(slice.rows),
          .heads = static_cast<int>(p.heads),
          .head_shift = std::countr_zero(static_cast<uint32_t>(p.head_size)),
          .width_chunks = static_cast<int>(p.heads * p.head_size / kChunkWidth),
          .parts = 1,
          .eps = p.eps,
          .residual = p.residual};
}

int SharedBytes(const Params& p, int matrices) {
  return static_cast<int>(sizeof(SharedWeights<kMaxChannels>) +
                          matrices * p.heads * p.head_size * p.channels * sizeof(BFloat16));
}

gpu::Grid PassGrid(const Params& p, int processors, const PassArgs& pass, bool finishes,
                   int matrices) {
  const int64_t tiles = CeilDiv(int64_t{pass.pairs}, kTilePairs);
  return {.blocks = std::min<int64_t>(tiles, processors / pass.parts) * pass.parts,
          .threads = PassThreads(p.channels, finishes),
          .shared_bytes = SharedBytes(p, matrices),
          .pdl = true};
}

}  // namespace

Packing Passes::PackWeights() const {
  const int64_t elements = p.heads * p.head_size * p.channels;
  const auto launch = [*this, elements](const LaunchArgs& args) {
    constexpr int kThreads = 256;
    WeightPackArgs pack = {
        .channels = static_cast<int>(p.channels),
        .width = static_cast<int>(p.heads * p.head_size),
        .heads = static_cast<int>(p.heads),
        .run = static_cast<int>(16 / SizeOf(p.dtype)),
        .packed = static_cast<WeightHeader*>(args.packed),
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    for (int input = kQWeight; input <= kBiasWeight; ++input) {
      pack.inputs[input] = operands.input(args, input);
    }
    return gpu::Launch(PackPassWeights, {.blocks = elements / kThreads, .threads = kThreads},
                       args.stream, pack);
  };
  return {.inputs = {kQWeight, kKWeight, kVWeight, kGateWeight, kToOutWeight, kBiasWeight},
          .key = StrCat(p.dtype),
          .bytes = static_cast<int64_t>(sizeof(WeightHeader) + 5 * elements * sizeof(BFloat16)),
          .pack = launch};
}

Status Passes::Project(const LaunchArgs& args, const Slice& slice,
                       const Intermediates& buffers) const {
  PassArgs pass = ArgsFor(*this, args, slice, buffers);
  if (buffers.projected != nullptr) pass.part_tensors = StoresGate(p.channels) ? 4 : 3;
  if (SharedBytes(p, pass.part_tensors) > sm90::kMaxSharedBytes) {
    std::swap(pass.parts, pass.part_tensors);
  }
  return gpu::Launch(KernelsFor(p).project, PassGrid(p, processors, pass, false, pass.part_tensors),
                     args.stream, pass);
}

Status Passes::Finish(const LaunchArgs& args, const Slice& slice,
                      const Intermediates& buffers) const {
  const PassArgs pass = ArgsFor(*this, args, slice, buffers);
  return gpu::Launch(KernelsFor(p).finish,
                     PassGrid(p, processors, pass, true, StoresGate(p.channels) ? 1 : 2),
                     args.stream, pass);
}

}  // namespace kernelserve::triangle_attention
