// Registering and planning kernels that are written over tile.cuh.
#pragma once

#include <string>
#include <vector>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/core/registry.h"
#include "kernels/lib/mma/gemm.cuh"
#include "kernels/lib/simt/tile_choice.cuh"

#ifndef __HIP__
#include "kernels/lib/mma/sm80.cuh"
#endif
#if defined(__HIP__) || defined(KS_EMULATOR)
#include "kernels/lib/mma/mfma.cuh"
#endif

namespace kernelserve::mma {

// Above the portable kernels, and below a vendor's library.
inline constexpr int kPriority = 5;
// The matrix units' rate over the f32 peak, on the cards where that is least.
inline constexpr double kShareOfF32Peak = 1.5;

using PlanFn = Result<Plan> (*)(const Problem&, const DeviceInfo&, const PlanOptions&);

template <typename Isa>
bool RegisterFor(Kernel kernel, PlanFn plan, int priority = kPriority) {
  kernel.name = StrCat(kernel.op, ".", Isa::kName, kernel.name);
  kernel.doc = StrCat(kernel.doc, " ", Isa::kDoc);
  kernel.backend = gpu::kBackend;
  kernel.priority = priority;
#ifdef KS_EMULATOR
  kernel.arch = StrCat("wave", Isa::kLanes);
  kernel.plan = plan;
#else
  kernel.plan = [plan](const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) -> Result<Plan> {
    if (!Isa::RunsOn(device)) return Decline(device.arch, " lacks its matrix instructions");
    return plan(problem, device, options);
  };
#endif
  return RegisterKernel(std::move(kernel));
}

// Registers OP.sm80, OP.mfma or both, as the back end has them. `kernel` gives the operator, the
// doc, the configurations and any suffix of the name, and plan_of(Isa()) gives a PlanFn.
template <typename PlanOf>
bool Register(const Kernel& kernel, const PlanOf& plan_of) {
#ifndef __HIP__
  RegisterFor<Sm80>(kernel, plan_of(Sm80()));
#endif
#if defined(__HIP__) || defined(KS_EMULATOR)
  RegisterFor<Mfma>(kernel, plan_of(Mfma()));
#endif
  return true;
}

// Passes for the heads that attention's kernels take, forward and backward.
inline Status DeclineHeads(DType dtype, int head_dim, int value_dim) {
  const auto fits = [](int dim) { return dim > 0 && dim <= 256 && dim % kChunk == 0; };
  if (dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (fits(head_dim) && fits(value_dim)) return {};
  return Decline("it needs D and Dv that are multiples of 8, from 8 to 256");
}

// The time of `tiles` tiles, padding included, spread over `processors`.
template <typename Shape>
double ShapeSeconds(int64_t tiles, int64_t k, int processors, const DeviceInfo& device) {
  constexpr int64_t kOverheadDepth = 256;  // A tile's start and epilogue, as steps of k.
  constexpr double kShare = kShareOfF32Peak * (Shape::kWaveRows < 64 ? 0.65 : 1);
  const double flops = 2.0 * Shape::kRows * Shape::kColumns *
                       static_cast<double>(RoundUp(k, kDepth) + kOverheadDepth) *
                       static_cast<double>(CeilDiv(tiles, processors));
  return flops * device.processors / (kShare * device.f32_flops_per_second);
}

// For Kernel::configs.
inline std::vector<std::string> ShapeNames() {
  return {gpu::TileName<LargeShape>(), gpu::TileName<SmallShape>()};
}

template <typename PlanWith>
Plan ChooseShape(const PlanOptions& options, const PlanWith& plan_with) {
  return gpu::ChooseTile<LargeShape, SmallShape>(options, plan_with);
}

}  // namespace kernelserve::mma
