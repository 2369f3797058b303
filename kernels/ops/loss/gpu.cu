// The losses and their gradients on any GPU.
#include "kernels/lib/gpu/id_check.cuh"
#include "kernels/lib/reduce/apply.cuh"
#include "kernels/ops/loss/op.h"

namespace kernelserve::reduction::loss {
namespace {

// out = scale * Op::Term(x - target): the squared errors, or with Sum their gradient.
template <typename Op>
__global__ void __launch_bounds__(kThreads)
    ErrorKernel(int64_t elements, TensorRef x, TensorRef target, float scale, TensorRef out) {
  const int64_t first = gpu::GlobalThread() * kPack;
  const int count = gpu::PackCount(elements - first);
  const gpu::PackBits bits = gpu::FetchPack(x.data, x.dtype, first, count);
  const Pack targets = gpu::LoadPack(target.data, target.dtype, first, count);
  Pack pack = gpu::DecodePack(bits, x.dtype);
  ZipPack(pack, targets,
          [&](float value, float wanted) { return scale * Op::Term(value - wanted); });
  gpu::StorePack(out.data, out.dtype, first, count, pack);
}

Result<Plan> PlanMse(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  using SquareReducer = Reducer<Scalar<SumOfSquares>>;
  const Split split = SquareReducer::SplitOf(AllElements(problem), device);
  const Operands operands(problem);
  const bool sums = ReductionOf(problem) != Reduction::kNone;
  const float divisor = MseDivisor(problem);
  BufferLayout workspace;
  const SquareReducer reducer(split, device, workspace);
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const TensorRef x = operands.input(args, kX);
    const TensorRef target = operands.input(args, kTarget);
    const TensorRef out = operands.output(args, kOut);
    const auto map = [&](auto* kernel, float scale, TensorRef to) {
      return gpu::Launch(kernel, RowPack::Grid(split.shape), args.stream, split.shape.length, x,
                         target, scale, to);
    };
    KS_RETURN_IF_ERROR(sums ? reducer.RunWith(StreamGenericRowsKernel<SumOfSquares, StoreQuotient>,
                                              RowGrid(split), args, x, StoreQuotient{out, divisor},
                                              target)
                            : map(ErrorKernel<SumOfSquares>, 1, out));
    if (args.outputs[kGrad] == nullptr) return {};
    return map(ErrorKernel<Sum>, 2 / divisor, operands.output(args, kGrad));
  };
  const int passes = problem.has_output(kGrad) ? 5 : 3;
  return Plan{.workspace_bytes = sums ? workspace.bytes() : 0,
              .estimated_seconds = SecondsOfPasses(passes, split, problem.input(kX).dtype, device),
              .launch = launch};
}

// `counted`, unless it is null, gets 1 for each sample that has a loss and 0 for the others.
__global__ void __launch_bounds__(kThreads)
    SampleLossKernel(const CrossEntropyParams p, TensorRef losses, float* counted,
                     ErrorWord* error) {
  gpu::CheckIdsOnGrid(p.classes, p.targets, error);
  const int64_t row = gpu::GlobalThread();
  if (row >= p.shape.results) return;
  const int64_t target = p.Target(row);
  gpu::StoreFloat(losses.data, losses.dtype, row, p.Loss<gpu::DeviceElements>(row, target));
  if (counted != nullptr) counted[row] = p.Counts(target) ? 1 : 0;
}

// Up to this many samples, one block's sum is sooner done than the launches of a grid's.
constexpr int64_t kFewSamples = int64_t{4} * kThreads;

// `count` is null, except for a mean.
__global__ void __launch_bounds__(kThreads)
    FewLossesKernel(const CrossEntropyParams p, TensorRef out, float* count, ErrorWord* error) {
  gpu::CheckIdsOnGrid(p.classes, p.targets, error);
  float sum = 0;
  float counted = 0;
  for (int64_t row = threadIdx.x; row < p.shape.results; row += kThreads) {
    const int64_t target = p.Target(row);
    sum += p.Loss<gpu::DeviceElements>(row, target);
    counted += p.Counts(target) ? 1 : 0;
  }
  sum = GroupAllReduce<Sum>(sum, kThreads);
  counted = GroupAllReduce<Sum>(counted, kThreads);
  if (threadIdx.x != 0) return;
  gpu::StoreFloat(out.data, out.dtype, 0, count == nullptr ? sum : sum / counted);
  if (count != nullptr) *count = counted;
}

// `count` is null, except for a mean.
__global__ void __launch_bounds__(kThreads)
    LogitGradientKernel(const CrossEntropyParams p, const float* count, TensorRef grad) {
  const RowPack at(p.shape);
  if (at.count == 0) return;
  Pack pack = at.Apply<Probability>(p.logits, p.softmax);
  const float scale = count == nullptr ? 1 : 1 / *count;
  int64_t target = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i == 0 || (!at.contiguous && i < at.count)) target = p.Target(at.result + i);
    const int64_t position = at.position + (at.contiguous ? i : 0);
    pack.values[i] = p.Gradient(pack.values[i], position, target, scale);
  }
  gpu::StorePack(grad.data, grad.dtype, at.first, at.count, pack);
}

