// Each block keeps the k greatest keys of one chunk of a row. For a small k, the same kernel then
// runs on what was kept, until one block has it all. For a large k that would gain too little, so
// the blocks sort what they keep, and pairs of sorted runs are merged.
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/select/radix_select.cuh"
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

// Past the row's end, the keys are 0.
__device__ void LoadKeys(const Slab& s, const Level& level, int64_t row, int64_t begin,
                         uint64_t (&keys)[kKeys]) {
  if (level.from != nullptr) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int64_t at = begin + i * kThreads + Thread();
      keys[i] = at < level.length ? level.from[row * s.stride + at] : 0;
    }
    return;
  }
  const auto start = [&](int j) { return begin + (j * kThreads + Thread()) * kPack; };
  gpu::PackBits bits[kPacks];
#pragma unroll
  for (int j = 0; j < kPacks; ++j) {
    bits[j] = gpu::FetchPack(s.x, s.p.dtype, (s.first_row + row) * level.length + start(j),
                             gpu::PackCount(level.length - start(j)));
  }
#pragma unroll
  for (int j = 0; j < kPacks; ++j) {
    const gpu::Pack pack = gpu::DecodePack(bits[j], s.p.dtype);
    const int count = gpu::PackCount(level.length - start(j));
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      keys[j * kPack + i] = i < count ? selection::RankKey(pack.values[i], start(j) + i) : 0;
    }
  }
}

template <typename ForEach>
__device__ float2 SumOfChunk(const ForEach& for_each) {
  float greatest = -INFINITY;
  for_each([&](uint64_t key) { greatest = fmaxf(greatest, ValueOf(key)); });
  greatest = selection::BlockReduce(greatest, [](float a, float b) { return fmaxf(a, b); });
  const float shift = greatest == -INFINITY ? 0 : greatest;
  float sum = 0;
  for_each([&](uint64_t key) { sum += expf(ValueOf(key) - shift); });
  return make_float2(greatest, selection::BlockSum(sum));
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
#pragma unroll 4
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
__global__ void __launch_bounds__(kThreads)
    SelectKernel(const Slab s, const Level level, int capacity) {
  uint64_t* const kept = gpu::DynamicShared<uint64_t>();
  const auto chunks = static_cast<unsigned>(CeilDiv(level.length, kChunk));
  const int64_t row = blockIdx.x / chunks;
  const int64_t chunk = blockIdx.x % chunks;
  const int64_t present = min(level.length - chunk * kChunk, int64_t{kChunk});
  const int count = static_cast<int>(min(present, s.p.k));
  for (int i = count + Thread(); i < capacity; i += kThreads) kept[i] = 0;
  gpu::PdlBegin();

  uint64_t keys[kKeys];
  LoadKeys(s, level, row, chunk * kChunk, keys);
  const auto for_each = [&](const auto& visit) {
#pragma unroll
    for (const uint64_t key : keys) {
      if (key != 0) visit(key);
    }
  };
  if (level.from == nullptr && s.p.value == Value::kSoftmaxOfRow) {
    const float2 sum = SumOfChunk(for_each);
    if (Thread() == 0) s.sums[blockIdx.x] = sum;
  }
  const uint64_t least = count < present ? selection::RadixSelect(for_each, count) : 0;
  int own = 0;
  for_each([&](uint64_t key) { own += key >= least ? 1 : 0; });
  uint64_t* next = kept + selection::BlockPrefix(own).before;
  for_each([&](uint64_t key) {
    if (key >= least) *next++ = key;
  });
  __syncthreads();

  if (level.to == nullptr || s.p.k > kSmallK) SortInBlock(kept, capacity);
  if (level.to == nullptr) return WriteOutputs(s, row, kept, 0, 1);
  uint64_t* const to = level.to + row * s.stride + chunk * min(s.p.k, int64_t{kChunk});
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
