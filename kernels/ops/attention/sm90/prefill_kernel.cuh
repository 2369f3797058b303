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
    sm90::WaitForEarlierKernel();  // Consumers touch global memory only for a task from here.
    RunProducer(args, shared);
  } else {
    sm90::GrowRegisters<kConsumerRegisters>();
    // Through a shuffle, or the compiler reads a special register for each address in the loop.
    const uint32_t address = __shfl_sync(~0U, sm90::SharedAddress(&shared), 0);
    auto& pinned = *static_cast<Shared<kShape>*>(__cvta_shared_to_generic(address));
    Consumer<T, kShape, ScoreFunction>(args, pinned, warpgroup - 1).Run();
  }
}

template <typename T, typename... Sizes>
std::span<const Variant> VariantsOf() {
  static_assert(((sizeof(Shared<Sizes::kValue>) <= sm90::kMaxSharedBytes) && ...));
  static const std::array variants = {
      Variant{Sizes::kValue, Prefill<T, Sizes, Softmax>, sizeof(Shared<Sizes::kValue>)}...};
  return variants;
}

template <typename T>
std::span<const Variant> AllVariants() {
  // Head size, value size, warpgroups, keys, stages, whether queries stay in registers.
  return VariantsOf<T,                                          //
                    ShapeOf<64, 64, 3, 128, 4, false, true>,    //
                    ShapeOf<128, 128, 2, 128, 3, true, true>,   //
                    ShapeOf<192, 128, 2, 128, 2, false, true>,  //
                    ShapeOf<256, 256, 2, 80, 2, false, true>,   //
                    ShapeOf<512, 256, 2, 32, 2, false, true>>();
}

}  // namespace kernelserve::attention::prefill
