// The norms on Hopper, for rows that are too long for one block's registers, and for batch_norm in
// training. A cluster holds a row or a channel in shared memory, so that x is still read from
// device memory once.
#include <functional>

#include "kernels/lib/reduce/sm90/cluster_tile.cuh"
#include "kernels/ops/norm/epilogue.h"

namespace kernelserve::reduction::norm {
namespace {

// Where the weight and the bias come from. One kernel has no registers for more than one of these.
enum class AffineKind : uint8_t {
  kPerChannel,   // batch_norm's are in its Coefficients.
  kPerPosition,  // In T or f32, or absent, for a row of any alignment.
  kPrefetched,   // See WriteWithPrefetchedAffine.
};

// Sets each value of a row to function(value, its element of `other`), unless that is absent.
template <typename T, int kPacks, int kValues, typename Function>
__device__ void Zip(Fragment<kPacks, kValues>& fragment, TensorRef other, uint32_t skew,
                    const Function& function) {
  const auto zip_with = [&](const auto& load) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      // Without a branch for each pack, their loads are in flight together.
      const Pack theirs = load(fragment.at[i].valid ? fragment.at[i].offset : skew);
      float (&ours)[kPack] = fragment.packs[i].values;
#pragma unroll
      for (int j = 0; j < kValues; ++j) ours[j] = function(ours[j], theirs.values[j]);
    }
  };
  const auto zip = [&]<typename U>(U /*type*/) {
    const U* const elements = static_cast<const U*>(other.data);
    if (kValues > 1 && skew == 0) {
      return zip_with([&](uint32_t offset) {
        const U* const first = elements + offset;
        if (kValues == kPerVector<U>)
          return DecodeVector<U>(*reinterpret_cast<const RawVector*>(first));
        return gpu::DecodePack(gpu::FetchWholePack(first, gpu::kDTypeOf<U>, 0), gpu::kDTypeOf<U>);
      });
    }
    // Where the row is not aligned, its vectors do not line up with those of `other`.
    zip_with([&](uint32_t offset) {
      const U* const first = elements + (offset - skew);
      Pack pack;
#pragma unroll
      for (int j = 0; j < kValues; ++j) pack.values[j] = gpu::ToFloat(first[j]);
      return pack;
    });
  };
  if (other.data == nullptr) return;
  if (std::is_same_v<T, float> || other.dtype == DType::kF32) return zip(0.0F);
  zip(T());
}

// For a row of whole vectors that is all in shared memory, with a weight and any bias in T. Zip has
// no registers to load the bias until it is done with the weight, so each step waits for L2 twice.
// Here only one vector of x is in registers at a time, and once it is done its weight and bias make
// way for those of the next step.
template <typename T, typename Pipeline>
__device__ void WriteWithPrefetchedAffine(const Params& p, const Pipeline& pipeline, int threads,
                                          Coefficients c, T* out) {
  // Adding -0 changes nothing, not even a zero's sign.
  constexpr uint32_t kNoBias = std::is_same_v<T, float> ? 0x8000'0000 : 0x8000'8000;
  RawVector weights[kStepVectors] = {};
  RawVector biases[kStepVectors];
  const auto load = [&](int i, int vector) {
    if (vector >= pipeline.end()) return;
    weights[i] = static_cast<const RawVector*>(p.weight.data)[vector];
    if (p.bias.data != nullptr) biases[i] = static_cast<const RawVector*>(p.bias.data)[vector];
  };
#pragma unroll
  for (int i = 0; i < kStepVectors; ++i) {
    biases[i] = {{kNoBias, kNoBias, kNoBias, kNoBias}};
    load(i, pipeline.first() + i * threads);
  }
#pragma unroll 1
  for (int vector = pipeline.first(); vector < pipeline.end();) {
#pragma unroll
    for (int i = 0; i < kStepVectors; ++i, vector += threads) {
      if (vector >= pipeline.end()) return;
      Pack pack = DecodeVector<T>(pipeline.staged(vector - pipeline.first()));
      const Pack weight = DecodeVector<T>(weights[i]);
      const Pack bias = DecodeVector<T>(biases[i]);
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j) {
        pack.values[j] = Affine::Of(pack.values[j], c) * weight.values[j] + bias.values[j];
      }
      load(i, vector + kStepVectors * threads);
      StoreVector<Cache::kEvictFirst>(out + vector * kPerVector<T>, pack);
    }
  }
}

