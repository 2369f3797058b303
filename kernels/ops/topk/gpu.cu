// Each block keeps the k greatest keys of one chunk of a row. For a small k, the same kernel then
// runs on what was kept, until one block has it all. For a large k that would gain too little, so
// the blocks sort what they keep, and pairs of sorted runs are merged.
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/select/radix_select.cuh"
#include "kernels/ops/topk/few_rows.cuh"
#include "kernels/ops/topk/short_rows.cuh"

namespace kernelserve::topk {
namespace {

using gpu::kPack;
using selection::kThreads;
using selection::Thread;
using selection::ValueOf;

constexpr int kPacks = 2;
constexpr int kKeys = kPacks * kPack;  // In each thread's registers.
constexpr int kChunk = kThreads * kKeys;
constexpr int kFewK = kThreads / 2;
constexpr int kSmallK = kChunk / 4;

// The rows that are in the workspace together.
struct Slab {
  Params p;
  const void* x;
  void* indices;
  void* values;
  int64_t first_row;
  int64_t stride;  // From one row's keys to the next row's.
  int chunks;      // Of a row of x.
  float2* sums;    // For each of those, its greatest value m and the sum of exp(x - m).
};

// One launch's rows of keys.
struct Level {
  const uint64_t* from;  // Null for x itself.
  uint64_t* to;          // Null for the outputs.
  int64_t length;
};

// One block's part of a row, of x or of the keys that an earlier launch kept.
struct Chunk {
  const void* x;
  DType dtype;
  const uint64_t* keys;  // Null for x.
  int64_t first;         // Where it starts in either.
  int begin;             // And in its row.
  int length;

  // Of this thread's element number i.
  __device__ int Place(int i) const {
    if (keys != nullptr) return i * kThreads + Thread();
    return (i / kPack * kThreads + Thread()) * kPack + i % kPack;
  }

  __device__ uint64_t KeyAt(int place) const {
    if (keys != nullptr) return keys[first + place];
    return selection::RankKey(gpu::LoadFloat(x, dtype, first + place), begin + place);
  }

