// What each block of a cluster does: gather its share, merge with the other blocks, and map.
#pragma once

#include "kernels/ops/reduction/sm90/factors.cuh"
#include "kernels/ops/reduction/sm90/tally.cuh"

namespace kernelserve::reduction::clustered {

// kStatistic is kSoftmax or kMoments. The latter serves kSquares too, as the moments around zero.
// kFactorsAhead is Split::factors_ahead: both ways to map would not fit in the registers.
template <typename T, Statistic kStatistic, typename Set, bool kFactorsAhead>
class ClusterBlock {
 public:
  __device__ ClusterBlock(const Job& job, const Split& split)
      : job_(job), split_(split), set_(job, split, blockIdx.x >> Log2(split.cluster)) {}

  __device__ void Run() const {
    auto* const slots = gpu::DynamicShared<Chunk>() + split_.scratch_bytes() / kChunkBytes;
    const Share share(x(), split_, set_, sm90::ClusterRank(), slots);
    const float pivot = LoadPivot();
    if constexpr (kLines) PrefetchLaterSet();
    Gather(share, pivot);
    const Partial total = MergeColumn(pivot);
    // A block's shared memory must outlive the others' reads of it, which have all returned once
    // they pass this barrier.
    __syncthreads();
    sm90::ClusterArriveRelaxed();
    // This waits for loads, so it comes after the barrier.
    if constexpr (kChannel) {
      if (Publishes()) publisher().PublishRunning(total);
    }
    Map(share);
    sm90::ClusterWait();
  }

 private:
  using Share = HeldShare<T, Set>;
  static constexpr int kColumns = Set::kColumns;
  static constexpr bool kLines = kColumns == 1;
  static constexpr bool kMoments = kStatistic == Statistic::kMoments;
  static constexpr bool kChannel = std::is_same_v<Set, Channel<T>>;

  __device__ const T* x() const { return static_cast<const T*>(job_.x.data) + set_.origin(); }
  __device__ bool centered() const { return job_.statistic == Statistic::kMoments; }
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ int warps() const { return split_.threads / sm90::kWarpSize; }

  __device__ static bool Publishes() { return sm90::ClusterRank() == 0 && thread() == 0; }
  __device__ Publisher<gpu::DeviceElements> publisher() const { return {job_, set_.group()}; }

  // The rows of Split::scratch_bytes.
  __device__ Partial* OfWarp(int warp) const {
    return gpu::DynamicShared<Partial>() + warp * split_.columns;
  }
  __device__ Partial* OfBlock() const { return OfWarp(warps()); }
  __device__ Norm* Norms() const { return reinterpret_cast<Norm*>(OfWarp(warps() + 1)); }

  // OfBlock in a block of the cluster. A cluster of one is launched as a plain block.
  __device__ const Partial* OfRank(int rank) const {
    if (split_.cluster == 1) return OfBlock();
    return static_cast<const Partial*>(__cluster_map_shared_rank(OfBlock(), rank));
  }

  // A team of neighbouring lanes merges each column. Warps that are left over have none.
  __device__ int Team() const {
    return min(split_.threads >> Log2(split_.columns), sm90::kWarpSize);
  }
  __device__ int TeamColumn() const { return thread() >> Log2(Team()); }
  __device__ bool LeadsTeam() const { return (thread() & (Team() - 1)) == 0; }

  // Clusters start in the order of their sets, so the later one will find its x in L2. This
  // keeps device memory busy while clusters merge, end and start. Strips are slower with it.
  __device__ void PrefetchLaterSet() const {
    if (split_.sets_ahead == 0) return;
    const uint32_t later = (blockIdx.x >> Log2(split_.cluster)) + split_.sets_ahead;
    if (later >= split_.sets) return;
    Set(job_, split_, later)
        .Prefetch(static_cast<const T*>(job_.x.data), sm90::ClusterRank() * split_.share);
  }

  // See PivotIndex.
  __device__ float LoadPivot() const {
    if constexpr (kMoments) {
      if (centered()) return gpu::ToFloat(x()[set_.skew()]);
    }
    return 0;
  }

