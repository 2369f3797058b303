#include "server/engine/plan/planned_job.h"

#include <algorithm>
#include <array>

namespace kernelserve::engine {
namespace {

PackedKey KeyOf(const RequestPlan& plan, const StepPlan& step, const Packing& packing) {
  PackedKey key = {step.planned->kernel, packing.key, packing.bytes, {}};
  for (const int input : packing.inputs) {
    if (step.inputs[input] == kAbsent) continue;
    const Tensor& tensor = *plan.values[step.inputs[input]].tensor;
    key.sources.push_back({input, tensor.id(), tensor.version()});
  }
  return key;
}

}  // namespace

int64_t HostBytesOf(const RunRequest& request) {
  constexpr int64_t kPlanBytesPerStep = 4096;
  int64_t bytes = request.overhead_bytes + (kPlanBytesPerStep * std::ssize(request.steps));
  for (const HostBytes& payload : request.payloads) bytes += payload.size();
  return bytes;
}

PlannedJob::PlannedJob(JobKind kind, const Context& context, Caller caller, RequestPlan plan,
                       Reservation host)
    : Job(kind, std::move(caller), plan.Accesses()),
      context_(context),
      plan_(std::move(plan)),
      host_(std::move(host)) {}

Status PlannedJob::Acquire() {
  for (const SharedValue& shared : plan_.shared) {
    if (!shared.region->withdrawn) continue;
    return NotFound("region ", Quote(shared.region->info().name), " was unregistered");
  }
  FindPackedWeights();
  Status status = Allocate();
  if (!status.ok()) {
    scratch_ = {};
    packed_.clear();
    for (const std::shared_ptr<Tensor>& tensor : plan_.new_tensors) tensor->set_memory({});
  }
  return status;
}

// Only now is it this job's turn, so only now are the tensors' versions settled.
void PlannedJob::FindPackedWeights() {
  packed_of_step_.assign(plan_.steps.size(), kAbsent);
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    const StepPlan& step = plan_.steps[i];
    const std::optional<Packing>& packing = step.planned->plan.packing;
    if (!packing || step.packed_offset) continue;
    PackedKey key = KeyOf(plan_, step, *packing);
    const auto known = std::ranges::find(packed_, key, &Packed::key);
    packed_of_step_[i] = static_cast<int>(known - packed_.begin());
    if (known != packed_.end()) continue;
    std::shared_ptr<Buffer> found = context_.memory.packed().Find(key);
    const bool cached = found != nullptr;
    packed_.push_back({std::move(key), std::move(found), cached, cached});
  }
}

Status PlannedJob::Allocate() {
  int64_t total = BlockBytes(plan_.scratch_bytes);
  for (const auto& tensor : plan_.new_tensors) total += BlockBytes(tensor->spec().bytes());
  for (const Packed& packed : packed_) total += packed.cached ? 0 : BlockBytes(packed.key.bytes);

  MemoryManager& memory = context_.memory;
  KS_ASSIGN_OR_RETURN(Reservation reserved, memory.ReserveDevice(total));
  KS_ASSIGN_OR_RETURN(scratch_, memory.AllocateDevice(reserved, plan_.scratch_bytes));
  for (const auto& tensor : plan_.new_tensors) {
    KS_ASSIGN_OR_RETURN(Buffer buffer, memory.AllocateDevice(reserved, tensor->spec().bytes()));
    tensor->set_memory(std::move(buffer));
  }
  for (Packed& packed : packed_) {
    if (packed.cached) continue;
    KS_ASSIGN_OR_RETURN(Buffer buffer, memory.AllocateDevice(reserved, packed.key.bytes));
    packed.buffer = std::make_shared<Buffer>(std::move(buffer));
  }
  return {};
}

Status PlannedJob::PrepareInputs(StreamWorker& worker) {
  // With their padding the inline inputs are one run of bytes, so small ones share one copy.
  static constexpr std::array<std::byte, kAlignment> kPadding = {};
  std::vector<BytePiece> pieces;
  for (const RequestPlan::Upload& upload : plan_.uploads) {
    const int64_t bytes = plan_.values[upload.value].bytes;
    pieces.insert(pieces.end(), upload.bytes.pieces.begin(), upload.bytes.pieces.end());
    pieces.emplace_back(kPadding.data(), RoundUp(bytes, kAlignment) - bytes);
  }
  KS_RETURN_IF_ERROR(worker.Upload(scratch(), pieces));
  for (const SharedValue& shared : plan_.shared) {
    const Value& value = plan_.values[shared.value];
    if (shared.is_output || value.in_region != nullptr) continue;
    KS_RETURN_IF_ERROR(
        shared.region->CopyIn(worker, value.address(scratch()), shared.offset, value.bytes));
  }
  for (const auto& [value, input] : plan_.fills) {
    KS_RETURN_IF_ERROR(worker.stream().FillRandom(plan_.values[value].address(scratch()),
                                                  input.spec.dtype, input.spec.elements(),
                                                  input.fill));
  }
  return {};
}

Status PlannedJob::PackWeights(size_t step, const PlannedKernel& planned, const LaunchArgs& args) {
  const int index = packed_of_step_[step];
  if (index != kAbsent && std::exchange(packed_[index].filled, true)) return {};
  return planned.plan.packing ? planned.plan.packing->pack(args) : Status();
}

LaunchArgs PlannedJob::Arguments(StreamWorker& worker, size_t step, ErrorWord& error,
                                 std::byte* reply) const {
  LaunchArgs args = plan_.Arguments(plan_.steps[step], scratch(), reply);
  args.stream = &worker.stream();
  args.error = &error;
  if (packed_of_step_[step] != kAbsent) args.packed = packed_[packed_of_step_[step]].buffer->data();
  return args;
}

void PlannedJob::CachePackedWeights() {
  for (const Packed& packed : packed_) {
    if (!packed.cached) context_.memory.packed().Insert(packed.key, packed.buffer);
  }
}

}  // namespace kernelserve::engine
