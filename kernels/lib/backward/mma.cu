// The backward operators that attend, with their attention on the matrix units.
#include <algorithm>

#include "kernels/lib/backward/attention.h"
#include "kernels/lib/backward/flash.cuh"
#include "kernels/lib/mma/planning.cuh"

namespace kernelserve::backward::flash {
namespace {

template <typename PassBlock>
__global__ void __launch_bounds__(PassBlock::kThreads) GradientMmaKernel(const Call a) {
  PassBlock(a, *gpu::DynamicShared<typename PassBlock::Shared>()).Run();
}

template <typename PassBlock>
Status LaunchPass(const Call& a, Stream* stream) {
  return gpu::Launch(GradientMmaKernel<PassBlock>,
                     {PassBlock::Count(a), PassBlock::kThreads, sizeof(typename PassBlock::Shared)},
                     stream, a);
}

template <typename Isa>
void Attend(Sequence& s, const Attention& attention) {
  constexpr int64_t kMostTokens = int64_t{1} << 30;
  const Tensor& q = attention.q;
  const int64_t queries = q.lines.sizes[3];
  const int64_t keys = attention.bias.width();
  if (q.tensor.dtype == DType::kF32) return s.Fail(Decline("it multiplies in f16 or bf16"));
  if (q.width() % 8 != 0 || q.width() > kHeadSize) {
    return s.Fail(Decline("it needs a head size that is a multiple of 8, up to 32"));
  }
  if (std::max(queries, keys) > kMostTokens) {
    return s.Fail(Decline("it takes at most 2^30 queries and keys"));
  }
  const Call a = {WithDenseMask(s, attention), s.Matrix(DType::kF32, q.rows(), 4).data<Token>()};
  // Twelve products over whole tiles.
  const int64_t heads = q.rows() / queries;
  const double pairs = static_cast<double>(heads) * static_cast<double>(RoundUp(queries, kTile)) *
                       static_cast<double>(RoundUp(keys, kTile));
  s.Launch({24 * kHeadSize * pairs}, [&](Stream* stream) {
    return gpu::Dispatch16Bit(q.tensor.dtype, [&]<typename T>() -> Status {
      KS_RETURN_IF_ERROR(LaunchPass<Block<Isa, T, Pass::kStatistics>>(a, stream));
      KS_RETURN_IF_ERROR(LaunchPass<Block<Isa, T, Pass::kQueries>>(a, stream));
      KS_RETURN_IF_ERROR(LaunchPass<Block<Isa, T, Pass::kKeys>>(a, stream));
      return LaunchPass<Block<Isa, T, Pass::kBias>>(a, stream);
    });
  });
}

template <typename Isa>
Result<Plan> PlanFlash(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  return Sequence::MakePlan(BodyOf(problem), {RunOnGpu, Attend<Isa>}, problem, device, options);
}

const bool kFlashRegistered = std::ranges::all_of(SequenceOps(), [](const SequenceOp& op) {
  return !op.attends ||
         mma::Register({.op = op.name,
                        .doc = "Flash attention's backward pass, for f16 and bf16 heads up to 32."},
                       []<typename Isa>(Isa /*isa*/) { return &PlanFlash<Isa>; });
});

}  // namespace
}  // namespace kernelserve::backward::flash
