#include "server/rpc/messages.h"

#include <cmath>
#include <limits>

#include "proto/wire_convert.h"

namespace kernelserve::rpc {
namespace {

Result<engine::Input> ToInput(const v1::InlineTensor& tensor) {
  KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(tensor.spec()));
  return engine::InlineInput{std::move(spec), tensor.payload()};
}

Result<engine::Input> ToInput(const v1::RandomTensor& random, uint64_t seed) {
  KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(random.spec()));
  if (!v1::Distribution_IsValid(random.distribution())) {
    return InvalidArgument("distribution ", int{random.distribution()}, " is not a known one");
  }
  const double scale = random.has_scale() ? random.scale() : 1;
  for (const double value : {scale, random.offset()}) {
    if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
      return InvalidArgument("a scale or offset is ", value, "; expected a finite f32 value");
    }
  }
  return engine::RandomInput{
      std::move(spec),
      {static_cast<Distribution>(random.distribution()), static_cast<float>(scale),
       static_cast<float>(random.offset()), seed}};
}

Result<engine::Input> ToInput(const v1::Input& input) {
  if (input.has_tensor()) return ToInput(input.tensor());
  if (input.has_handle()) return engine::ResidentInput{input.handle()};
  if (input.has_shared()) {
    KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(input.shared().spec()));
    return engine::SharedTensor{std::move(spec), input.shared().region(), input.shared().offset()};
  }
  if (input.has_program_input()) return engine::ProgramInput{input.program_input()};
  if (!input.has_from_step()) {
    return InvalidArgument("it has no tensor, handle, from_step, shared or program_input");
  }
  return engine::StepOutputInput{input.from_step().step(), input.from_step().output()};
}

Result<engine::Input> ToInput(const v1::BenchmarkInput& input, uint64_t seed) {
  if (input.has_tensor()) return ToInput(input.tensor());
  if (input.has_handle()) return engine::ResidentInput{input.handle()};
  if (!input.has_random()) return InvalidArgument("it has no random, tensor or handle");
  return ToInput(input.random(), seed);
}

// Inputs get different values, which do not depend on a map's order.
uint64_t SeedFor(uint64_t seed, std::string_view name) {
  for (const char c : name) seed = MixBits(seed + static_cast<unsigned char>(c));
  return seed;
}

template <typename StepOrCall>
Status AddInput(StepOrCall& step, const std::string& name, Result<engine::Input> input) {
  if (!input.ok()) return input.status().WithContext(StrCat("input ", Quote(name)));
  step.inputs.emplace_back(name, *std::move(input));
  return {};
}

Result<engine::Delivery> ToDelivery(v1::Delivery delivery) {
  if (delivery == v1::DELIVERY_INLINE) return engine::Delivery::kInline;
  if (delivery == v1::DELIVERY_RESIDENT) return engine::Delivery::kResident;
  if (delivery == v1::DELIVERY_AUTO) return engine::Delivery::kAuto;
  if (delivery == v1::DELIVERY_SHARED) return engine::Delivery::kShared;
  return InvalidArgument("delivery ", int{delivery}, " is not a known one");
}

Result<engine::OutputRequest> ToOutput(const v1::OutputRequest& from) {
  KS_ASSIGN_OR_RETURN(const engine::Delivery delivery, ToDelivery(from.delivery()));
  if (from.has_range() != (delivery == engine::Delivery::kShared)) {
    return InvalidArgument("output ", Quote(from.name()),
                           ": DELIVERY_SHARED and a range must come together");
  }
  engine::OutputRequest output = {
      from.name(), delivery, {from.range().region(), from.range().offset()}};
  if (from.range().has_bytes()) output.range.bytes = from.range().bytes();
  return output;
}

template <typename Message, typename StepOrCall>
Status FillInputsAndOutputs(const Message& from, StepOrCall& step) {
  step.inputs.reserve(from.inputs().size());
  for (const auto& [name, input] : from.inputs()) {
    KS_RETURN_IF_ERROR(AddInput(step, name, ToInput(input)));
  }
  for (const v1::OutputRequest& output : from.outputs()) {
    KS_ASSIGN_OR_RETURN(step.outputs.emplace_back(), ToOutput(output));
  }
  return {};
}

Status FillStep(const v1::Step& from, engine::Step& step) {
  KS_ASSIGN_OR_RETURN(step.attrs, wire::FromProto(from.attrs()));
  KS_RETURN_IF_ERROR(FillInputsAndOutputs(from, step));
  KS_ASSIGN_OR_RETURN(step.tune, engine::ParseSpace(from.space()));
  step.label = from.label();
  return {};
}

