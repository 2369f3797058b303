// Takes a block's range of a tile through shared memory with cp.async: forward for the statistics,
// and then backward for the output.
//
// Step s lies in stage s % stages, so the way forward leaves the last steps in shared memory. On
// the way back each freed stage takes the latest step that was dropped, which is the likeliest to
// be in L2. A thread reads only the vectors that it copied itself, so the stages need no barriers.
#pragma once

#include "kernels/lib/reduce/sm90/layout.cuh"
#include "kernels/lib/sm90/copy_async.cuh"

namespace kernelserve::reduction {

using RawVector = gpu::Vector<uint32_t>;

// The first kPerVector<T> values of the result are the vector's.
template <typename T>
__device__ Pack DecodeVector(const RawVector& vector) {
  const auto [a, b, c, d] = vector.values;
  return gpu::DecodePack({{a, b, c, d}}, gpu::kDTypeOf<T>);
}

template <Cache kCache, typename T>
__device__ void StoreVector(T* at, const Pack& pack) {
  const auto word = [&](int i) -> uint32_t {
    if constexpr (std::is_same_v<T, float>) {
      return __float_as_uint(pack.values[i]);
    } else {
      return gpu::Pack2<T>(pack.values[2 * i], pack.values[2 * i + 1]);
    }
  };
  if constexpr (kCache == Cache::kEvictFirst) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(word(0)),
                 "r"(word(1)), "r"(word(2)), "r"(word(3))
                 : "memory");
  } else {
    *reinterpret_cast<RawVector*>(at) = {{word(0), word(1), word(2), word(3)}};
  }
}

// What a thread has in registers: one step's vectors, or one edge element. Value j of each pack is
// in the thread's column j % kColumns.
template <int kPacks, int kValues, int kColumns = 1>
struct Fragment {
  Location at[kPacks];
  Pack packs[kPacks];

  // Of the valid values in each column.
  __device__ float count() const {
    float total = 0;
#pragma unroll
    for (const Location& location : at) total += location.valid ? kValues / kColumns : 0;
    return total;
  }

  // Folds term(x) for a column's valid values into `total`, a pack at a time for accuracy.
  template <typename Op, typename Term>
  __device__ float Fold(const Term& term, int column = 0, float total = Op::kIdentity) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float part = Op::Term(term(packs[i].values[column]));
#pragma unroll
      for (int j = column + kColumns; j < kValues; j += kColumns) {
        part = Op::Combine(part, Op::Term(term(packs[i].values[j])));
      }
      total = at[i].valid ? Op::Combine(total, part) : total;
    }
    return total;
  }

  // Sets each value to function(value, column).
  template <typename Function>
  __device__ void Map(const Function& function) {
#pragma unroll
    for (int i = 0; i < kPacks * kValues; ++i) {
      float& value = packs[i / kValues].values[i % kValues];
      value = function(value, i % kColumns);
    }
  }

  // Whole cache lines should leave L2 first, which keeps the prefetched ones there. A column tile
  // writes parts of cache lines, which should wait for the rest.
  template <typename T>
  __device__ void Store(T* origin) const {
    constexpr Cache kCache = kColumns == 1 ? Cache::kEvictFirst : Cache::kKeep;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!at[i].valid) continue;
      if constexpr (kValues == 1) {
        origin[at[i].offset] = gpu::FromFloat<T>(packs[i].values[0]);
      } else {
        StoreVector<kCache>(origin + at[i].offset, packs[i]);
      }
    }
  }
};

template <typename T, typename Layout>
class TilePipeline {
 public:
  // Starts the copies into all stages.
  __device__ TilePipeline(const ClusterPlan& plan, const Layout& layout, const T* x)
      : plan_(plan),
        layout_(layout),
        x_(x + layout.origin()),
        stages_(sm90::SharedAddress(gpu::DynamicShared<RawVector>() +
                                    plan.scratch_bytes() / kVectorBytes + threadIdx.x)),
        first_(sm90::ClusterRank() * plan.block_vectors + threadIdx.x),
        end_(min(static_cast<int>(sm90::ClusterRank() + 1) * plan.block_vectors,
                 plan.tile.vectors())) {
    // Keeps the address in a register. The compiler would work it out again for each vector.
    asm volatile("" : "+r"(stages_));
#pragma unroll 1
    for (int step = 0; step < plan.prologue_steps; ++step) {
      if (step < plan.steps) Copy(step, step);
      // Those past kStepsInFlight join the last group.
      if (step < kStepsInFlight - 1) sm90::CommitCopies();
    }
    sm90::CommitCopies();
  }

