// The planning of tensors that lie in shared regions.
#include <algorithm>
#include <tuple>

#include "server/engine/plan/plan.h"

namespace kernelserve::engine {
namespace {

// A slow link, so that the estimate errs long.
constexpr double kHostBytesPerSecond = 2e9;

}  // namespace

Status CheckNoOverlap(const RequestPlan& plan) {
  struct Span {
    std::string_view object;
    ByteRange range;
    const SharedValue* shared;
  };
  std::vector<Span> spans;
  for (const SharedValue& shared : plan.shared) {
    const int64_t begin = shared.region->info().offset + shared.offset;
    const int64_t bytes = plan.values[shared.value].bytes;
    if (bytes > 0) spans.push_back({shared.region->object(), {begin, begin + bytes}, &shared});
  }
  std::ranges::sort(spans, {},
                    [](const Span& span) { return std::tie(span.object, span.range.begin); });
  int64_t any_end = 0;
  int64_t output_end = 0;
  for (size_t i = 0; i < spans.size(); ++i) {
    const auto& [object, range, shared] = spans[i];
    if (i > 0 && object != spans[i - 1].object) any_end = output_end = 0;
    if (range.begin < (shared->is_output ? any_end : output_end)) {
      return InvalidArgument("an output overlaps another shared input or output, at offset ",
                             shared->offset, " of region ", Quote(shared->region->info().name));
    }
    any_end = std::max(any_end, range.end);
    if (shared->is_output) output_end = std::max(output_end, range.end);
  }
  return {};
}

void PlaceShared(const DeviceInfo& device, RequestPlan& plan) {
  const auto first_fallible =
      std::ranges::find_if(plan.steps, &StepPlan::checks_values) - plan.steps.begin();
  for (const SharedValue& shared : plan.shared) {
    Value& value = plan.values[shared.value];
    std::byte* const start = shared.region->device_address();
    // An index could change between a kernel's check of it and its use. And after a bad index,
    // kernels may compute on unwritten memory, which holds other clients' bytes.
    const bool is_safe =
        !IsIndex(shared.dtype) && (!shared.is_output || shared.step < first_fallible);
    if (start != nullptr && is_safe &&
        reinterpret_cast<uintptr_t>(start + shared.offset) % kAlignment == 0) {
      value.in_region = start + shared.offset;
      continue;
    }
    if (shared.is_output) value.last_step = static_cast<int>(plan.steps.size());
    plan.estimated_seconds +=
        static_cast<double>(value.bytes) /
        (start != nullptr ? device.bytes_per_second / 4 : kHostBytesPerSecond);
  }
}

}  // namespace kernelserve::engine
