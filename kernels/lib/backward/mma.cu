// The backward operators that attend, with their attention on the matrix units.
#include <algorithm>

#include "kernels/lib/backward/flash.cuh"
#include "kernels/lib/backward/sequence.h"
#include "kernels/lib/mma/planning.cuh"

namespace kernelserve::backward::flash {
namespace {

template <typename PassBlock>
__global__ void __launch_bounds__(PassBlock::kThreads) GradientMmaKernel(const Attention a) {
  PassBlock(a, *gpu::DynamicShared<typename PassBlock::Shared>()).Run();
}

template <typename PassBlock>
Status LaunchPass(const Attention& a, Stream* stream) {
  return gpu::Launch(GradientMmaKernel<PassBlock>,
                     {PassBlock::Count(a), PassBlock::kThreads, sizeof(typename PassBlock::Shared)},
                     stream, a);
}

template <typename Isa>
Status LaunchPasses(const LaunchArgs& args, const Attention& a) {
  return gpu::Dispatch16Bit(a.q.tensor.dtype, [&]<typename T>() -> Status {
    KS_RETURN_IF_ERROR(LaunchPass<Block<Isa, T, Pass::kStatistics>>(a, args.stream));
    KS_RETURN_IF_ERROR(LaunchPass<Block<Isa, T, Pass::kQueries>>(a, args.stream));
    KS_RETURN_IF_ERROR(LaunchPass<Block<Isa, T, Pass::kKeys>>(a, args.stream));
    return LaunchPass<Block<Isa, T, Pass::kBias>>(a, args.stream);
  });
}

template <typename Isa>
Result<Plan> PlanFlash(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  const auto op = std::ranges::find(SequenceOps(), problem.op->name, &SequenceOp::name);
  return Sequence::MakePlan(op->body, {RunOnGpu, LaunchPasses<Isa>}, problem, device, options);
}

const bool kFlashRegistered = std::ranges::all_of(SequenceOps(), [](const SequenceOp& op) {
  return !op.attends ||
         mma::Register({.op = op.name,
                        .doc = "Flash attention's backward pass, for f16 and bf16 heads up to 32."},
                       []<typename Isa>(Isa /*isa*/) { return &PlanFlash<Isa>; });
});

}  // namespace
}  // namespace kernelserve::backward::flash
