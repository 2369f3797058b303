// How the portable kernels divide rows among threads, and hold them in registers. As in a split-K
// GEMM, a row that is too long for one group of threads is cut into splits, whose partial states
// are merged afterwards.
#pragma once

#include <algorithm>
#include <bit>
#include <functional>
#include <optional>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/all_reduce.cuh"
#include "kernels/lib/tensor_ref.h"

namespace kernelserve::reduction {

inline constexpr int kThreads = 128;  // In a block, unless one group has more.
inline constexpr int kPacks = 4;      // A thread loads this many before it waits for any.
inline constexpr int kValuesPerThread = kPacks * kPack;
static_assert(kMaxRowInRegisters == kMaxThreads * kValuesPerThread);

struct Split {
  ReduceShape shape;
  int threads = 1;           // In the group that reduces one split: a power of two.
  int64_t splits = 1;        // Of each row.
  int64_t split_length = 0;  // For contiguous rows. The splits of a column interleave.
};

// The smallest group with a thread for each item, or else the largest.
inline int GroupSizeFor(int64_t items) {
  return static_cast<int>(std::bit_ceil<uint32_t>(std::clamp<int64_t>(items, 1, kMaxThreads)));
}

inline gpu::Grid GroupGrid(int64_t groups, int group_size = 1) {
  const int threads = std::max(group_size, kThreads);
  return {CeilDiv(groups, threads / group_size), threads};
}

inline gpu::Grid RowGrid(const Split& split) {
  return GroupGrid(split.shape.outer * split.splits, split.threads);
}

// Each split fits in its group's registers. So does a whole row, if `max_threads` can hold it.
inline Split SplitRows(const ReduceShape& shape, int max_threads = kMaxThreads) {
  const int64_t wanted = CeilDiv(shape.length, kValuesPerThread);
  const int threads = wanted <= max_threads ? GroupSizeFor(wanted) : kThreads;
  const int64_t length = int64_t{threads} * kValuesPerThread;
  return {shape, threads, std::max<int64_t>(CeilDiv(shape.length, length), 1), length};
}

// For Plan::estimated_seconds. `passes` counts the reads and the writes of the whole tensor.
inline double SecondsOfPasses(int passes, const Split& split, DType dtype,
                              const DeviceInfo& device) {
  constexpr double kRowBytes = 64;       // A short row wastes most of each access.
  constexpr double kLoadSeconds = 1e-6;  // For a thread that waits on one load after another.
  const ReduceShape& shape = split.shape;
  const double bytes = static_cast<double>(shape.elements()) * SizeOf(dtype) +
                       kRowBytes * static_cast<double>(shape.rows() + shape.results);
  int64_t loads = shape.rows_per_result() * split.splits / kMaxThreads;
  if (!shape.contiguous()) loads += shape.length / (split.splits * split.threads * kPacks);
  return EstimateSeconds({0, passes * bytes}, device, 1) +
         kLoadSeconds * static_cast<double>(loads);
}

inline bool RegisterPortable(const std::string& op, const decltype(Kernel::plan)& plan) {
  return gpu::RegisterPortableKernel(
      op, "Holds short rows in registers, and splits long ones among blocks.", plan);
}

// Which values a thread holds, and how they move.
enum class Access : uint8_t {
  kVector,   // Whole, aligned packs of one type, 16 bytes at a time.
  kStrided,  // Single elements of one type, kStride apart, which coalesce at any alignment.
  // Packs of any dtype and alignment, both found at run time. That takes more instructions than
  // 16-bit values can afford at full bandwidth.
  kGeneric,
};
inline constexpr int kStride = 32;

// `out` is the dtype of a result shaped like x, if there is one.
inline Access ChooseAccess(const ReduceShape& shape, DType x, std::optional<DType> out = {}) {
  // The bound keeps the number of groups, each with a pack or more, in 32 bits.
  if (shape.elements() == 0 || shape.elements() / kPack > INT32_MAX) return Access::kGeneric;
  if (out.value_or(x) != x) return Access::kGeneric;
  const bool aligned = shape.width() % kPack == 0;
  // Strided access needs a group of kStride threads. It also suits a result in f32, where a pack
  // takes two stores that do not coalesce with the next thread's.
  const bool fills_warp = shape.contiguous() && shape.length > kStride / 2 * kValuesPerThread;
  if (fills_warp && (!aligned || out == DType::kF32)) return Access::kStrided;
  return aligned ? Access::kVector : Access::kGeneric;
}

// The split that this thread's group works on. Groups past the last row get an empty one, since
// they must still reach the block's barriers.
struct RowSlice {
  // An Index holds the number of any group.
  template <typename Index>
  __device__ static RowSlice Of(const Split& split) {
    const auto group = static_cast<Index>(gpu::GlobalThread() >> Log2(split.threads));
    const auto splits = static_cast<Index>(split.splits);
    const Index row = splits == 1 ? group : group / splits;
    const auto index = static_cast<int>(group - row * splits);
    const int64_t start = index * split.split_length;
    const bool exists = row < split.shape.outer;
    const int64_t size = exists ? min(split.shape.length - start, split.split_length) : 0;
    return {row,
            row % static_cast<Index>(split.shape.results),
            index,
            start,
            row * split.shape.length + start,
            static_cast<int>(size),
            exists && GroupLane(split.threads) == 0};
  }

