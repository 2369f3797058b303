#include "server/engine/plan/bindings.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "server/engine/schedule/stream_worker.h"

namespace kernelserve::engine {
namespace {

Result<Binding> BindRange(const Context& context, const Caller& caller, const RegionRange& range) {
  KS_RETURN_IF_ERROR(caller.CheckMayShare());
  Binding binding = {.offset = range.offset, .room = range.bytes};
  KS_ASSIGN_OR_RETURN(binding.region, context.store.FindRegion(*caller.session, range.region));
  return binding;
}

Result<Binding> BindInline(const InlineInput& input, std::span<const HostBytes> payloads) {
  KS_RETURN_IF_ERROR(input.spec.Validate());
  if (input.payload >= payloads.size()) {
    return InvalidArgument("it names payload ", input.payload, ", but the request has ",
                           payloads.size(), " payloads");
  }
  const HostBytes& payload = payloads[input.payload];
  if (payload.size() != input.spec.bytes()) {
    return InvalidArgument(input.spec, " takes ", input.spec.bytes(), " bytes, but payload ",
                           input.payload, " has ", payload.size());
  }
  return Binding{input.spec, payload};
}

}  // namespace

bool Binding::is_addressable() const {
  if (!region) return tensor != nullptr || address != nullptr;
  const auto start = reinterpret_cast<uintptr_t>(region->device_address());
  return start != 0 && (start + offset) % kAlignment == 0;
}

std::byte* Binding::device_address() const {
  if (region) return region->device_address() + offset;
  return tensor ? tensor->data() : address;
}

Status Binding::CheckRange() const {
  if (!region) return {};
  const auto size = static_cast<uint64_t>(region->info().bytes);
  const uint64_t bytes = room.value_or(spec.bytes());
  if (offset > size || bytes > size - offset) {
    return InvalidArgument(bytes, " bytes for ", spec, " at offset ", offset,
                           " pass the end of region ", Quote(region->info().name), ", which has ",
                           size);
  }
  if (std::cmp_less_equal(spec.bytes(), bytes)) return {};
  return InvalidArgument(spec, " takes ", spec.bytes(), " bytes, but its range has ", bytes);
}

Status Binding::CopyIn(StreamWorker& worker, std::byte* to, int64_t first_bytes) const {
  if (tensor) return worker.Gather({to, tensor->data(), first_bytes});
  return region->CopyIn(worker, to, static_cast<int64_t>(offset), first_bytes);
}

Status Bindings::CheckNoOverlap() const {
  struct Span {
    std::string_view object;
    ByteRange range;
    const Binding* binding;
    bool is_output;
  };
  std::vector<Span> spans;
  for (const bool is_output : {false, true}) {
    for (const Binding& binding : is_output ? outputs : inputs) {
      if (!binding.region || binding.spec.bytes() == 0) continue;
      const int64_t begin = binding.region->info().offset + static_cast<int64_t>(binding.offset);
      spans.push_back(
          {binding.region->object(), {begin, begin + binding.spec.bytes()}, &binding, is_output});
    }
  }
  std::ranges::sort(spans, {},
                    [](const Span& span) { return std::tie(span.object, span.range.begin); });
  int64_t any_end = 0;
  int64_t output_end = 0;
  for (size_t i = 0; i < spans.size(); ++i) {
    const auto& [object, range, binding, is_output] = spans[i];
    if (i > 0 && object != spans[i - 1].object) any_end = output_end = 0;
    if (range.begin < (is_output ? any_end : output_end)) {
      return InvalidArgument("an output overlaps another shared input or output, at offset ",
                             binding->offset, " of region ", Quote(binding->region->info().name));
    }
    any_end = std::max(any_end, range.end);
    if (is_output) output_end = std::max(output_end, range.end);
  }
  return {};
}

Result<Binding> BindInput(const Context& context, const Caller& caller, const Input& input,
                          std::span<const HostBytes> payloads) {
  if (const auto* given = std::get_if<InlineInput>(&input)) return BindInline(*given, payloads);
  if (const auto* resident = std::get_if<ResidentInput>(&input)) {
    KS_ASSIGN_OR_RETURN(const std::shared_ptr<Tensor> tensor,
                        context.store.FindSealed(*caller.session, resident->handle));
    return Binding{.spec = tensor->spec(), .tensor = tensor};
  }
  if (const auto* shared = std::get_if<SharedTensor>(&input)) {
    KS_RETURN_IF_ERROR(shared->spec.Validate());
    KS_ASSIGN_OR_RETURN(Binding binding,
                        BindRange(context, caller, {shared->region, shared->offset}));
    binding.spec = shared->spec;
    KS_RETURN_IF_ERROR(binding.CheckRange());
    return binding;
  }
  if (const auto* random = std::get_if<RandomInput>(&input)) {
    KS_RETURN_IF_ERROR(random->spec.Validate());
    return Binding{.spec = random->spec, .fill = random->fill};
  }
  return InvalidArgument(std::holds_alternative<ProgramInput>(input)
                             ? "only a stored program's step can have a program_input"
                             : "only a step can have a from_step");
}

Result<Binding> BindOutput(const Context& context, const Caller& caller,
                           const OutputRequest& output) {
  if (output.delivery != Delivery::kShared) return Binding();
  return BindRange(context, caller, output.range);
}

}  // namespace kernelserve::engine
