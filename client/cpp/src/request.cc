#include "client/cpp/src/request.h"

#include <algorithm>
#include <utility>

#include "client/cpp/src/program_state.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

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

StepResult UnpackFigures(const v1::StepResult& step) {
  StepResult result{step.op(),        step.kernel(), step.config(),
                    step.kernel_us(), step.tflops(), step.gbps()};
  for (const v1::LaunchTime& launch : step.launches()) {
    result.launches.push_back({launch.name(), launch.us()});
  }
  for (const v1::SectionTicks& section : step.sections()) {
    result.sections.push_back({section.name(), section.ticks()});
  }
  result.candidates_timed = step.candidates_timed();
  result.label = step.label();
  return result;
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

PendingRun::PendingRun(Connection& connection, const CallOptions& options,
                       const CallContext& context)
    : connection_(&connection), context_(&context), inputs_(connection, context) {
  request_->set_max_inline_bytes(connection.inline_bytes());
  request_->set_priority(static_cast<v1::Priority>(options.priority));
  request_->set_release_key(connection.NewReleaseKey());
  request_->set_profile(options.profile);
  if (!options.request_id.empty()) request_->set_id(options.request_id);
}

template <typename Work, typename Proto>
Status PendingRun::AddOutputs(const Work& work, bool by_default, Proto& proto) {
  std::vector<std::string> outputs = work.outputs;
  if (outputs.empty() && work.into.empty() && (by_default || work.keep))
    outputs.emplace_back(kDefaultOutputs);
  for (const std::string& name : outputs) {
    v1::OutputRequest& output = *proto.add_outputs();
    output.set_name(name);
    output.set_delivery(work.keep ? v1::DELIVERY_RESIDENT : v1::DELIVERY_AUTO);
  }
  for (const auto& [name, range] : work.into) {
    KS_ASSIGN_OR_RETURN(RegionUse use, RegionUse::Of(range.region, *context_));
    v1::OutputRequest& output = *proto.add_outputs();
    output.set_name(name);
    output.set_delivery(v1::DELIVERY_SHARED);
    output.mutable_range()->set_region(use.name);
    output.mutable_range()->set_offset(range.offset);
    if (range.bytes) output.mutable_range()->set_bytes(*range.bytes);
    destinations_.push_back(std::move(use));
  }
  keep_.push_back(work.keep);
  return {};
}

Result<PendingRun> PendingRun::Prepare(Connection& connection, std::span<const Step> steps,
                                       const CallOptions& options, const CallContext& context) {
  PendingRun run(connection, options, context);
  for (const Step& step : steps) {
    v1::Step& proto = *run.request_->add_steps();
    KS_RETURN_IF_ERROR(MarkNotRun(run.inputs_.Pack(step, proto)));
    KS_RETURN_IF_ERROR(MarkNotRun(run.AddOutputs(step, &step == &steps.back(), proto)));
  }
  run.NoteChanges(Placement{.steps = steps});
  return run;
}

Result<PendingRun> PendingRun::Prepare(Connection& connection, const ProgramCall& call,
                                       const CallOptions& options, const CallContext& context) {
  PendingRun run(connection, options, context);
  KS_RETURN_IF_ERROR(MarkNotRun(run.AddCall(call)));
  run.NoteChanges(Placement::Of(call));
  return run;
}

void PendingRun::NoteChanges(const Placement& placement) {
  changes_from_regions_ =
      !inputs_.regions().empty() && placement.MayChangeATensor(*connection_, *context_);
}

Status PendingRun::AddCall(const ProgramCall& call) {
  for (const ProgramInfo::Input& input : call.program.info().inputs) {
    const auto given = input.in_place ? call.inputs.find(input.name) : call.inputs.end();
    if (given == call.inputs.end() || std::holds_alternative<ResidentTensor>(given->second))
      continue;
    return InvalidArgument("input ", Quote(input.name),
                           ": the program changes it in place, so it must be a resident tensor");
  }
  program_ = call.program;
  v1::ProgramCall& proto = *request_->mutable_call();
  KS_ASSIGN_OR_RETURN(*proto.mutable_program(),
                      ProgramState::Of(call.program).HandleOn(*connection_, *context_));
  proto.set_list_steps(call.list_steps);
  KS_RETURN_IF_ERROR(inputs_.Pack("", call.inputs, *proto.mutable_inputs()));
  return AddOutputs(call, /*by_default=*/true, proto);
}

void PendingRun::SetLoop(const Loop& loop) {
  v1::Loop& proto = *request_->mutable_call()->mutable_loop();
  proto.set_rounds(loop.rounds);
  proto.mutable_carry()->insert(loop.carry.begin(), loop.carry.end());
  proto.set_stop(loop.stop);
}

Status PendingRun::Fail(const Status& status) const {
  inputs_.NoteFailure(status);
  if (program_) {
    ProgramState::Of(*program_).NoteFailure(*connection_, request_->call().program(), status);
  }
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
  if (changes_from_regions_) {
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
  inputs_.Clear();
  return Read(reply, payloads);
}

Result<RunResult> PendingRun::Read(const v1::RunResponse& reply,
                                   std::span<const wire::Payload> payloads) {
  const v1::Timing& timing = reply.timing();
  RunResult result{
      .device = reply.device(),
      .timing = {timing.queue_us(), timing.upload_us(), timing.kernel_us(), timing.download_us(),
                 timing.total_us(), timing.overlapped(), timing.batch_calls(), timing.batch_rows()},
      .transfer = inputs_.transfer(),
      .replica = connection_->address(),
      .replayed = reply.replayed(),
      .round = reply.round()};

  Status error;
  result.steps.reserve(reply.steps_size());
  for (const v1::StepResult& step : reply.steps()) {
    const size_t index = result.steps.size();
    result.steps.push_back(UnpackFigures(step));
    UnpackOutputs(step.outputs(), index < keep_.size() && keep_[index], payloads,
                  result.steps.back(), error);
  }
  std::span<StepResult> with_outputs = result.steps;
  if (program_) {
    with_outputs = {&result.program.emplace(), 1};
    with_outputs[0].kernel_us = timing.kernel_us();
    UnpackOutputs(reply.outputs(), keep_[0], payloads, with_outputs[0], error);
  }
  KS_RETURN_IF_ERROR(error);
  if (with_outputs.size() != keep_.size() || keep_.empty()) {
    return Internal("the server answered ", result.steps.size(), " of ", keep_.size(), " steps");
  }
  for (size_t i = 0; i < keep_.size(); ++i) {
    if (!keep_[i]) KS_RETURN_IF_ERROR(DownloadOutputs(with_outputs[i], result.transfer));
  }
  result.transfer.total_us = MicrosSince(start_);
  return result;
}

// Goes on after an error, so that every resident output has an owner to release it.
void PendingRun::UnpackOutputs(const Outputs& given, bool keep,
                               std::span<const wire::Payload> payloads, StepResult& result,
                               Status& error) const {
  const auto store = [&error](auto& outputs, const std::string& name, auto tensor) {
    if (error.ok()) error = tensor.status();
    if (tensor.ok()) outputs.emplace(name, *std::move(tensor));
  };
  for (const v1::Output& output : given) {
    if (output.has_resident()) {
      store(result.kept, output.name(),
            Adopt(*connection_, output.resident(), keep ? Owner::kUser : Owner::kLibrary));
    } else if (output.has_shared()) {
      store(result.shared, output.name(), UnpackShared(output.shared()));
    } else {
      store(result.outputs, output.name(), Unpack(output.tensor(), payloads));
    }
  }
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