Status FillStep(const v1::BenchmarkRequest& from, engine::Step& step) {
  KS_ASSIGN_OR_RETURN(step.attrs, wire::FromProto(from.attrs()));
  for (const auto& [name, input] : from.inputs()) {
    KS_RETURN_IF_ERROR(AddInput(step, name, ToInput(input, SeedFor(from.seed(), name))));
  }
  for (const std::string& output : from.outputs()) step.outputs.push_back({output});
  return {};
}

template <typename Message>
Result<engine::Step> ToStep(const Message& from) {
  engine::Step step = {.op = from.op(), .kernel = from.kernel()};
  const Status status = FillStep(from, step);
  if (!status.ok()) return status.WithContext(StrCat("operator ", Quote(from.op())));
  return step;
}

Result<std::vector<engine::Step>> ToSteps(const google::protobuf::RepeatedPtrField<v1::Step>& given,
                                          const engine::Limits& limits) {
  KS_RETURN_IF_ERROR(engine::CheckStepCount(limits, given.size()));
  std::vector<engine::Step> steps;
  steps.reserve(given.size());
  for (const v1::Step& from : given) {
    Result<engine::Step> step = ToStep(from);
    KS_RETURN_IF_ERROR(engine::InStep(steps.size(), given.size(), step.status(), from.label()));
    steps.push_back(*std::move(step));
  }
  return steps;
}

template <typename Request>
void AddPayloads(std::vector<wire::Payload> payloads, size_t message_bytes, Request& request) {
  request.overhead_bytes = static_cast<int64_t>(message_bytes);
  for (wire::Payload& payload : payloads) {
    request.overhead_bytes -= static_cast<int64_t>(payload.size());
    request.payloads.push_back(ToHostBytes(std::move(payload)));
  }
}

template <typename Message>
void SetRates(const Cost& cost, double micros, Message& message) {
  if (micros <= 0) return;
  message.set_tflops(cost.flops / micros * 1e-6);
  message.set_gbps(cost.bytes / micros * 1e-3);
}

void FillOutput(const engine::Output& from, v1::Output& output,
                std::vector<wire::BorrowedBytes>& payloads) {
  output.set_name(from.name);
  if (const auto* resident = std::get_if<engine::TensorInfo>(&from.value)) {
    *output.mutable_resident() = ToProto(*resident);
    return;
  }
  if (const auto* shared = std::get_if<engine::SharedTensor>(&from.value)) {
    *output.mutable_shared()->mutable_spec() = wire::ToProto(shared->spec);
    output.mutable_shared()->set_region(shared->region);
    output.mutable_shared()->set_offset(shared->offset);
    return;
  }
  const auto& tensor = std::get<engine::InlineOutput>(from.value);
  *output.mutable_tensor()->mutable_spec() = wire::ToProto(tensor.spec);
  output.mutable_tensor()->set_payload(static_cast<uint32_t>(payloads.size()));
  payloads.push_back(Borrow(tensor.data));
}

}  // namespace

Status CheckId(std::string_view id) {
  if (id.size() <= kMaxIdBytes) return {};
  return InvalidArgument("the request's id has ", id.size(), " bytes, above the limit of ",
                         kMaxIdBytes);
}

Status CheckReleaseKey(std::string_view key) {
  constexpr size_t kMaxBytes = 64;
  if (key.size() <= kMaxBytes) return {};
  return InvalidArgument("a release key has ", key.size(), " bytes, above the limit of ",
                         kMaxBytes);
}

engine::HostBytes ToHostBytes(wire::Payload payload) {
  const auto owner = std::make_shared<const wire::Payload>(std::move(payload));
  engine::HostBytes bytes = {.owner = owner};
  bytes.pieces.reserve(owner->slices().size());
  for (const grpc::Slice& slice : owner->slices()) {
    bytes.pieces.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
  }
  return bytes;
}

wire::BorrowedBytes Borrow(engine::PinnedBytes pinned) {
  return {pinned.bytes.data(), pinned.bytes.size(), std::move(pinned.owner)};
}

Result<engine::Priority> ToEngine(v1::Priority priority) {
  if (priority == v1::PRIORITY_NORMAL) return engine::Priority::kNormal;
  if (priority == v1::PRIORITY_LOW) return engine::Priority::kLow;
  if (priority == v1::PRIORITY_HIGH) return engine::Priority::kHigh;
  return InvalidArgument("priority ", int{priority}, " is not a known one");
}

engine::LoopOptions ToEngine(const v1::Loop& loop) {
  return {loop.rounds(), {loop.carry().begin(), loop.carry().end()}, loop.stop()};
}