  // Past the end, the values are -inf. It returns a bit for each of the others.
  __device__ unsigned Load(float (&values)[kKeys]) const {
    unsigned present = 0;
    if (keys != nullptr) {
      uint64_t loaded[kKeys];
#pragma unroll
      for (int i = 0; i < kKeys; ++i) loaded[i] = keys[first + min(Place(i), length - 1)];
#pragma unroll
      for (int i = 0; i < kKeys; ++i) values[i] = ValueOf(loaded[i]);
      present = (1U << (length + kThreads - 1 - Thread()) / kThreads) - 1;
    } else {
      gpu::PackBits bits[kPacks];
#pragma unroll
      for (int j = 0; j < kPacks; ++j) {
        const int count = gpu::PackCount(length - Place(j * kPack));
        bits[j] = gpu::FetchPack(x, dtype, first + Place(j * kPack), count);
        present |= ((1U << count) - 1) << j * kPack;
      }
#pragma unroll
      for (int j = 0; j < kPacks; ++j) {
        const gpu::Pack pack = gpu::DecodePack(bits[j], dtype);
#pragma unroll
        for (int i = 0; i < kPack; ++i) values[j * kPack + i] = pack.values[i];
      }
    }
    if (length == kChunk) return present;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) values[i] = (present >> i & 1) != 0 ? values[i] : -INFINITY;
    return present;
  }
};

__device__ float2 SumOfChunk(const float (&values)[kKeys], float own_max) {
  const float greatest =
      selection::BlockReduce(own_max, [](float a, float b) { return fmaxf(a, b); });
  const float shift = greatest == -INFINITY ? 0 : greatest;
  float sum = 0;
#pragma unroll
  for (const float value : values) sum += expf(value - shift);
  return make_float2(greatest, selection::BlockSum(sum));
}

// A value that at least `count` of the threads' maxima reach, and few other elements do. The
// threads form groups, each of which finds the value that its share of `count` reaches.
__device__ float LowerBound(float own_max, int count) {
  constexpr int kGroups = 8;
  constexpr int kMembers = kThreads / kGroups;
  alignas(16) __shared__ float maxima[kGroups][kMembers + 4];  // Padded against bank conflicts.
  float* const group = maxima[Thread() % kGroups];
  group[Thread() / kGroups] = own_max;
  __syncthreads();
  int greater = 0;
#pragma unroll
  for (int i = 0; i < kMembers; i += 4) {
    const auto others = *reinterpret_cast<const gpu::Vector<float>*>(group + i);
#pragma unroll
    for (const float other : others.values) greater += other > own_max ? 1 : 0;
  }
  return selection::BlockReduce(greater * kGroups < count ? own_max : INFINITY,
                                [](float a, float b) { return fminf(a, b); });
}

// Puts the `count` greatest keys in `kept`, in order, unless too many elements reach the bound. So
// few remain that each can be compared with all the others.
__device__ bool TryKeepFew(const Chunk& chunk, const float (&values)[kKeys], unsigned present,
                           float own_max, int count, uint64_t* kept) {
  constexpr int kMostCandidates = 512;
  __shared__ uint64_t candidates[kMostCandidates];
  __shared__ int listed;
  if (Thread() == 0) listed = 0;
  const float bound = LowerBound(own_max, count);
#pragma unroll
  for (int i = 0; i < kKeys; ++i) present &= values[i] < bound ? ~(1U << i) : ~0U;
  for (; present != 0; present &= present - 1) {
    const int slot = atomicAdd(&listed, 1);
    if (slot >= kMostCandidates) break;
    candidates[slot] = chunk.KeyAt(chunk.Place(__ffs(static_cast<int>(present)) - 1));
  }
  __syncthreads();
  const int total = listed;
  if (total > kMostCandidates) return false;
  for (int i = Thread(); i < total; i += kThreads) {
    const uint64_t key = candidates[i];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < total; ++other) rank += candidates[other] > key ? 1 : 0;
    if (rank < count) kept[rank] = key;
  }
  __syncthreads();
  return true;
}

// The same for any count and any values, but in no order.
__device__ void Keep(const Chunk& chunk, const float (&values)[kKeys], unsigned present, int count,
                     uint64_t* kept) {
  uint64_t keys[kKeys];
#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    keys[i] = chunk.keys == nullptr
                  ? selection::RankKey(values[i], chunk.begin + chunk.Place(i))
                  : chunk.keys[chunk.first + min(chunk.Place(i), chunk.length - 1)];
    if ((present >> i & 1) == 0) keys[i] = 0;
  }
  const auto for_each = [&](const auto& visit) {
#pragma unroll
    for (const uint64_t key : keys) {
      if (key != 0) visit(key);
    }
  };
  const uint64_t least = count < chunk.length ? selection::RadixSelect(for_each, count) : 0;
  int own = 0;
  for_each([&](uint64_t key) { own += key >= least ? 1 : 0; });
  uint64_t* next = kept + selection::BlockPrefix(own).before;
  for_each([&](uint64_t key) {
    if (key >= least) *next++ = key;
  });
  __syncthreads();
}

// A bitonic sort, greatest first. `count` is a power of two.
__device__ void SortInBlock(uint64_t* keys, int count) {
  for (int size = 2; size <= count; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = Thread(); pair < count / 2; pair += kThreads) {
        const int at = 2 * pair - (pair & (distance - 1));
        const uint64_t first = keys[at];
        const uint64_t second = keys[at + distance];
        if ((first < second) != ((at & size) == 0)) continue;
        keys[at] = second;
        keys[at + distance] = first;
      }
      __syncthreads();
    }
  }
}

