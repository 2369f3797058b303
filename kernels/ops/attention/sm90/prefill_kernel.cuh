// The persistent kernel, and the shapes in which it is built.
#pragma once

#include <array>

#include "kernels/ops/attention/sm90/prefill_consumer.cuh"
#include "kernels/ops/attention/sm90/prefill_producer.cuh"
#include "kernels/ops/attention/sm90/prefill_softmax.cuh"

namespace kernelserve::attention::prefill {

// nvcc cannot make the host side of a kernel whose template argument is a struct's value.
template <int... kFields>
struct ShapeOf {
  static constexpr Shape kValue = {kFields...};
};

template <typename T, typename Sizes, typename ScoreFunction>
__global__ void __launch_bounds__(Sizes::kValue.threads(), 1)
    Prefill(const __grid_constant__ Args args) {
  constexpr Shape kShape = Sizes::kValue;
  // The consumers get what the producer leaves of the registers that the block starts with.
  constexpr int kProducerRegisters = kShape.groups == 2 ? 40 : 32;
  constexpr int kStartRegisters = (64 << 10) / kShape.threads() / 8 * 8;
  constexpr int kConsumerRegisters =
      (kStartRegisters * (kShape.groups + 1) - kProducerRegisters) / kShape.groups / 8 * 8;
  auto& shared = sm90::DynamicShared<Shared<kShape>>();
  if (threadIdx.x == 0) shared.InitBarriers();
  if (threadIdx.x == sm90::kWarpSize) {
    sm90::PrefetchMap(args.q.map);
    sm90::PrefetchMap(args.k.map);
    sm90::PrefetchMap(args.v.map);
  }
  __syncthreads();
  const int warpgroup = sm90::WarpgroupIndex();
  if (warpgroup == 0) {
    sm90::ShrinkRegisters<kProducerRegisters>();
    sm90::PdlWait();  // Consumers touch global memory only for a task from here.
    RunProducer<kShape, ScoreFunction>(args, shared);
  } else {
    sm90::GrowRegisters<kConsumerRegisters>();
    Consumer<T, kShape, ScoreFunction>(args, Pinned(shared), warpgroup - 1).Run();
  }
}

template <typename T, typename ScoreFunction, int... kFields>
Variant VariantOf(int teraflops) {
  using Sizes = ShapeOf<kFields...>;
  static_assert(sizeof(Shared<Sizes::kValue>) <= sm90::kMaxSharedBytes);
  return {Sizes::kValue, Prefill<T, Sizes, ScoreFunction>, sizeof(Shared<Sizes::kValue>),
          teraflops};
}

template <typename T>
std::span<const Variant> AllVariants() {
  // The numbers among the template's arguments are the fields of Shape.
  static const std::array variants = {
      VariantOf<T, Softmax, 64, 64, 2, 128, 4, true>(475),
      VariantOf<T, Softmax, 64, 64, 3, 128, 4, false>(575),
      VariantOf<T, Softmax, 64, 64, 4, 64, 4, false>(535),
      VariantOf<T, Softmax, 128, 128, 2, 128, 3, true>(735),
      VariantOf<T, Softmax, 192, 128, 2, 128, 2, false>(760),
      VariantOf<T, Softmax, 256, 256, 2, 80, 2, false>(800),
      VariantOf<T, Softmax, 512, 256, 2, 32, 2, false>(430),
  };
  return variants;
}

}  // namespace kernelserve::attention::prefill
