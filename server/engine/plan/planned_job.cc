#include "server/engine/plan/planned_job.h"

#include <algorithm>
#include <utility>

#include "server/engine/common/catch_exceptions.h"

namespace kernelserve::engine {

PlannedJob::PlannedJob(JobKind kind, const Context& context, Caller caller, PlannedCall call,
                       Reservation host)
    : Job(kind, std::move(caller), call.accesses()),
      context_(context),
      call_(std::move(call)),
      host_(std::move(host)) {}

// A failed call leaves its graph sound, since each call clears the error words.
PlannedJob::~PlannedJob() {
  if (!memory_.graph) return;
  std::ignore = CatchExceptions([&] {
    plan().graphs->Put(std::move(memory_));
    return Status();
  });
}

Status PlannedJob::Acquire() {
  KS_RETURN_IF_ERROR(AcquireBindings());
  Status status = AcquireMemory();
  if (!status.ok()) {
    memory_ = {};
    DropNewTensors();
  }
  return status;
}

Status PlannedJob::AcquireBindings() const {
  for (const auto* side : {&call_.bindings.inputs, &call_.bindings.outputs}) {
    for (const Binding& binding : *side) {
      if (!binding.region || !binding.region->withdrawn) continue;
      return NotFound("region ", Quote(binding.region->info().name), " was unregistered");
    }
  }
  return AllocateTensors(context_.memory, call_.bindings.new_tensors);
}

void PlannedJob::DropNewTensors() const {
  for (const std::shared_ptr<Tensor>& tensor : call_.bindings.new_tensors) tensor->set_memory({});
}

// Only now is it this job's turn, so only now are the tensors' versions settled.
Status PlannedJob::AcquireMemory() {
  GraphSet* const graphs = plan().graphs.get();
  if (graphs != nullptr) {
    const auto note = [&](int value) {
      const Place place = plan().values[value].place;
      if (place != Place::kScratch) memory_.addresses.push_back(AddressOf(value));
    };
    for (const int value : plan().inputs) note(value);
    for (const PlanOutput& output : plan().outputs) note(output.value);
    memory_.packed_versions = PackedVersions();
    std::optional<CapturedGraph> idle = graphs->Take(memory_.addresses);
    if (idle && idle->packed_versions == memory_.packed_versions) {
      memory_ = *std::move(idle);
      return {};
    }
  }
  FindPackedWeights();
  KS_RETURN_IF_ERROR(AllocateScratch());
  if (graphs != nullptr && graphs->may_capture()) ConsiderCapture();
  return {};
}

uint64_t PlannedJob::PackedVersions() const {
  uint64_t sum = 0;
  for (const ProgramPlan::CachedPacking& packing : plan().packings) {
    for (const Tensor* source : packing.sources) sum += source->version();
  }
  return sum;
}

void PlannedJob::FindPackedWeights() {
  packed_.clear();
  for (const ProgramPlan::CachedPacking& packing : plan().packings) {
    PackedKey key = packing.key;
    for (size_t i = 0; i < key.sources.size(); ++i) {
      key.sources[i].version = packing.sources[i]->version();
    }
    const bool cached = memory_.packed.emplace_back(context_.memory.packed().Find(key)) != nullptr;
    packed_.push_back({std::move(key), cached, cached});
  }
}

Status PlannedJob::AllocateScratch() {
  int64_t total = BlockBytes(plan().scratch_bytes);
  for (const Packed& packed : packed_) total += packed.cached ? 0 : BlockBytes(packed.key.bytes);

  MemoryManager& memory = context_.memory;
  KS_ASSIGN_OR_RETURN(Reservation reserved, memory.ReserveDevice(total));
  KS_ASSIGN_OR_RETURN(memory_.scratch, memory.AllocateDevice(reserved, plan().scratch_bytes));
  for (size_t i = 0; i < packed_.size(); ++i) {
    if (packed_[i].cached) continue;
    KS_ASSIGN_OR_RETURN(Buffer buffer, memory.AllocateDevice(reserved, packed_[i].key.bytes));
    memory_.packed[i] = std::make_shared<Buffer>(std::move(buffer));
  }
  return {};
}

// A first call also lets libraries load and allocate, which a capture would not allow.
void PlannedJob::ConsiderCapture() {
  is_warm_up_ = !plan().graphs->IsRepeat(memory_.addresses);
  if (is_warm_up_ || !std::ranges::all_of(packed_, &Packed::cached)) return;
  if (!call_.program->is_model) {
    std::optional<Reservation> quota =
        TensorStore::ReserveQuota(*caller().session, memory_.scratch.bytes());
    if (!quota) return;
    memory_.quota = *std::move(quota);
  }
  captures_ = true;
}

void PlannedJob::CaptureIfDue(StreamWorker& worker) {
  if (!captures_) return;
  memory_.graph = plan().graphs->Capture(worker.stream(), [&]() -> Status {
    for (size_t i = 0; i < plan().steps.size(); ++i) {
      const StepPlan& step = plan().steps[i];
      LaunchArgs args = Arguments(worker, i, nullptr);
      if (!step.packed_offset) args.constant_inputs |= step.copied_inputs;
      KS_RETURN_IF_ERROR(Launch(i, *step.planned, args));
    }
    return {};
  });
}

Result<bool> PlannedJob::Upload(StreamWorker& worker) {
  const ErrorWords& words = plan().words;
  bool any = words.offset.has_value();
  if (any) {
    const int64_t bytes = (words.gates + words.count()) * int64_t{sizeof(ErrorWord)};
    KS_RETURN_IF_ERROR(worker.Gather({ErrorWordsFor(nullptr) - words.gates, nullptr, bytes}));
  }
  for (size_t i = 0; i < plan().inputs.size(); ++i) {
    const Value& value = plan().values[plan().inputs[i]];
    if (value.place != Place::kScratch) continue;
    any = true;
    KS_RETURN_IF_ERROR(UploadInput(worker, i, scratch() + value.offset));
  }
  KS_RETURN_IF_ERROR(worker.Flush());
  return any;
}

Status PlannedJob::UploadInput(StreamWorker& worker, size_t index, std::byte* to) {
  const Binding& input = call_.bindings.inputs[index];
  if (input.bytes) return worker.GatherUpload(to, *input.bytes);
  if (!input.fill) return input.CopyIn(worker, to, input.spec.bytes());
  return worker.stream().FillRandom(to, input.spec.dtype, input.spec.elements(), *input.fill);
}

LaunchArgs PlannedJob::Arguments(StreamWorker& worker, size_t index, std::byte* reply) const {
  const StepPlan& step = plan().steps[index];
  LaunchArgs args = addresses(reply).Arguments(worker.stream(), index);
  args.constant_inputs = step.constant_inputs;
  if (step.packing != kAbsent) args.packed = memory_.packed[step.packing]->data();
  // A kernel may take packed weights to be as constant as their inputs, and these are being made.
  if (step.packed_offset || (step.packing != kAbsent && !packed_[step.packing].cached)) {
    args.constant_inputs = 0;
  }
  return args;
}

Status PlannedJob::PackWeights(size_t step, const PlannedKernel& planned, const LaunchArgs& args) {
  const int index = plan().steps[step].packing;
  if (index != kAbsent && std::exchange(packed_[index].filled, true)) return {};
  return planned.plan.packing ? planned.plan.packing->pack(args) : Status();
}

Status PlannedJob::Launch(size_t step, const PlannedKernel& planned, const LaunchArgs& args) {
  KS_RETURN_IF_ERROR(PackWeights(step, planned, args));
  return planned.plan.launch(args).WithContext(planned.kernel->name);
}

void PlannedJob::AddOutputs(const std::shared_ptr<Buffer>& reply, RunResult& result) const {
  if (plan().is_stored) result.program = {std::ssize(plan().steps), plan().cost};
  for (size_t i = 0; i < plan().outputs.size(); ++i) {
    const PlanOutput& output = plan().outputs[i];
    if (output.delivery == Delivery::kDiscard) continue;
    (plan().is_stored ? result.outputs : result.steps[output.step].outputs)
        .push_back(MakeOutput(i, reply));
  }
}

Output PlannedJob::MakeOutput(size_t index, const std::shared_ptr<Buffer>& reply) const {
  const PlanOutput& output = plan().outputs[index];
  const Binding& binding = call_.bindings.outputs[index];
  const TensorSpec& spec = plan().spec(output);
  if (binding.tensor) {
    TensorInfo info = binding.tensor->info();
    info.sealed = true;  // As it is once the job publishes it.
    return {output.name, std::move(info)};
  }
  if (binding.region) {
    return {output.name, SharedTensor{spec, binding.region->info().name, binding.offset}};
  }
  PinnedBytes data;
  if (spec.bytes() > 0)
    data = {BytePiece(reply->data() + output.reply_offset, spec.bytes()), reply};
  return {output.name, InlineOutput{spec, std::move(data)}};
}

void PlannedJob::CachePackedWeights() {
  for (size_t i = 0; i < packed_.size(); ++i) {
    if (!packed_[i].cached) context_.memory.packed().Insert(packed_[i].key, memory_.packed[i]);
  }
}

}  // namespace kernelserve::engine
