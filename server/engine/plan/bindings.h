// One call's own inputs and outputs: all that differs between two calls of one plan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/engine/common/context.h"
#include "server/engine/plan/request.h"

namespace kernelserve::engine {

// At most one of `bytes`, `fill`, `tensor`, `region` and `address` is set. An inline output has
// none.
struct Binding {
  TensorSpec spec;
  std::optional<HostBytes> bytes = std::nullopt;
  std::optional<RandomFill> fill = std::nullopt;
  std::shared_ptr<Tensor> tensor = nullptr;
  std::shared_ptr<const Region> region = nullptr;
  uint64_t offset = 0;                          // In the region.
  std::optional<uint64_t> room = std::nullopt;  // There. The spec's size when absent.
  std::byte* address = nullptr;                 // Device memory that a Launcher's caller owns.

  // A kernel can be given it where it lies, at device_address().
  bool is_addressable() const;
  std::byte* device_address() const;
  // INVALID_ARGUMENT unless it fits in its room, and that in its region.
  Status CheckRange() const;
  // Enqueues or gathers a copy of the first bytes of its tensor, or of its part of a region.
  Status CopyIn(StreamWorker& worker, std::byte* to, int64_t first_bytes) const;
};

struct Bindings {
  // In the order of the plan's.
  std::vector<Binding> inputs;
  std::vector<Binding> outputs;
  // They get their memory when the job starts.
  std::vector<std::shared_ptr<Tensor>> new_tensors;

  // A shared output may not overlap another shared tensor.
  Status CheckNoOverlap() const;
};

// For an input that comes from outside the steps.
Result<Binding> BindInput(const Context& context, const Caller& caller, const Input& input,
                          std::span<const HostBytes> payloads);
// Finds the region of a shared output. The spec is left for the plan to give.
Result<Binding> BindOutput(const Context& context, const Caller& caller,
                           const OutputRequest& output);

}  // namespace kernelserve::engine
