#include "client/cpp/src/request.h"

#include <algorithm>
#include <utility>

#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

// The server would see only a handle, and change a copy that nobody reads. This also finds out
// before an upload, not after, that the operator does not exist.
Status CheckUploadable(Connection& connection, const std::string& op, const std::string& input,
                       const CallContext& context) {
  KS_ASSIGN_OR_RETURN(const bool changed, connection.ChangesInPlace(op, input, context));
  if (!changed) return {};
  return InvalidArgument(op, " changes it in place, so it must be a resident tensor");
}

// Also true if the server cannot say.
bool MayChangeTensor(Connection& connection, const v1::RunRequest& request) {
  const CallContext context = {DeadlineAfter(connection.options().connect_timeout)};
  for (const v1::Step& step : request.steps()) {
    for (const auto& [name, input] : step.inputs()) {
      if (input.handle().empty()) continue;
      const Result<bool> changes = connection.ChangesInPlace(step.op(), name, context);
      if (!changes.ok() || *changes) return true;
    }
  }
  return false;
}

Result<Tensor> Unpack(const v1::InlineTensor& inline_tensor,
                      std::span<const wire::Payload> payloads) {
  KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(inline_tensor.spec()));
  const size_t index = inline_tensor.payload();
  if (index >= payloads.size() || std::cmp_not_equal(payloads[index].size(), spec.bytes())) {
    return Internal("the server's reply lacks the bytes of ", spec);
  }
  KS_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(std::move(spec)));
  payloads[index].CopyTo(tensor.data());
  return tensor;
}

Result<v1::BenchmarkInput> PackBenchmarkInput(InputPacker& packer, const BenchmarkInput& input) {
  v1::BenchmarkInput packed;
  if (const auto* random = std::get_if<RandomTensor>(&input)) {
    v1::RandomTensor& proto = *packed.mutable_random();
    *proto.mutable_spec() = wire::ToProto(random->spec);
    proto.set_distribution(static_cast<v1::Distribution>(random->distribution));
    proto.set_scale(random->scale);
    proto.set_offset(random->offset);
    return packed;
  }
  const auto* host = std::get_if<Tensor>(&input);
  v1::Input given;
  KS_RETURN_IF_ERROR(host != nullptr ? packer.Pack(HostTensor::Of(*host), given)
                                     : packer.Pack(std::get<ResidentTensor>(input), given));
  if (given.has_tensor()) {
    *packed.mutable_tensor() = given.tensor();
  } else {
    packed.set_handle(given.handle());
  }
  return packed;
}

}  // namespace

Result<PendingRun> PendingRun::Prepare(Connection& connection, std::span<const Step> steps,
                                       const CallOptions& options, const CallContext& context) {
  PendingRun run(connection, context);
  run.request_->set_max_inline_bytes(connection.inline_bytes());
  run.request_->set_priority(static_cast<v1::Priority>(options.priority));
  run.request_->set_release_key(connection.NewReleaseKey());
  run.request_->set_profile(options.profile);
  if (!options.request_id.empty()) run.request_->set_id(options.request_id);
  for (const Step& step : steps) {
    KS_RETURN_IF_ERROR(MarkNotRun(run.AddStep(step, &step == &steps.back())));
  }
  return run;
}

Status PendingRun::AddStep(const Step& step, bool last) {
  v1::Step& proto = *request_->add_steps();
  proto.set_op(step.op);
  if (!step.kernel.empty()) proto.set_kernel(step.kernel);
  if (!step.space.empty()) proto.set_space(step.space);
  for (const auto& [name, value] : step.attrs)
    (*proto.mutable_attrs())[name] = wire::ToProto(value);
  for (const auto& [name, input] : step.inputs) {
    const Status status = PackInput(step, name, input, (*proto.mutable_inputs())[name]);
    if (!status.ok()) return status.WithContext("input " + Quote(name));
  }
  std::vector<std::string> outputs = step.outputs;
  if (outputs.empty() && step.into.empty() && (last || step.keep))
    outputs.emplace_back(kDefaultOutputs);
  for (const std::string& name : outputs) {
    v1::OutputRequest& output = *proto.add_outputs();
    output.set_name(name);
    output.set_delivery(step.keep ? v1::DELIVERY_RESIDENT : v1::DELIVERY_AUTO);
  }
  for (const auto& [name, range] : step.into) {
    KS_ASSIGN_OR_RETURN(RegionUse use, RegionUse::Of(range.region, *context_));
    v1::OutputRequest& output = *proto.add_outputs();
    output.set_name(name);
    output.set_delivery(v1::DELIVERY_SHARED);
    output.mutable_range()->set_region(use.name);
    output.mutable_range()->set_offset(range.offset);
    if (range.bytes) output.mutable_range()->set_bytes(*range.bytes);
    destinations_.push_back(std::move(use));
  }
  keep_.push_back(step.keep);
  return {};
}