  // Calls visit(batch) with each of this thread's loose elements, straight from memory.
  template <typename Visit>
  __device__ void ForLoose(const Visit& visit) const {
    if constexpr (kLines) {
      set_.ForLoose(sm90::ClusterRank() * split_.threads + thread(),
                    split_.cluster * split_.threads, [&](const Spot& spot) {
                      visit(Batch<1, 1>{{spot}, {{{gpu::ToFloat(x()[spot.offset])}}}});
                    });
    }
  }

  // Leaves each warp's Partials in shared memory.
  __device__ void Gather(const Share& share, float pivot) const {
    Tally<kStatistic, kColumns> tally;
    const auto add = [&](const auto& batch) {
      if constexpr (kMoments) {
        tally.AddMoments(batch, pivot, centered());
      } else {
        tally.template AddExponentials<T>(batch);
      }
    };
    ForLoose(add);
    share.Forward(add);

    const int distinct_lanes = split_.columns / kColumns;
    tally.MergeLanes(distinct_lanes, sm90::kWarpSize);
    if (sm90::LaneIndex() >= distinct_lanes) return;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      OfWarp(thread() / sm90::kWarpSize)[set_.own_column() + j] = tally[j];
    }
  }

  // Gives each team's leader its column's statistic, and leaves the Norms in shared memory. All
  // blocks merge in the same order, so they agree to the bit.
  __device__ Partial MergeColumn(float pivot) const {
    const int column = TeamColumn();
    __syncthreads();
    if (column < split_.columns) {
      const Partial of_block =
          MergeInTeam<kStatistic>(Team(), warps(), [&](int warp) { return OfWarp(warp)[column]; });
      if (LeadsTeam()) OfBlock()[column] = of_block;
    }
    sm90::ClusterSyncShared();
    if (column >= split_.columns) return {};
    Partial total = MergeInTeam<kStatistic>(Team(), split_.cluster,
                                            [&](int rank) { return OfRank(rank)[column]; });
    // PlainNorm looks for the sum of kSquares in the center.
    if (kMoments) total.center = centered() ? total.center + pivot : total.spread;
    if (LeadsTeam()) Norms()[column] = Conclude(total);
    return total;
  }

  // The Norm to map with. Also writes the outputs that hold its parts.
  __device__ Norm Conclude(const Partial& total) const {
    if constexpr (kMoments) {
      const Norm plain = PlainNorm<gpu::DeviceElements>(job_, set_.group(), total);
      if (Publishes()) publisher().PublishNorm(plain);
      return kChannel ? WithGroupFactors<gpu::DeviceElements>(job_, set_.group(), plain) : plain;
    } else {
      return SoftmaxNorm(total);
    }
  }

  __device__ void Map(const Share& share) const {
    Norm norms[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) norms[j] = Norms()[set_.own_column() + j];
    if constexpr (kFactorsAhead) {
      MapWithFactorsAhead(job_, split_, share, norms[0],
                          static_cast<T*>(job_.mapped.data) + set_.origin());
    } else {
      const auto map = [&](auto batch) { MapBatch(norms, batch); };
      share.Backward(map);
      ForLoose(map);
    }
  }

  template <int kPacks, int kValues>
  __device__ void MapBatch(const Norm (&norms)[kColumns], Batch<kPacks, kValues>& batch) const {
#pragma unroll
    for (int i = 0; i < kPacks * kValues; ++i) {
      float& value = batch.packs[i / kValues].values[i % kValues];
      const Norm& norm = norms[i % kColumns];
      value = kMoments ? Mapped(Formula::kAffine, value, norm)
                       : Exp<T>(value - norm.shift) * norm.scale;
    }
    if constexpr (kMoments && !kChannel) ApplyFactors<T>(job_, set_.skew(), batch);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!batch.spots[i].exists) continue;
      T* const at = static_cast<T*>(job_.mapped.data) + set_.origin() + batch.spots[i].offset;
      if constexpr (kValues == 1) {
        *at = gpu::FromFloat<T>(batch.packs[i].values[0]);
      } else {
        StoreChunk</*kEvictFirst=*/kLines>(at, batch.packs[i]);
      }
    }
  }

  const Job& job_;
  const Split& split_;
  const Set set_;
};

}  // namespace kernelserve::reduction::clustered