Result<engine::RunRequest> ToEngine(const v1::RunRequest& request,
                                    std::vector<wire::Payload> payloads, size_t message_bytes,
                                    const engine::Limits& limits) {
  KS_RETURN_IF_ERROR(CheckId(request.id()));
  engine::RunRequest run = {.max_inline_bytes = request.max_inline_bytes(),
                            .profile = request.profile()};
  if (request.has_call()) {
    run.call = {.program = request.call().program(), .list_steps = request.call().list_steps()};
    KS_RETURN_IF_ERROR(FillInputsAndOutputs(request.call(), *run.call));
  }
  if (!request.has_call() || !request.steps().empty()) {
    KS_ASSIGN_OR_RETURN(run.steps, ToSteps(request.steps(), limits));
  }
  AddPayloads(std::move(payloads), message_bytes, run);
  return run;
}

Result<engine::ProgramRequest> ToEngine(const v1::CreateProgramRequest& request,
                                        std::vector<wire::Payload> payloads, size_t message_bytes,
                                        const engine::Limits& limits) {
  engine::ProgramRequest program;
  KS_ASSIGN_OR_RETURN(program.steps, ToSteps(request.steps(), limits));
  for (const v1::ProgramOutput& output : request.outputs()) {
    if (!output.has_from_step()) {
      return InvalidArgument("output ", Quote(output.name()), ": it has no from_step");
    }
    program.outputs.push_back(
        {output.name(), {output.from_step().step(), output.from_step().output()}});
  }
  if (request.has_batch_axis()) program.batch_axis = request.batch_axis();
  program.unbatched_inputs = {request.unbatched_inputs().begin(), request.unbatched_inputs().end()};
  AddPayloads(std::move(payloads), message_bytes, program);
  return program;
}

Result<engine::BenchmarkRequest> ToEngine(const v1::BenchmarkRequest& request,
                                          std::vector<wire::Payload> payloads,
                                          size_t message_bytes) {
  engine::BenchmarkRequest benchmark = {.warm_cache = request.warm_cache()};
  KS_ASSIGN_OR_RETURN(benchmark.step, ToStep(request));
  if (request.has_warmups()) benchmark.warmups = request.warmups();
  if (request.samples() != 0) benchmark.samples = request.samples();
  AddPayloads(std::move(payloads), message_bytes, benchmark);
  return benchmark;
}

v1::ResidentTensor ToProto(const engine::TensorInfo& info) {
  v1::ResidentTensor tensor;
  tensor.set_handle(info.handle);
  *tensor.mutable_spec() = wire::ToProto(info.spec);
  tensor.set_sealed(info.sealed);
  tensor.set_version(info.version);
  return tensor;
}

v1::BenchmarkResponse ToProto(const engine::BenchmarkResult& result) {
  v1::BenchmarkResponse response;
  response.set_kernel(result.kernel->name);
  response.set_config(result.config);
  response.mutable_samples_us()->Add(result.samples_us.begin(), result.samples_us.end());
  response.set_median_us(result.median_us);
  SetRates(result.cost, result.median_us, response);
  response.set_flops(result.cost.flops);
  response.set_bytes(result.cost.bytes);
  response.set_workspace_bytes(result.workspace_bytes);
  return response;
}

std::vector<wire::BorrowedBytes> ToProto(const engine::RunResult& result,
                                         v1::RunResponse& response) {
  std::vector<wire::BorrowedBytes> payloads;
  for (const engine::StepResult& from : result.steps) {
    v1::StepResult& step = *response.add_steps();
    step.set_op(from.kernel->op);
    step.set_kernel(from.kernel->name);
    step.set_config(from.config);
    if (!from.label.empty()) step.set_label(from.label);
    step.set_kernel_us(from.kernel_us);
    SetRates(from.cost, from.kernel_us, step);
    step.set_candidates_timed(from.candidates_timed);
    for (const auto& [name, micros] : from.launches) {
      v1::LaunchTime& launch = *step.add_launches();
      launch.set_name(name);
      launch.set_us(micros);
    }
    for (const auto& [name, ticks] : from.sections) {
      v1::SectionTicks& section = *step.add_sections();
      section.set_name(name);
      section.set_ticks(ticks);
    }
    for (const engine::Output& output : from.outputs) {
      FillOutput(output, *step.add_outputs(), payloads);
    }
  }
  for (const engine::Output& output : result.outputs) {
    FillOutput(output, *response.add_outputs(), payloads);
  }
  response.set_replayed(result.replayed);
  v1::Timing& timing = *response.mutable_timing();
  timing.set_queue_us(result.timing.queue_us);
  timing.set_upload_us(result.timing.upload_us);
  timing.set_kernel_us(result.timing.kernel_us);
  timing.set_download_us(result.timing.download_us);
  timing.set_total_us(result.timing.total_us);
  timing.set_overlapped(result.timing.overlapped);
  timing.set_batch_calls(result.timing.batch_calls);
  timing.set_batch_rows(result.timing.batch_rows);
  return payloads;
}

}  // namespace kernelserve::rpc
