// One implementation of an operator on one back end.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "kernels/core/arith.h"
#include "kernels/core/device.h"
#include "kernels/core/error_word.h"
#include "kernels/core/op.h"

namespace kernelserve {

// The data of one launch, in schema order, null where absent. Outputs, workspace and packed
// weights start with arbitrary bytes, and overlap nothing.
struct LaunchArgs {
  Stream* stream = nullptr;
  std::array<void*, kMaxInputs> inputs = {};
  std::array<void*, kMaxOutputs> outputs = {};
  void* workspace = nullptr;
  void* packed = nullptr;
  ErrorWord* error = nullptr;
  EarlierErrors earlier = {};  // For a plan that sets `skips_after_error`.
  // Bit i is set if no launch that may still be running writes input i, as with a model's weights.
  // A kernel may then read that input before its PdlWait.
  uint32_t constant_inputs = 0;

  bool is_constant(int input) const { return (constant_inputs >> input & 1U) != 0; }

  template <typename T>
  T* workspace_at(int64_t offset) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + offset);
  }
};

// Only enqueues on args.stream: no device allocation, no synchronisation. May be called many
// times, and from several threads at once. It must not refer to the Problem it was planned from.
using LaunchFn = std::function<Status(const LaunchArgs&)>;

// Weights rearranged ahead of the launch. The caller runs `pack` to fill args.packed, and may
// reuse the result while the kernel, the key and the contents of those inputs stay the same.
struct Packing {
  std::vector<int> inputs;  // The only inputs that `pack` reads; absent ones may be listed.
  std::string key;          // Whatever else the packed bytes depend on.
  int64_t bytes = 0;
  LaunchFn pack;  // May not use the workspace.
};

struct Plan {
  std::string config = {};  // The variant chosen, for kernels that have several.
  int64_t workspace_bytes = 0;
  double estimated_seconds = 0;  // For admission: right to a factor of a few, erring long.
  LaunchFn launch;
  std::optional<Packing> packing = std::nullopt;
  // It changes nothing in place if LaunchArgs::earlier holds an error. Before any other plan that
  // changes an input, the host has to wait for the earlier steps.
  bool skips_after_error = false;
  // It reads the inputs in Problem::strides where they lie. Otherwise they must be copied.
  bool follows_strides = false;
};

struct PlanOptions {
  std::string config;  // One of Kernel::configs, or empty for the kernel's own choice.
  // A kernel that can work in slices stays within this. Others ask for what they need, and the
  // caller refuses them.
  int64_t workspace_limit = std::numeric_limits<int64_t>::max();
};

// Kernel::priority. The highest that accepts a problem runs it.
// For a kernel that has never run on its hardware, and so should run only when asked for by name.
inline constexpr int kUntriedPriority = -10;
inline constexpr int kPortablePriority = 0;
inline constexpr int kVendorPriority = 10;
inline constexpr int kTunedPriority = 20;

struct Kernel {
  std::string op;
  std::string name;  // "<op>.<family>", as in "gemm.sm90".
  std::string doc;
  Backend backend = Backend::kCpu;
  std::string arch = {};  // The one architecture that it needs; empty for any.
  int priority = kPortablePriority;
  std::vector<std::string> configs = {};

  // Returns Decline(...) for a problem that it does not take. It is not called for a problem
  // whose outputs are all empty, unless the operator checks values or changes an input.
  std::function<Result<Plan>(const Problem&, const DeviceInfo&, const PlanOptions&)> plan;

  // Replaces `priority`, for a kernel that is the best choice on some problems only.
  std::function<int(const Problem&, const DeviceInfo&)> priority_for = nullptr;

  int PriorityOn(const Problem& problem, const DeviceInfo& device) const {
    return priority_for ? priority_for(problem, device) : priority;
  }

  bool RunsOn(const DeviceInfo& device) const {
    return backend == device.backend && (arch.empty() || arch == device.arch);
  }
};

// Decline("it needs f16 or bf16 input").
inline constexpr ErrorMaker<StatusCode::kUnimplemented> Decline;

// The time of a kernel that reaches `flops_share` of the device's f32 peak (above 1 on matrix
// units) and half of its bandwidth.
inline double EstimateSeconds(const Cost& cost, const DeviceInfo& device, double flops_share) {
  return std::max(cost.flops / (flops_share * device.f32_flops_per_second),
                  cost.bytes / (0.5 * device.bytes_per_second));
}

// Carves aligned pieces out of one buffer, at planning time.
class BufferLayout {
 public:
  // Returns the new piece's offset.
  int64_t Add(int64_t piece_bytes) {
    const int64_t offset = bytes_;
    bytes_ += RoundUp(piece_bytes, kAlignment);
    return offset;
  }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

}  // namespace kernelserve