// Finds the softmax coefficients of the logits, and from them each sample's loss. It then sums the
// losses, for a mean after counting the samples, and reads the logits again for the gradient.
Result<Plan> PlanCrossEntropy(const Problem& problem, const DeviceInfo& device,
                              const PlanOptions& /*options*/) {
  const CrossEntropy entropy(problem);
  const DType dtype = problem.input(kX).dtype;
  const bool sums = ReductionOf(problem) != Reduction::kNone;
  const bool mean = ReductionOf(problem) == Reduction::kMean;
  const ReduceShape samples = {1, entropy.shape.results, 1};
  const Split split = Reducer<OnlineSoftmax>::SplitOf(entropy.shape, device);

  BufferLayout workspace = CoefficientArrays::Workspace(entropy.shape);
  const Reducer<OnlineSoftmax> softmax(split, device, workspace);
  const Reducer<Scalar<Sum>> adder(Reducer<Scalar<Sum>>::SplitOf(samples, device), device,
                                   workspace);
  const int64_t losses_at = workspace.Add(sums ? samples.length * 4 : 0);
  const int64_t counted_at = workspace.Add(mean ? samples.length * 4 : 0);
  const int64_t count_at = workspace.Add(mean ? 4 : 0);

  const auto launch = [=](const LaunchArgs& args) -> Status {
    const CrossEntropyParams p = entropy.Bind(args);
    const TensorRef out = entropy.operands.output(args, kOut);
    const TensorRef losses = sums ? TensorRef{args.workspace_at<float>(losses_at)} : out;
    float* const counted = mean ? args.workspace_at<float>(counted_at) : nullptr;
    float* const count = mean ? args.workspace_at<float>(count_at) : nullptr;
    const Access access = ChooseAccess(samples, DType::kF32);
    KS_RETURN_IF_ERROR(
        softmax.Run(args, p.logits, ChooseAccess(p.shape, dtype), SoftmaxEpilogue{p.softmax}));
    if (sums && samples.length <= kFewSamples) {
      KS_RETURN_IF_ERROR(
          gpu::Launch(FewLossesKernel, {1, kThreads}, args.stream, p, out, count, args.error));
    } else {
      KS_RETURN_IF_ERROR(gpu::Launch(SampleLossKernel, GroupGrid(samples.length), args.stream, p,
                                     losses, counted, args.error));
      if (mean) KS_RETURN_IF_ERROR(adder.Run(args, {counted}, access, StoreQuotient{{count}}));
      if (sums) KS_RETURN_IF_ERROR(adder.Run(args, losses, access, StoreQuotient{out, 1, count}));
    }
    if (args.outputs[kGrad] == nullptr) return {};
    return gpu::Launch(LogitGradientKernel, RowPack::Grid(p.shape), args.stream, p, count,
                       entropy.operands.output(args, kGrad));
  };
  const int passes = problem.has_output(kGrad) ? 3 : 1;
  return Plan{.workspace_bytes = workspace.bytes(),
              .estimated_seconds = SecondsOfPasses(passes, split, dtype, device),
              .launch = launch};
}

const bool kRegistered =
    RegisterPortable("mse_loss", PlanMse) && RegisterPortable("cross_entropy", PlanCrossEntropy);

}  // namespace
}  // namespace kernelserve::reduction::loss
