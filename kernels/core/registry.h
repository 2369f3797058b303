// The operators and kernels that a process knows, and the choice among them.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/core/op.h"

namespace kernelserve {

struct PlannedKernel {
  const Kernel* kernel = nullptr;
  Plan plan;
};

// Thread-safe, since a local client may load a plug-in while another plans. Entries never move.
class Registry {
 public:
  // The one that RegisterOp and RegisterKernel fill.
  static Registry& Global();

  // ALREADY_EXISTS for a name that is taken.
  Status AddOp(OpDef op);
  Status AddKernel(Kernel kernel);
  // From now on no device has this kernel. Its name stays taken.
  void LeaveOut(std::string kernel);

  // INVALID_ARGUMENT, listing the operators, for an unknown name.
  Result<const OpDef*> FindOp(std::string_view name) const;
  // By name.
  std::vector<const OpDef*> Ops() const;
  // Those that run on the device, by falling priority.
  std::vector<const Kernel*> Kernels(std::string_view op, const DeviceInfo& device) const;

  // Plans with the best kernel that takes the problem, or with `wanted` if that is not empty:
  // "gemm.sm90" or just "sm90", and "sm90:CONFIG" for one of its configurations. Only the
  // device's own kernels count. Errors give each kernel's reason for declining.
  Result<PlannedKernel> Select(const Problem& problem, const DeviceInfo& device,
                               std::string_view wanted = {},
                               int64_t workspace_limit = PlanOptions().workspace_limit) const;

 private:
  std::map<std::string, OpDef, std::less<>> ops_;
  std::deque<Kernel> kernels_;
  std::set<std::string> left_out_;
};

// Kernel::plan, but a problem with nothing to compute gets a plan that does nothing.
Result<Plan> PlanKernel(const Kernel& kernel, const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options = {});

// For a constant at namespace scope, so that an operator's folder is all there is to add:
//   const bool kRegistered = RegisterKernel({.op = "add", ...});
// A duplicate name is a bug in the build, and aborts.
bool RegisterOp(OpDef op) noexcept;
bool RegisterKernel(Kernel kernel) noexcept;

}  // namespace kernelserve