// State is SquareSum for rms_norm, and Welford for the others.
template <typename T, typename State, AffineKind kAffine>
__global__ void __launch_bounds__(kMaxThreads, 2)
    ClusterNormKernel(const __grid_constant__ ClusterPlan plan, const __grid_constant__ Params p) {
  constexpr bool kWelford = std::is_same_v<State, Welford>;
  constexpr bool kChannel = kAffine == AffineKind::kPerChannel;
  const T* const x = static_cast<const T*>(p.x.data);
  const uint32_t result = TileIndex(plan);
  const ContiguousLayout<T, kChannel> layout(plan, result);
  const TilePipeline pipeline(plan, layout, x);
  // A Welford state is that of x minus its first value. The threads' means are then small, so that
  // their differences keep all their digits.
  const T first = kWelford ? x[layout.origin() + layout.skew()] : T();
  layout.PrefetchLaterTile(x);  // Before the conversion, which waits for that load.
  const float pivot = gpu::ToFloat(first);

  // Each thread's state, as the steps arrive.
  State state[1];
  pipeline.Forward([&](const auto& fragment) {
    if constexpr (kWelford) {
      const float count = fragment.count();
      if (count == 0) return;
      const float mean = fragment.template Fold<Sum>([&](float v) { return v - pivot; }) / count;
      const auto deviation = [&](float v) { return v - pivot - mean; };
      state[0].Merge({mean, fragment.template Fold<SumOfSquares>(deviation), count});
    } else {
      state[0].Merge({fragment.template Fold<SumOfSquares>(std::identity())});
    }
  });

  const bool leader = sm90::ClusterRank() == 0 && threadIdx.x == 0;
  State total;
  const Coefficients* const shared = ClusterReduce(plan, 0, state, [&](const State& merged) {
    total = merged;
    if constexpr (kWelford) total.mean += pivot;
    const Standardizer standardizer = StandardizerOf(p, total);
    if (leader) standardizer.Save(p, result);
    if (!kChannel) return Coefficients{standardizer.mean, standardizer.rstd};
    return standardizer.CoefficientsOf<gpu::DeviceElements>(p, result);
  });
  // This waits for loads, so it stays out of the merge, where the whole block would wait with it.
  if constexpr (kChannel) {
    if (leader) UpdateRunningStatistics<gpu::DeviceElements>(p, result, total);
  }

  const Coefficients coefficients = *shared;
  T* const out = static_cast<T*>(p.out.data) + layout.origin();
  if constexpr (kAffine == AffineKind::kPrefetched) {
    WriteWithPrefetchedAffine(p, pipeline, plan.config.threads, coefficients, out);
  } else {
    pipeline.Backward([&](auto fragment) {
      fragment.Map([&](float value, int /*column*/) { return Affine::Of(value, coefficients); });
      if constexpr (!kChannel) {
        Zip<T>(fragment, p.weight, layout.skew(), std::multiplies<>());
        Zip<T>(fragment, p.bias, layout.skew(), std::plus<>());
      }
      fragment.Store(out);
    });
  }
  sm90::ClusterWait();
}

template <typename T, typename State>
auto RowKernelFor(const ClusterPlan& plan, const Params& p) {
  const auto like_x = [&](TensorRef t) { return t.data != nullptr && t.dtype == p.x.dtype; };
  const bool prefetches = plan.holds_tile() && p.shape.length % kPerVector<T> == 0 &&
                          like_x(p.weight) && (like_x(p.bias) || p.bias.data == nullptr);
  return prefetches ? &ClusterNormKernel<T, State, AffineKind::kPrefetched>
                    : &ClusterNormKernel<T, State, AffineKind::kPerPosition>;
}

LaunchFn LaunchNorm(const Problem& problem, const ClusterPlan& plan) {
  return [plan, norm = Norm(problem)](const LaunchArgs& args) {
    const Params p = norm.Bind(args);
    const auto kernel = gpu::DispatchFloat(p.x.dtype, [&]<typename T>() {
      if (norm.per_channel()) return &ClusterNormKernel<T, Welford, AffineKind::kPerChannel>;
      if (norm.kind() == Kind::kRms) return RowKernelFor<T, SquareSum>(plan, p);
      return RowKernelFor<T, Welford>(plan, p);
    });
    return gpu::Launch(kernel, ClusterGrid(plan), args.stream, plan, p);
  };
}

Result<ReduceShape> ShapeOf(const Problem& problem) {
  const Norm norm(problem);
  if (norm.kind() == Kind::kBatchInference) return Decline("it needs the batch's own statistics");
  if (norm.has_residual()) return Decline("it takes no residual");
  if (!norm.has_typed_affine()) return Decline("it needs weight and bias in the dtype of x or f32");
  if (norm.shape().contiguous()) return norm.shape();
  return Decline("it needs more than one value in an image's channel");
}

using enum ClusterKernel::Tiles;
const bool kRegistered = RegisterClusterKernel({"layer_norm", kRows, ShapeOf, LaunchNorm}) &&
                         RegisterClusterKernel({"rms_norm", kRows, ShapeOf, LaunchNorm}) &&
                         RegisterClusterKernel({"batch_norm", kChannels, ShapeOf, LaunchNorm});

}  // namespace
}  // namespace kernelserve::reduction::norm
