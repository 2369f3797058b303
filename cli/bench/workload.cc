#include "cli/bench/workload.h"

#include "cli/arguments.h"
#include "cli/calls.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/registry.h"
#include "kernels/harness/accuracy.h"

namespace kernelserve::cli {
namespace {

Result<Tensor> Draw(const client::RandomTensor& random, uint64_t seed) {
  KS_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(random.spec));
  const RandomFill fill = {static_cast<Distribution>(random.distribution),
                           static_cast<float>(random.scale), static_cast<float>(random.offset),
                           seed};
  ParallelRanges(random.spec.elements(), 1 << 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      StoreElement(tensor.data(), random.spec.dtype, i, RandomValue(fill, i));
    }
  });
  return tensor;
}

DType LeadingDType(const client::OpSchema& op, const NamedSpecs& specs) {
  for (const client::InputSchema& input : op.inputs) {
    const auto found = specs.find(input.name);
    if (found == specs.end()) continue;
    const DType dtype = found->second.dtype;
    if (IsFloat(dtype) || dtype == DType::kE4M3) return dtype;
  }
  return DType::kF32;
}

// Refuses a call that is wrong or cannot fit, before gigabytes are drawn for it.
Status CheckCall(const client::Client& client, const client::BenchmarkRequest& request,
                 const NamedSpecs& specs) {
  KS_ASSIGN_OR_RETURN(const OpDef* op, Registry::Global().FindOp(request.op));
  KS_RETURN_IF_ERROR(MakeProblem(*op, specs, request.attrs, request.outputs).status());
  KS_ASSIGN_OR_RETURN(const client::ServerInfo info, client.GetServerInfo());
  uint64_t bytes = 0;
  for (const auto& [name, spec] : specs) bytes += spec.bytes();
  if (bytes <= info.limits.device_bytes) return {};
  return ResourceExhausted("the inputs take ", FormatSize(static_cast<double>(bytes)),
                           ", and the server has ",
                           FormatSize(static_cast<double>(info.limits.device_bytes)));
}

NamedViews Views(const NamedTensors& tensors) {
  NamedViews views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

}  // namespace

Result<Workload> Workload::Prepare(const client::Client& client, const client::OpSchema& op,
                                   const Flags& flags, Notes& noted) {
  Workload workload(client, op);
  client::BenchmarkRequest& request = workload.request_;
  request = {.op = op.name,
             .warmups = flags.bench.warmups,
             .samples = flags.bench.samples,
             .warm_cache = flags.bench.warm_cache,
             .seed = flags.bench.seed};
  KS_ASSIGN_OR_RETURN(request.attrs, ParseAttrs(flags.attrs));
  KS_ASSIGN_OR_RETURN(request.outputs, WantedOutputs(op, flags));
  KS_ASSIGN_OR_RETURN(Inputs inputs, LoadAndNote(client, op, flags, noted));
  request.inputs.insert(inputs.tensors.begin(), inputs.tensors.end());
  request.inputs.insert(inputs.random.begin(), inputs.random.end());
  request.inputs.insert(inputs.preloaded.begin(), inputs.preloaded.end());
  workload.dtype_ = LeadingDType(op, inputs.Specs());
  if (flags.bench.no_check) return workload;

  workload.checkable_ = FindSuite(op.name).ok();
  if (!workload.checkable_) {
    PrintNotes({op.name + " is not checked, as there is no reference; a --plugin may have one"},
               noted);
    return workload;
  }
  KS_RETURN_IF_ERROR(CheckCall(client, request, inputs.Specs()));
  KS_RETURN_IF_ERROR(workload.Mirror(std::move(inputs)));
  return workload;
}

// Gives the host and the server a copy of each input.
Status Workload::Mirror(Inputs inputs) {
  on_host_ = std::move(inputs.tensors);
  for (const auto& [name, random] : inputs.random) {
    KS_ASSIGN_OR_RETURN(Tensor drawn, Draw(random, MixBits(request_.seed) + on_host_.size()));
    on_host_[name] = std::move(drawn);
  }
  for (const client::InputSchema& input : op_.inputs) {
    // A benchmark changes no resident tensor, so what it changes in place stays as it was given.
    if (input.in_place || !on_host_.contains(input.name)) continue;
    KS_ASSIGN_OR_RETURN(request_.inputs.at(input.name), client_.Put(on_host_.at(input.name)));
  }
  for (const auto& [name, tensor] : inputs.preloaded) {
    KS_ASSIGN_OR_RETURN(on_host_[name], client_.Get(tensor));
  }
  return {};
}

Result<client::BenchmarkResult> Workload::Time(const std::string& kernel) const {
  client::BenchmarkRequest request = request_;
  request.kernel = kernel;
  return client_.Benchmark(request);
}

Result<std::string> Workload::Check(const std::string& kernel) const {
  client::Step step = {
      .op = op_.name, .attrs = request_.attrs, .kernel = kernel, .outputs = request_.outputs};
  NamedTensors changed;
  for (const client::InputSchema& input : op_.inputs) {
    const auto given = request_.inputs.find(input.name);
    if (given == request_.inputs.end()) continue;
    if (input.in_place) {
      changed.emplace(input.name, on_host_.at(input.name));
    } else {
      step.inputs.emplace(input.name, std::get<client::ResidentTensor>(given->second));
    }
  }
  KS_ASSIGN_OR_RETURN(const client::RunResult result, RunOnce(client_, op_, step, changed));
  KS_ASSIGN_OR_RETURN(const HostCall call,
                      MakeCall(op_.name, Views(on_host_), request_.attrs, request_.outputs));
  return CheckResults(call, Views(result.steps[0].outputs), kDefaultSampledRows).message();
}

}  // namespace kernelserve::cli