  int64_t row;
  int64_t result;
  int index;      // Among the row's splits.
  int64_t start;  // Of its first element, in the row.
  int64_t first;  // The same, in the tensor.
  int size;
  bool leader;  // Whether this thread writes the group's results.
};

// How many values exist in packs that are `step` apart, when `left` elements follow the first.
__device__ inline int CountValues(int left, int step) {
  int count = 0;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) count += min(max(left - i * step, 0), kPack);
  return count;
}

// Loads whole, aligned packs, of which the first `count` values exist. The others are 0.
template <Cache kCache, typename T, typename Step, int N>
__device__ void LoadVectors(const T* first, Step step, int count, Pack (&packs)[N]) {
  constexpr DType kDType = gpu::kDTypeOf<T>;
  gpu::PackBits bits[N] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i * kPack >= count) continue;
    bits[i] = gpu::FetchWholePack(first + i * step, kDType, 0, kCache == Cache::kEvictFirst);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) packs[i] = gpu::DecodePack(bits[i], kDType);
}

// Sets each value to function(value, the other pack's).
template <typename Function>
__device__ void ZipPack(Pack& pack, const Pack& other, const Function& function) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.values[i] = function(pack.values[i], other.values[i]);
}

// Sets all but the first `count` values.
__device__ inline void PadPacks(Pack (&packs)[kPacks], int count, float padding) {
  if (count >= kValuesPerThread) return;
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) {
    if (i >= count) packs[i / kPack].values[i % kPack] = padding;
  }
}

// Folds a pack at a time, which rounds less than one long chain.
template <typename Op>
__device__ float FoldPacks(const Pack (&packs)[kPacks]) {
  float total = Op::kIdentity;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    float part = Op::Term(packs[i].values[0]);
#pragma unroll
    for (int j = 1; j < kPack; ++j) part = Op::Combine(part, Op::Term(packs[i].values[j]));
    total = Op::Combine(total, part);
  }
  return total;
}

// Each thread holds kValuesPerThread values as f32, and those that exist come first. T is the type
// of x and of the result, except with generic access.
template <typename T, Access kAccess>
class RowTile : public RowSlice {
 public:
  static constexpr bool kGeneric = kAccess == Access::kGeneric;
  static constexpr bool kStrided = kAccess == Access::kStrided;
  // Two of the largest blocks fit on a multiprocessor, so one loads while the other computes.
  static constexpr int kLaunchBound = kGeneric ? kMaxThreads : 2 * kMaxThreads;

  __device__ static DType DTypeOf(TensorRef x) { return kGeneric ? x.dtype : gpu::kDTypeOf<T>; }

  // Loads as much as fits of the group's slice, from element `skip` on. Missing values are 0.
  __device__ RowTile(const Split& split, TensorRef x, int skip = 0)
      : RowSlice(Of<std::conditional_t<kGeneric, int64_t, uint32_t>>(split)),
        threads_(split.threads) {
    const int lane = GroupLane(threads_);
    offset_ =
        skip + (kStrided ? (lane & -kStride) * kValuesPerThread + lane % kStride : lane * kPack);
    count_ = kStrided ? CeilDiv(size - offset_, kStride) : CountValues(size - offset_, step());
    Load<T>(x, first + offset_, count_, packs_);
  }

  // Fold is over this thread's values. The rest are over the tile, and the whole block must call.
  template <typename Op>
  __device__ float Fold() {
    if constexpr (std::is_same_v<Op, Max>) PadPacks(packs_, count_, Max::kIdentity);
    return FoldPacks<Op>(packs_);
  }
  template <typename Op>
  __device__ float Reduce() {
    return GroupAllReduce<Op>(Fold<Op>(), threads_);
  }

  // Replaces each value by exp(value - the maximum).
  __device__ OnlineSoftmax Exponentiate() {
    const float row_max = Reduce<Max>();
    Map([shift = ExpShift(row_max)](float x) { return expf(x - shift); });
    return {row_max, Reduce<Sum>()};
  }

  // Replaces each value by its deviation from the mean.
  __device__ Welford Center() {
    const float mean = Reduce<Sum>() / static_cast<float>(size);
    Subtract(mean);
    return {mean, Reduce<SumOfSquares>(), static_cast<float>(size)};
  }