Status PendingRun::PackInput(const Step& step, const std::string& name, const Input& input,
                             v1::Input& packed) {
  if (const auto* kept = std::get_if<ResidentTensor>(&input)) return inputs_.Pack(*kept, packed);
  if (const auto* shared = std::get_if<RegionTensor>(&input)) return inputs_.Pack(*shared, packed);
  if (const auto* weights = std::get_if<Weights>(&input)) {
    KS_RETURN_IF_ERROR(CheckUploadable(*connection_, step.op, name, *context_));
    return inputs_.Pack(*weights, packed);
  }
  if (const auto* preloaded = std::get_if<Preloaded>(&input)) {
    packed.set_handle(preloaded->name);
    return {};
  }
  if (const auto* earlier = std::get_if<FromStep>(&input)) {
    packed.mutable_from_step()->set_step(earlier->step);
    if (!earlier->output.empty()) packed.mutable_from_step()->set_output(earlier->output);
    return {};
  }
  const auto* owned = std::get_if<Tensor>(&input);
  const HostTensor tensor =
      owned != nullptr ? HostTensor::Of(*owned) : HostTensor{std::get<TensorView>(input)};
  KS_RETURN_IF_ERROR(tensor.Validate());
  if (inputs_.NeedsUpload(tensor)) {
    KS_RETURN_IF_ERROR(CheckUploadable(*connection_, step.op, name, *context_));
  }
  return inputs_.Pack(tensor, packed);
}

Status PendingRun::Fail(const Status& status) const {
  inputs_.NoteFailure(status);
  connection_->ReleaseIfOrphaned(status, request_->release_key());
  if (status.code() == StatusCode::kNotFound &&
      (std::ranges::any_of(destinations_, &RegionUse::was_revoked) ||
       std::ranges::any_of(inputs_.regions(), &RegionUse::was_revoked))) {
    // Another call was abandoned and took the region's name with it. A new attempt gets the new
    // one.
    return status.WithReason(ErrorReason::kNotRun).WithRetryAfterMs(1);
  }
  if (!MayStillRun(status)) return status;
  // A request that changes a tensor must not read inputs that the caller has since reused.
  if (!inputs_.regions().empty() && MayChangeTensor(*connection_, *request_)) {
    for (const RegionUse& use : inputs_.regions())
      static_cast<void>(Registration::Of(use.region).Revoke(use.name));
  }
  Status unconfirmed;
  for (const RegionUse& use : destinations_) {
    const Status revoked = Registration::Of(use.region).Revoke(use.name);
    if (unconfirmed.ok()) unconfirmed = revoked;
  }
  if (unconfirmed.ok()) return status;
  return Status(status.code(), StrCat(status.message(),
                                      "; the outputs in shared memory are unsafe, as the server ",
                                      "may still write to them: ", unconfirmed.message()))
      .WithReason(ErrorReason::kOutputUnsafe);
}

Result<RunResult> PendingRun::Finish(const v1::RunResponse& reply,
                                     std::span<const wire::Payload> payloads) {
  const v1::Timing& timing = reply.timing();
  RunResult result{.device = reply.device(),
                   .timing = {timing.queue_us(), timing.upload_us(), timing.kernel_us(),
                              timing.download_us(), timing.total_us(), timing.overlapped()},
                   .transfer = inputs_.transfer(),
                   .replica = connection_->address()};
  inputs_.Clear();

  Status error;
  result.steps.reserve(reply.steps_size());
  for (const v1::StepResult& step : reply.steps()) {
    const size_t index = result.steps.size();
    result.steps.push_back(UnpackStep(step, index < keep_.size() && keep_[index], payloads, error));
  }
  KS_RETURN_IF_ERROR(error);
  if (result.steps.size() != keep_.size() || keep_.empty()) {
    return Internal("the server answered ", result.steps.size(), " of ", keep_.size(), " steps");
  }
  for (size_t i = 0; i < keep_.size(); ++i) {
    if (!keep_[i]) KS_RETURN_IF_ERROR(DownloadOutputs(result.steps[i], result.transfer));
  }
  result.transfer.total_us = MicrosSince(start_);
  return result;
}

