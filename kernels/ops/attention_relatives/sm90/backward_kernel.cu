// The persistent backward kernel, and the shapes in which it is built.
#include <array>

#include "kernels/ops/attention_relatives/sm90/backward_consumer.cuh"
#include "kernels/ops/attention_relatives/sm90/backward_producer.cuh"

namespace kernelserve::relatives::backward {
namespace {

template <typename T, int... kFields>
__global__ void __launch_bounds__(kThreads, 1) Backward(const __grid_constant__ Args args) {
  constexpr Shape kShape = {kFields...};
  constexpr int kProducerRegisters = 24;
  constexpr int kConsumerRegisters = 240;
  auto& shared = sm90::DynamicShared<Shared<kShape>>();
  if (threadIdx.x == 0) shared.InitBarriers();
  if (threadIdx.x == sm90::kWarpSize) {
    sm90::PrefetchMap(args.q.map);
    sm90::PrefetchMap(args.d_out.map);
    sm90::PrefetchMap(args.k.map);
    sm90::PrefetchMap(args.v.map);
  }
  __syncthreads();
  sm90::PdlLaunchDependents();
  if (sm90::WarpgroupIndex() == 0) {
    sm90::ShrinkRegisters<kProducerRegisters>();
    sm90::PdlWait();  // Consumers touch global memory only for a task from here.
    if (sm90::WarpIndex() == 0 && sm90::ElectOne()) Producer<kShape>(args, shared).Run();
  } else {
    sm90::GrowRegisters<kConsumerRegisters>();
    Consumer<T, kShape>(args, prefill::Pinned(shared)).Run();
  }
}

template <typename T, int... kFields>
Variant VariantOf() {
  constexpr Shape kShape = {kFields...};
  static_assert(sizeof(Shared<kShape>) <= sm90::kMaxSharedBytes);
  return {kShape, Backward<T, kFields...>, sizeof(Shared<kShape>)};
}

template <typename T>
std::span<const Variant> AllVariants() {
  // The numbers are the fields of Shape.
  static const std::array variants = {VariantOf<T, 64, 96, 4>(), VariantOf<T, 128, 64, 3>()};
  return variants;
}

}  // namespace

std::span<const Variant> Variants(DType dtype) {
  return dtype == DType::kF16 ? AllVariants<gpu::Half>() : AllVariants<gpu::BFloat16>();
}

}  // namespace kernelserve::relatives::backward
