#include "kernels/core/registry.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <shared_mutex>

#include "kernels/core/names.h"

namespace kernelserve {
namespace {

// For the entries of every registry, so that one can still be moved. Writers are rare.
std::shared_mutex& EntriesMutex() {
  static auto* const mutex = new std::shared_mutex;
  return *mutex;
}

bool HasNothingToDo(const Problem& problem) {
  const OpDef& op = *problem.op;
  return !op.describe_error && std::ranges::none_of(op.inputs, &InputDef::in_place) &&
         std::ranges::all_of(problem.outputs,
                             [](const auto& spec) { return !spec || spec->elements() == 0; });
}

Result<PlannedKernel> SelectNamed(const std::vector<const Kernel*>& kernels, const Problem& problem,
                                  const DeviceInfo& device, std::string_view wanted,
                                  PlanOptions options) {
  const std::string& op = problem.op->name;
  const size_t colon = wanted.find(':');
  const std::string name(wanted.substr(0, colon));
  const auto found = std::ranges::find_if(kernels, [&](const Kernel* kernel) {
    return kernel->name == name || kernel->name == op + "." + name;
  });
  if (found == kernels.end()) {
    return InvalidArgument(op, ": no kernel ", Quote(name), " runs on ", device.id,
                           "; its kernels there are: ", JoinNames(kernels, &Kernel::name));
  }
  const Kernel& kernel = **found;
  if (colon != std::string_view::npos) {
    options.config = wanted.substr(colon + 1);
    if (std::ranges::find(kernel.configs, options.config) == kernel.configs.end()) {
      return InvalidArgument(op, ": kernel ", kernel.name, " has no configuration ",
                             Quote(options.config), "; it has: ", JoinNames(kernel.configs));
    }
  }
  Result<Plan> plan = PlanKernel(kernel, problem, device, options);
  if (plan.ok()) return PlannedKernel{&kernel, *std::move(plan)};
  if (plan.status().code() != StatusCode::kUnimplemented) return plan.status().WithContext(op);
  return InvalidArgument(op, ": kernel ", kernel.name,
                         " declines this problem: ", plan.status().message())
      .WithReason(ErrorReason::kKernelDeclined);
}

Result<PlannedKernel> SelectBest(std::vector<const Kernel*> kernels, const Problem& problem,
                                 const DeviceInfo& device, const PlanOptions& options) {
  const std::string& op = problem.op->name;
  const auto priority = [&](const Kernel* kernel) { return kernel->PriorityOn(problem, device); };
  std::ranges::stable_sort(kernels, std::greater(), priority);
  std::string reasons;
  std::optional<PlannedKernel> leanest;
  for (const Kernel* kernel : kernels) {
    // Being short of memory is no reason to run a kernel that has never run.
    if (leanest && priority(kernel) <= kUntriedPriority) continue;
    Result<Plan> plan = PlanKernel(*kernel, problem, device, options);
    if (!plan.ok()) {
      if (plan.status().code() != StatusCode::kUnimplemented) return plan.status().WithContext(op);
      reasons += StrCat("; ", kernel->name, ": ", plan.status().message());
    } else if (plan->workspace_bytes <= options.workspace_limit) {
      return PlannedKernel{kernel, *std::move(plan)};
    } else if (!leanest || plan->workspace_bytes < leanest->plan.workspace_bytes) {
      leanest = PlannedKernel{kernel, *std::move(plan)};
    }
  }
  // Nothing fits: the caller knows its budget, and can say how much is missing.
  if (leanest) return *std::move(leanest);
  return Unimplemented(op, ": no kernel on ", device.id, " takes this problem", reasons);
}

bool AbortOnError(const Status& status) {
  if (status.ok()) return true;
  std::cerr << "kernelserve: " << status << '\n';
  std::abort();
}

}  // namespace

Registry& Registry::Global() {
  // Never destroyed: it holds functions of libraries that may be gone by then.
  static auto* const registry = new Registry;
  return *registry;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the check misses the move in try_emplace.
Status Registry::AddOp(OpDef op) {
  if (op.inputs.size() > kMaxInputs || op.outputs.size() > kMaxOutputs) {
    return InvalidArgument("operator ", Quote(op.name), " has more than ", kMaxInputs,
                           " inputs or ", kMaxOutputs, " outputs");
  }
  const std::string name = op.name;
  const std::lock_guard lock(EntriesMutex());
  if (ops_.try_emplace(name, std::move(op)).second) return {};
  return AlreadyExists("operator ", Quote(name), " is already registered");
}

Status Registry::AddKernel(Kernel kernel) {
  const std::lock_guard lock(EntriesMutex());
  if (std::ranges::any_of(kernels_, [&](const Kernel& other) {
        return other.name == kernel.name && other.backend == kernel.backend;
      })) {
    return AlreadyExists("kernel ", Quote(kernel.name), " is already registered");
  }
  kernels_.push_back(std::move(kernel));
  return {};
}

void Registry::LeaveOut(std::string kernel) {
  const std::lock_guard lock(EntriesMutex());
  left_out_.insert(std::move(kernel));
}

Result<const OpDef*> Registry::FindOp(std::string_view name) const {
  {
    const std::shared_lock lock(EntriesMutex());
    if (const auto found = ops_.find(name); found != ops_.end()) return &found->second;
  }
  return InvalidArgument("unknown operator ", Quote(name),
                         "; the operators are: ", JoinNames(Ops(), &OpDef::name));
}

std::vector<const OpDef*> Registry::Ops() const {
  const std::shared_lock lock(EntriesMutex());
  std::vector<const OpDef*> ops;
  ops.reserve(ops_.size());
  for (const auto& [name, op] : ops_) ops.push_back(&op);
  return ops;
}

std::vector<const Kernel*> Registry::Kernels(std::string_view op, const DeviceInfo& device) const {
  const std::shared_lock lock(EntriesMutex());
  std::vector<const Kernel*> found;
  for (const Kernel& kernel : kernels_) {
    if (kernel.op == op && kernel.RunsOn(device) && !left_out_.contains(kernel.name))
      found.push_back(&kernel);
  }
  std::ranges::stable_sort(found, std::greater(), &Kernel::priority);
  return found;
}

Result<PlannedKernel> Registry::Select(const Problem& problem, const DeviceInfo& device,
                                       std::string_view wanted, int64_t workspace_limit) const {
  const PlanOptions options = {.config = {}, .workspace_limit = workspace_limit};
  std::vector<const Kernel*> kernels = Kernels(problem.op->name, device);
  return wanted.empty() ? SelectBest(std::move(kernels), problem, device, options)
                        : SelectNamed(kernels, problem, device, wanted, options);
}

Result<Plan> PlanKernel(const Kernel& kernel, const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) {
  if (HasNothingToDo(problem)) return Plan{.launch = [](const LaunchArgs&) { return Status(); }};
  return kernel.plan(problem, device, options);
}

bool RegisterOp(OpDef op) noexcept { return AbortOnError(Registry::Global().AddOp(std::move(op))); }

bool RegisterKernel(Kernel kernel) noexcept {
  return AbortOnError(Registry::Global().AddKernel(std::move(kernel)));
}

}  // namespace kernelserve