  // Missing values stay 0.
  __device__ void Subtract(float amount) {
    Map([amount](float x) { return x - amount; });
    PadPacks(packs_, count_, 0);
  }

  // The sums are rounded as a tensor of `dtype` would hold them.
  __device__ void AddRounded(const RowTile& other, DType dtype) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) ZipPack(packs_[i], other.packs_[i], std::plus<>());
    if (dtype == DType::kF32) return;
    Map([dtype](float x) {
      return dtype == DType::kF16 ? gpu::ToFloat(gpu::FromFloat<gpu::Half>(x))
                                  : gpu::ToFloat(gpu::FromFloat<gpu::BFloat16>(x));
    });
  }

  template <typename Function>
  __device__ void Map(const Function& function) {
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i) {
      float& value = packs_[i / kPack].values[i % kPack];
      value = function(value);
    }
  }

  // Sets each value to function(value, its element of `other`), unless that tensor is absent. The
  // slice starts at element `from` there. With typed access it is T or f32.
  template <typename Function>
  __device__ void Zip(TensorRef other, int64_t from, const Function& function) {
    const auto zip = [&]<typename U>(U /*type*/) {
      const int count = FreshCount();
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (i * kPack >= count) break;
        Pack theirs[1];
        Load<U>(other, from + offset_ + i * step(), count - i * kPack, theirs);
        ZipPack(packs_[i], theirs[0], function);
      }
    };
    if (other.data == nullptr) return;
    if (std::is_same_v<T, float> || other.dtype == DType::kF32) return zip(0.0F);
    zip(T());
  }

  // The weight and the bias have an element for each position in the row, or are absent.
  __device__ void Store(TensorRef out, TensorRef weight = {}, TensorRef bias = {}) {
    Zip(weight, start, std::multiplies<>());
    Zip(bias, start, std::plus<>());
    const int count = FreshCount();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t at = first + offset_ + i * step();
      const int left = count - i * kPack;
      if (left <= 0) break;
      if constexpr (kStrided) {
        T* const to = static_cast<T*>(out.data) + at;
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          if (j < left) to[j * kStride] = gpu::FromFloat<T>(packs_[i].values[j]);
        }
      } else if constexpr (kGeneric) {
        gpu::StorePack(out.data, out.dtype, at, gpu::PackCount(left), packs_[i]);
      } else {
        gpu::StoreWholePack(out.data, gpu::kDTypeOf<T>, at, packs_[i]);
      }
    }
  }

 private:
  // From each of a thread's packs to the next.
  __device__ int step() const { return kPack * (kStrided ? kStride : threads_); }

  // Hides count_ from the compiler, which would otherwise keep the 32 predicates of strided access
  // from one pass to the next. Packing them into a register costs more than comparing again.
  __device__ int FreshCount() const {
    int count = count_;
#ifdef __CUDA_ARCH__
    if (kStrided) asm volatile("" : "+r"(count));
#endif
    return count;
  }

  // All loads start before any value is converted.
  template <typename U, int N>
  __device__ void Load(TensorRef x, int64_t at, int count, Pack (&packs)[N]) const {
    if constexpr (kStrided) {
      const U* const from = static_cast<const U*>(x.data) + at;
      U elements[N * kPack] = {};
#pragma unroll
      for (int i = 0; i < N * kPack; ++i) {
        if (i < count) elements[i] = from[i * kStride];
      }
#pragma unroll
      for (int i = 0; i < N * kPack; ++i)
        packs[i / kPack].values[i % kPack] = gpu::ToFloat(elements[i]);
    } else if constexpr (kGeneric) {
      gpu::PackBits bits[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        bits[i] =
            gpu::FetchPack(x.data, x.dtype, at + i * step(), gpu::PackCount(count - i * kPack));
      }
#pragma unroll
      for (int i = 0; i < N; ++i) packs[i] = gpu::DecodePack(bits[i], x.dtype);
    } else {
      LoadVectors<Cache::kKeep>(static_cast<const U*>(x.data) + at, step(), count, packs);
    }
  }

  int threads_;
  int offset_;  // Of this thread's first value, in the slice.
  int count_;   // Of its values that exist.
  Pack packs_[kPacks];
};

using GenericTile = RowTile<float, Access::kGeneric>;

// Calls body.operator()<Tile>(). The first is for any access but the generic one.
template <typename Body>
auto DispatchTypedTile(Access access, DType dtype, const Body& body) {
  return gpu::DispatchFloat(dtype, [&]<typename T>() {
    if (access == Access::kVector) return body.template operator()<RowTile<T, Access::kVector>>();
    return body.template operator()<RowTile<T, Access::kStrided>>();
  });
}

template <typename Body>
auto DispatchTile(Access access, DType dtype, const Body& body) {
  if (access == Access::kGeneric) return body.template operator()<GenericTile>();
  return DispatchTypedTile(access, dtype, body);
}

}  // namespace kernelserve::reduction