// Writes one of `parts` shares of a row's outputs, from its k sorted keys.
__device__ void WriteOutputs(const Slab& s, int64_t row, const uint64_t* keys, int part,
                             int parts) {
  const Params& p = s.p;
  const float greatest = ValueOf(keys[0]);
  float sum = 0;
  if (p.value == Value::kSoftmaxOfChosen) {
#pragma unroll 16
    for (int64_t j = Thread(); j < p.k; j += kThreads) sum += expf(ValueOf(keys[j]) - greatest);
  } else if (p.value == Value::kSoftmaxOfRow) {
#pragma unroll 1
    for (int chunk = Thread(); chunk < s.chunks; chunk += kThreads) {
      const float2 own = s.sums[row * s.chunks + chunk];
      sum += own.y * expf(own.x - greatest);
    }
  }
  if (p.value != Value::kElement) sum = selection::BlockSum(sum);
  row += s.first_row;
#pragma unroll 1
  for (int64_t j = part * kThreads + Thread(); j < p.k; j += parts * kThreads) {
    float value = ValueOf(keys[j]);
    if (p.value != Value::kElement) {
      value = expf(value - greatest) / sum;
    } else if (value == 0) {  // The key has lost its sign.
      value = gpu::LoadFloat(s.x, p.dtype, row * p.length + selection::IndexOf(keys[j]));
    }
    selection::StoreIndex(s.indices, p.index_dtype, row * p.k + j, keys[j]);
    gpu::StoreFloat(s.values, p.value_dtype, row * p.k + j, value);
  }
}

// Its dynamic shared memory holds `capacity` keys: a power of two, and enough for those it keeps.
__global__ void __launch_bounds__(kThreads, 3)
    SelectKernel(const Slab s, const Level level, int capacity) {
  uint64_t* const kept = gpu::DynamicShared<uint64_t>();
  const auto chunks = static_cast<unsigned>(CeilDiv(level.length, kChunk));
  const int64_t row = blockIdx.x / chunks;
  const int index = static_cast<int>(blockIdx.x % chunks);
  const int begin = index * kChunk;
  const int64_t first = level.from != nullptr ? row * s.stride : (s.first_row + row) * level.length;
  const Chunk chunk = {s.x,        s.p.dtype,
                       level.from, first + begin,
                       begin,      static_cast<int>(min(level.length - begin, int64_t{kChunk}))};
  const int count = static_cast<int>(min(int64_t{chunk.length}, s.p.k));
  for (int i = count + Thread(); i < capacity; i += kThreads) kept[i] = 0;
  gpu::PdlBegin();

  float values[kKeys];
  const unsigned present = chunk.Load(values);
  float own_max = -INFINITY;  // Of the numbers: a NaN passes any bound.
#pragma unroll
  for (const float value : values) own_max = fmaxf(own_max, value);
  if (level.from == nullptr && s.p.value == Value::kSoftmaxOfRow) {
    const float2 sum = SumOfChunk(values, own_max);
    if (Thread() == 0) s.sums[blockIdx.x] = sum;
  }
  if (count > kFewK || !TryKeepFew(chunk, values, present, own_max, count, kept)) {
    Keep(chunk, values, present, count, kept);
    if (level.to == nullptr || s.p.k > kSmallK) SortInBlock(kept, capacity);
  }
  if (level.to == nullptr) return WriteOutputs(s, row, kept, 0, 1);
  uint64_t* const to = level.to + row * s.stride + index * min(s.p.k, int64_t{kChunk});
  for (int i = Thread(); i < count; i += kThreads) to[i] = kept[i];
}

