#include "kernels/lib/backward/sequence.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/backends/cpu/cpu_device.h"

namespace kernelserve::backward {
namespace {

constexpr double kLaunchSeconds = 5e-6;

Tensor MatrixOf(const std::optional<TensorSpec>& spec, void* data) {
  if (!spec) return {};
  const int64_t width = spec->rank() == 0 ? 1 : spec->dim(-1);
  return Tensor{{{data, spec->dtype}}}.AsMatrix(width == 0 ? 0 : spec->elements() / width, width);
}

TensorSpec BatchOfMatrices(const Tensor& tensor) {
  const auto& [sizes, width] = tensor.lines;
  return {tensor.tensor.dtype, {sizes[0] * sizes[1] * sizes[2], sizes[3], width}};
}

}  // namespace

Result<Plan> Sequence::MakePlan(Body body, Runner run, const Problem& problem,
                                const DeviceInfo& device, const PlanOptions& options) {
  const auto recording = std::make_shared<Recording>(Recording{problem, device});
  Planning planning = {*recording, options.workspace_limit};
  // A tensor without an address would count as absent. Nothing reads this one.
  static std::byte nowhere;
  LaunchArgs unbound = {.workspace = &nowhere};
  unbound.inputs.fill(&nowhere);
  unbound.outputs.fill(&nowhere);
  Sequence rehearsal(*recording, run, unbound, &planning);
  body(rehearsal);
  KS_RETURN_IF_ERROR(rehearsal.status_);
  return Plan{.workspace_bytes = planning.peak,
              .estimated_seconds = planning.seconds,
              .launch = [=](const LaunchArgs& args) {
                Sequence launch(*recording, run, args, nullptr);
                body(launch);
                return launch.status_;
              }};
}

Tensor Sequence::Input(int index) const {
  return index < 0 ? Tensor() : MatrixOf(problem().inputs[index], args_.inputs[index]);
}

Tensor Sequence::Output(int index) const {
  return index < 0 ? Tensor() : MatrixOf(problem().outputs[index], args_.outputs[index]);
}

Tensor Sequence::Buffer(DType dtype, const Lines& lines) {
  const auto& [sizes, width] = lines;
  const TensorSpec spec = {dtype, {sizes[0], sizes[1], sizes[2], sizes[3], width}};
  if (status_.ok()) status_ = spec.Validate().WithContext("an intermediate result");
  if (!status_.ok()) return {};
  const int64_t offset = std::exchange(top_, top_ + RoundUp(spec.bytes(), kAlignment));
  if (planning_ != nullptr) planning_->peak = std::max(planning_->peak, top_);
  return {Dense({args_.workspace, dtype}, lines, offset / SizeOf(dtype)), lines};
}

void Sequence::PlanSlices(int64_t rows, const std::function<void(int64_t, int64_t)>& slice) {
  // Larger slices than this, in bytes, are hardly faster, and training is short of memory.
  constexpr int64_t kAmple = int64_t{1} << 29;
  Planning& plan = *planning_;
  // Where the whole tensors leave next to nothing under the limit, a slice would be one pair, and a
  // call millions of launches. Asking for a little more lets the caller run it or refuse it.
  plan.limit = std::max(plan.limit, top_ + top_ / 16);
  std::vector<InnerCall>& calls = plan.recording.calls;
  const Planning before = plan;
  const auto first_call = std::ssize(calls);
  const auto seconds_of = [&](int64_t first, int64_t count) {
    const Scope scope(*this);
    plan.seconds = 0;
    slice(first, count);
    return plan.seconds;
  };
  for (int64_t count = 1;; count += CeilDiv(count, 2)) {
    const int64_t size = CeilDiv(rows, count);
    const int64_t earlier = (rows - 1) / size;
    plan.peak = top_;
    const double each = earlier > 0 ? seconds_of(0, size) : 0;
    const Loop loop = {size, calls.size()};
    const double last = seconds_of(earlier * size, rows - earlier * size);
    const bool fits = status_.ok() && plan.peak <= std::min(plan.limit, top_ + kAmple);
    if (fits || size == 1 || status_.code() == StatusCode::kUnimplemented) {
      plan.recording.loops.push_back(loop);
      plan.peak = std::max(plan.peak, before.peak);
      plan.seconds = before.seconds + static_cast<double>(earlier) * each + last;
      return;
    }
    status_ = {};
    calls.erase(calls.begin() + first_call, calls.end());
  }
}

void Sequence::InSlices(int64_t rows, const std::function<void(int64_t, int64_t)>& slice) {
  if (!status_.ok() || rows == 0) return;
  if (planning_ != nullptr) {
    PlanSlices(rows, slice);
    return;
  }
  const Loop& loop = recording_.loops[next_loop_++];
  const size_t first_call = next_call_;
  for (int64_t first = 0; first < rows && status_.ok(); first += loop.size) {
    const Scope scope(*this);
    next_call_ = first + loop.size < rows ? first_call : loop.last_slice_call;
    slice(first, std::min(loop.size, rows - first));
  }
}

void Sequence::Run(const Lines& size, const Primitive& primitive) {
  if (!status_.ok() || size.width == 0 || size.count() == 0) return;
  if (planning_ == nullptr) {
    status_ = run_.run(args_, primitive);
    return;
  }
  const double elements = static_cast<double>(size.count()) * static_cast<double>(size.width);
  planning_->seconds +=
      kLaunchSeconds + EstimateSeconds({elements, 8 * elements}, recording_.device, 0.004);
}

void Sequence::Launch(const Cost& cost, const std::function<Status(Stream*)>& launch) {
  if (!status_.ok()) return;
  if (planning_ == nullptr) {
    status_ = launch(args_.stream);
  } else {
    planning_->seconds += kLaunchSeconds + EstimateSeconds(cost, recording_.device, 1);
  }
}

void Sequence::Fail(const Status& error) {
  if (status_.ok()) status_ = error;
}

void Sequence::Copy(const Tensor& out, const Strided& in) {
  Run(out.lines, pairformer::Combine{out.lines, out, in});
}

Tensor Sequence::Staged(const Tensor& in, DType dtype) {
  const Tensor out = Buffer(dtype, in.lines);
  Copy(out, in);
  return out;
}

void Sequence::Zero(const Tensor& out) {
  // Few threads share a line, so lines must be short.
  constexpr int64_t kWidth = 1024;
  const int64_t elements = out.rows() * out.width();
  const int64_t rest = elements % kWidth;
  Copy(out.AsMatrix(elements / kWidth, kWidth), {});
  Copy(out.AsMatrix(1, elements).Columns(elements - rest, rest), {});
}

void Sequence::Gemm(const Tensor& out, const Tensor& a, const Tensor& b,
                    const GemmOptions& options) {
  Call("gemm", out, {a, b, options.bias}, [&](NamedSpecs& inputs, Attrs& attrs) {
    inputs = {{"a", BatchOfMatrices(a)}, {"b", BatchOfMatrices(b)}};
    if (options.bias.present()) inputs["c"] = {options.bias.tensor.dtype, {options.bias.width()}};
    attrs = {{"trans_a", options.trans_a},
             {"trans_b", options.trans_b},
             {"alpha", double{options.alpha}},
             {"out_dtype", std::string(DTypeName(out.tensor.dtype))}};
  });
}

void Sequence::Call(std::string_view op, const Tensor& out, const std::vector<Tensor>& inputs,
                    const std::function<void(NamedSpecs&, Attrs&)>& describe) {
  if (!status_.ok() || out.width() == 0 || out.rows() == 0) return;
  if (planning_ == nullptr) {
    std::array<void*, kMaxInputs> data = {};
    std::ranges::transform(inputs, data.begin(), &Tensor::data<void>);
    status_ = recording_.calls[next_call_++].Launch(args_, data, out.data(), top_);
    return;
  }
  NamedSpecs specs;
  Attrs attrs;
  describe(specs, attrs);
  Result<InnerCall> call =
      InnerCall::Make(op, specs, attrs, recording_.device, planning_->limit - top_);
  status_ = call.status();
  if (!call.ok()) return;
  planning_->peak = std::max(planning_->peak, top_ + call->workspace_bytes());
  planning_->seconds += call->estimated_seconds();
  planning_->recording.calls.push_back(*std::move(call));
}

std::vector<SequenceOp>& SequenceOps() {
  static std::vector<SequenceOp> ops;
  return ops;
}

Sequence::Body BodyOf(const Problem& problem) {
  return std::ranges::find(SequenceOps(), problem.op->name, &SequenceOp::name)->body;
}

bool RegisterSequence(const SequenceOp& op) {
  SequenceOps().push_back(op);
  return RegisterCpuKernel(op.name, op.doc,
                           std::bind_front(Sequence::MakePlan, op.body, Runner{RunOnCpu}));
}

}  // namespace kernelserve::backward