  // Each of these calls visit(fragment) with all of this thread's values.
  template <typename Visit>
  __device__ void Forward(const Visit& visit) const {
    VisitEdges(visit);
#pragma unroll 1
    for (int step = 0, stage = 0; step < plan_.steps; ++step, stage = Wrapped(stage + 1)) {
      visit(Read(step, stage));
      Fetch(step + kStepsInFlight, Wrapped(stage + kStepsInFlight), plan_.prologue_steps);
    }
  }

  template <typename Visit>
  __device__ void Backward(const Visit& visit) const {
    int stage = (plan_.steps - 1) % plan_.stages;
#pragma unroll 1
    for (int step = plan_.steps - 1; step >= 0; --step) {
      visit(Read(step, stage));
      Fetch(step - plan_.stages, stage, 0);
      stage = Wrapped(stage + plan_.stages - 1);
    }
    VisitEdges(visit);
  }

  // After Forward, if ClusterPlan::holds_tile: this thread has the vectors first() + n below end(),
  // for each multiple n of the block's threads, and staged(n) is one of them.
  __device__ int first() const { return first_; }
  __device__ int end() const { return end_; }
  __device__ RawVector staged(int n) const {
    return *static_cast<const RawVector*>(__cvta_shared_to_generic(stages_ + n * kVectorBytes));
  }

 private:
  __device__ int Wrapped(int stage) const {
    return stage < plan_.stages ? stage : stage - plan_.stages;
  }

  // From this thread's first vector to its vector number `i` of a step, or of a stage.
  __device__ int Offset(int step, int i) const {
    return (step * kStepVectors + i) * plan_.config.threads;
  }

  __device__ Location Locate(int step, int i) const {
    const int vector = first_ + Offset(step, i);
    Location location = layout_.Locate(vector);
    location.valid &= vector < end_;
    return location;
  }

  __device__ void Copy(int step, int stage) const {
#pragma unroll
    for (int i = 0; i < kStepVectors; ++i) {
      const Location at = Locate(step, i);
      const uint32_t to = stages_ + Offset(stage, i) * kVectorBytes;
      if (at.valid) sm90::CopyAsync(to, x_ + at.offset, kVectorBytes);
    }
  }

  // Commits a group even for a step below `least` or past the last, since Read counts groups.
  __device__ void Fetch(int step, int stage, int least) const {
    if (step >= least && step < plan_.steps) Copy(step, stage);
    sm90::CommitCopies();
  }

  // In either direction, at least kStepsInFlight - 1 groups have followed that of this step.
  __device__ auto Read(int step, int stage) const {
    sm90::WaitCopies<kStepsInFlight - 1>();
    Fragment<kStepVectors, kPerVector<T>, Layout::kColumns> fragment;
#pragma unroll
    for (int i = 0; i < kStepVectors; ++i) {
      fragment.at[i] = Locate(step, i);
      RawVector vector = {};
      if (fragment.at[i].valid) vector = staged(Offset(stage, i));
      fragment.packs[i] = DecodeVector<T>(vector);
    }
    return fragment;
  }

  // Edge elements come straight from global memory. Column tiles have none.
  template <typename Visit>
  __device__ void VisitEdges(const Visit& visit) const {
    if constexpr (Layout::kColumns == 1) {
      layout_.ForEachEdge([&](uint32_t offset) {
        visit(Fragment<1, 1>{{{offset, true}}, {{{gpu::ToFloat(x_[offset])}}}});
      });
    }
  }

  const ClusterPlan& plan_;
  const Layout& layout_;
  const T* const x_;
  uint32_t stages_;  // The shared address of this thread's first vector.
  const int first_;  // The number of this thread's first vector.
  const int end_;    // Of the block's range.
};

}  // namespace kernelserve::reduction