// Joins each two neighbouring runs, and keeps the first k. A key's new place is its old one, plus
// the number of greater keys in the other run.
__global__ void __launch_bounds__(kThreads)
    MergeRunsKernel(const Slab s, const Level level, unsigned run) {
  gpu::PdlBegin();
  const auto length = static_cast<unsigned>(level.length);
  const unsigned blocks = CeilDiv(length, unsigned{kThreads});
  const int64_t first = blockIdx.x / blocks * s.stride;
  const unsigned at = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (at >= length) return;
  const uint64_t key = level.from[first + at];
  const unsigned other = min((at / run ^ 1) * run, length);
  unsigned low = other;
  for (unsigned high = min(other + run, length); low < high;) {
    const unsigned middle = (low + high) / 2;
    if (level.from[first + middle] > key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const int64_t place = at % run + (low - other);
  if (place < s.p.k) level.to[first + at / run / 2 * min(s.p.k, int64_t{2} * run) + place] = key;
}

__global__ void __launch_bounds__(kThreads)
    OutputKernel(const Slab s, const uint64_t* keys, int parts) {
  gpu::PdlBegin();
  const int block = blockIdx.x;
  WriteOutputs(s, block / parts, keys + block / parts * s.stride, block % parts, parts);
}

// How many of `length` keys remain when each `group` of them keeps k.
int64_t Remaining(int64_t length, int64_t group, int64_t k) {
  return length / group * std::min(k, group) + std::min(k, length % group);
}

// `buffers` has room for twice the keys that the first launch keeps.
Status LaunchSlab(const Slab& s, int64_t rows, uint64_t* buffers, bool pdl, Stream* stream) {
  const int64_t k = s.p.k;
  Level level = {nullptr, buffers, s.p.length};
  const auto grid = [&](int64_t blocks, int bytes = 0) {
    return gpu::WithPdl({rows * blocks, kThreads, bytes}, pdl);
  };
  const auto advance = [&](int64_t group) {
    level = {level.to, level.to == buffers ? buffers + rows * s.stride : buffers,
             Remaining(level.length, group, k)};
  };
  int64_t run = std::min<int64_t>(k, kChunk);
  const int capacity = static_cast<int>(std::bit_ceil(static_cast<uint64_t>(run)));
  do {
    const int64_t chunks = CeilDiv(level.length, kChunk);
    if (chunks == 1) level.to = nullptr;
    KS_RETURN_IF_ERROR(gpu::Launch(SelectKernel, grid(chunks, capacity * int{sizeof(uint64_t)}),
                                   stream, s, level, capacity));
    if (chunks == 1) return {};
    advance(kChunk);
  } while (k <= kSmallK);
  for (; level.length > run; run = std::min(k, 2 * run)) {
    KS_RETURN_IF_ERROR(gpu::Launch(MergeRunsKernel, grid(CeilDiv(level.length, kThreads)), stream,
                                   s, level, static_cast<unsigned>(run)));
    advance(2 * run);
  }
  // For a softmax, each part sums the whole row.
  constexpr int64_t kMostParts = 32;
  const int parts = static_cast<int>(std::min(CeilDiv(k, kSmallK), kMostParts));
  return gpu::Launch(OutputKernel, grid(parts), stream, s, level.from, parts);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  const bool pdl = gpu::SupportsPdl(device);
  if (few_rows::Suits(p, device)) return few_rows::MakePlan(p, pdl);
  if (short_rows::Suits(p, device)) return short_rows::MakePlan(p, device, pdl);
  const int chunks = static_cast<int>(CeilDiv(p.length, kChunk));
  const int64_t stride = chunks == 1 ? 0 : Remaining(p.length, kChunk, p.k);
  const int64_t row_bytes = (2 * stride + chunks) * int64_t{sizeof(uint64_t)};
  const int64_t at_once = selection::RowsAtOnce(p.rows, row_bytes, options);
  const double block_seconds = p.k > kSmallK ? 1e-4 : 1e-5;
  return Plan{.workspace_bytes = at_once * row_bytes,
              .estimated_seconds =
                  static_cast<double>(CeilDiv(p.rows * chunks, device.processors)) * block_seconds,
              .launch = [=](const LaunchArgs& args) -> Status {
                uint64_t* const buffers = args.workspace_at<uint64_t>(0) + at_once * chunks;
                for (int64_t first = 0; first < p.rows; first += at_once) {
                  const Slab slab = {p,
                                     args.inputs[0],
                                     args.outputs[p.index_output],
                                     args.outputs[p.value_output],
                                     first,
                                     stride,
                                     chunks,
                                     args.workspace_at<float2>(0)};
                  KS_RETURN_IF_ERROR(LaunchSlab(slab, std::min(at_once, p.rows - first), buffers,
                                                pdl, args.stream));
                }
                return {};
              }};
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return gpu::RegisterPortableKernel(
      op, "A warp for each short row, and radix selection over long ones.", PlanPortable);
});

}  // namespace
}  // namespace kernelserve::topk