// Goes on after an error, so that every resident output has an owner to release it.
StepResult PendingRun::UnpackStep(const v1::StepResult& step, bool keep,
                                  std::span<const wire::Payload> payloads, Status& error) const {
  StepResult result{step.op(),        step.kernel(), step.config(),
                    step.kernel_us(), step.tflops(), step.gbps()};
  for (const v1::LaunchTime& launch : step.launches()) {
    result.launches.push_back({launch.name(), launch.us()});
  }
  for (const v1::SectionTicks& section : step.sections()) {
    result.sections.push_back({section.name(), section.ticks()});
  }
  result.candidates_timed = step.candidates_timed();
  const auto store = [&error](auto& outputs, const std::string& name, auto tensor) {
    if (error.ok()) error = tensor.status();
    if (tensor.ok()) outputs.emplace(name, *std::move(tensor));
  };
  for (const v1::Output& output : step.outputs()) {
    if (output.has_resident()) {
      store(result.kept, output.name(),
            Adopt(*connection_, output.resident(), keep ? Owner::kUser : Owner::kLibrary));
    } else if (output.has_shared()) {
      store(result.shared, output.name(), UnpackShared(output.shared()));
    } else {
      store(result.outputs, output.name(), Unpack(output.tensor(), payloads));
    }
  }
  return result;
}

Result<RegionTensor> PendingRun::UnpackShared(const v1::RegionTensor& tensor) const {
  KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(tensor.spec()));
  for (const RegionUse& use : destinations_) {
    if (use.name != tensor.region()) continue;
    return RegionTensor{use.region, std::move(spec), tensor.offset()};
  }
  return Internal("the server wrote to region ", Quote(tensor.region()), ", which was not offered");
}

Status PendingRun::DownloadOutputs(StepResult& step, Transfer& transfer) {
  for (const auto& [name, resident] : std::exchange(step.kept, {})) {
    const absl::Time start = absl::Now();
    Result<Tensor> tensor = DownloadOutput(*connection_, resident, *context_);
    if (!tensor.ok()) {
      // The download's own reason would say that the request has not run.
      return tensor.status()
          .WithReason(ErrorReason::kNone)
          .WithContext("the request ran, but downloading output " + Quote(name) + " failed");
    }
    transfer.download_us += MicrosSince(start);
    transfer.download_bytes += resident.spec().bytes();
    step.outputs.emplace(name, *std::move(tensor));
  }
  return {};
}

Result<BenchmarkResult> RunBenchmark(Connection& connection, const BenchmarkRequest& benchmark,
                                     const CallContext& context) {
  // The protocol would take it to mean the default.
  if (benchmark.samples == 0) return InvalidArgument("samples is 0; expected 1 or more");
  v1::BenchmarkRequest request;
  request.set_op(benchmark.op);
  *request.mutable_attrs() = wire::ToProto(benchmark.attrs);
  request.set_kernel(benchmark.kernel);
  for (const std::string& output : benchmark.outputs) request.add_outputs(output);
  request.set_warmups(benchmark.warmups);
  request.set_samples(benchmark.samples);
  request.set_warm_cache(benchmark.warm_cache);
  request.set_seed(benchmark.seed);
  InputPacker packer(connection, context);
  for (const auto& [name, input] : benchmark.inputs) {
    Result<v1::BenchmarkInput> packed = PackBenchmarkInput(packer, input);
    if (!packed.ok()) return MarkNotRun(packed.status()).WithContext("input " + Quote(name));
    (*request.mutable_inputs())[name] = *std::move(packed);
  }

  v1::BenchmarkResponse reply;
  KS_RETURN_IF_ERROR(
      connection.Exchange(wire::kBenchmarkPath, request, reply, context, packer.payloads())
          .status());
  return BenchmarkResult{.kernel = reply.kernel(),
                         .config = reply.config(),
                         .device = reply.device(),
                         .samples_us = {reply.samples_us().begin(), reply.samples_us().end()},
                         .median_us = reply.median_us(),
                         .tflops = reply.tflops(),
                         .gbps = reply.gbps(),
                         .flops = reply.flops(),
                         .bytes = reply.bytes(),
                         .workspace_bytes = reply.workspace_bytes()};
}

}  // namespace kernelserve::client::internal
