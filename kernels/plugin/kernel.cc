// A plug-in's kernel: its plans and its launches.
#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/plugin/adapters.h"

namespace kernelserve::plugin {
namespace {

static_assert(sizeof(KsErrorWord) == sizeof(ErrorWord) &&
              offsetof(KsErrorWord, position) == offsetof(ErrorWord, position) &&
              offsetof(KsErrorWord, value) == offsetof(ErrorWord, value));
static_assert(KS_PRIORITY_FALLBACK == kUntriedPriority &&
              KS_PRIORITY_PORTABLE == kPortablePriority && KS_PRIORITY_PREFERRED > kTunedPriority);

// Of the device's f32 peak, for a kernel that gives no estimate of its own. A plain loop is this
// slow.
constexpr double kAssumedFlopsShare = 0.02;

KsDevice ToC(const DeviceInfo& device) {
  return {sizeof(KsDevice), device.id.c_str(), device.arch.c_str(), device.processors,
          device.shared_memory_bytes};
}

void ParallelTasks(int64_t tasks, void (*body)(const void*, int64_t), const void* context) {
  ParallelFor(tasks, [=](int64_t task, int /*worker*/) { body(context, task); });
}

// What a plan's launches need, once the caller's Problem is gone.
struct Planned {
  Status Launch(const LaunchArgs& args) const {
    CallView call(problem, kernel.user_data);
    call.SetData(args.inputs, args.outputs);
    const KsDevice where = ToC(device);
    KsLaunch launch = {.struct_size = sizeof(KsLaunch),
                       .device = &where,
                       .config = config,
                       .workspace = args.workspace,
                       .error = reinterpret_cast<KsErrorWord*>(args.error)};
    if (kernel.backend == KS_BACKEND_CPU) {
      launch.parallel_for = ParallelTasks;
      kernel.compute(call.get(), &launch);
      return {};
    }
    launch.stream = args.stream->native();
    if (kernel.enqueue(call.get(), &launch) != KS_OK) return Internal(call.message());
    return args.stream->on_launch ? args.stream->on_launch(family) : Status();
  }

  KsKernel kernel;
  std::string family;
  Problem problem;
  DeviceInfo device;
  int32_t config = 0;
};

LaunchFn MakeLaunch(Planned made) {
  const auto planned = std::make_shared<const Planned>(std::move(made));
  if (planned->kernel.backend != KS_BACKEND_CPU) {
    return [planned](const LaunchArgs& args) { return planned->Launch(args); };
  }
  return OnCpuStream([planned](const LaunchArgs& args) { std::ignore = planned->Launch(args); });
}

struct Planner {
  Result<Plan> operator()(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) const {
    const KsDevice where = ToC(device);
    const auto named = std::ranges::find(configs, options.config);
    const int32_t wanted =
        named == configs.end() ? -1 : static_cast<int32_t>(named - configs.begin());
    KsPlan plan = {.struct_size = sizeof(KsPlan),
                   .device = &where,
                   .workspace_limit = options.workspace_limit,
                   .config = wanted,
                   .estimated_seconds = EstimateSeconds(problem.cost, device, kAssumedFlopsShare)};
    CallView call(problem, kernel.user_data);
    if (kernel.plan != nullptr && kernel.plan(call.get(), &plan) != KS_OK) {
      return Decline(call.message());
    }
    const int32_t config = wanted >= 0 ? wanted : std::max(plan.config, 0);
    if ((config > 0 && config >= std::ssize(configs)) || plan.workspace_bytes < 0 ||
        plan.workspace_bytes > kMaxElements || !(plan.estimated_seconds >= 0)) {
      return Internal("the plug-in's kernel ", family, " planned configuration ", config, ", ",
                      plan.workspace_bytes, " bytes of workspace and ", plan.estimated_seconds,
                      " s");
    }
    return Plan{.config = configs.empty() ? "" : configs[config],
                .workspace_bytes = plan.workspace_bytes,
                .estimated_seconds = plan.estimated_seconds,
                .launch = MakeLaunch({kernel, family, problem, device, config})};
  }

  KsKernel kernel;
  std::string family;
  std::vector<std::string> configs;
};

Result<Backend> CheckParts(const KsKernel& kernel, const std::vector<std::string>& configs) {
  for (const std::string& config : configs) {
    KS_RETURN_IF_ERROR(Name("a configuration", config.c_str(), ".-").status());
    if (std::ranges::count(configs, config) > 1) {
      return InvalidArgument("it has the configuration ", Quote(config), " twice");
    }
  }
  if (kernel.backend == KS_BACKEND_CPU) {
    if (kernel.compute == nullptr) return InvalidArgument("a CPU kernel needs `compute`");
    return Backend::kCpu;
  }
  if (kernel.backend != KS_BACKEND_CUDA && kernel.backend != KS_BACKEND_HIP) {
    return InvalidArgument("its back end is ", kernel.backend, "; expected one of KS_BACKEND_*");
  }
  if (kernel.enqueue == nullptr) return InvalidArgument("a GPU kernel needs `enqueue`");
  return kernel.backend == KS_BACKEND_CUDA ? Backend::kCuda : Backend::kHip;
}

}  // namespace

Result<Kernel> AdaptKernel(const KsKernel& kernel) {
  KS_ASSIGN_OR_RETURN(const std::string family, Name("a kernel's family", kernel.family));
  const std::string name = StrCat(Text(kernel.op), ".", family);
  const std::vector<std::string> configs = Words(kernel.configs);
  const Result<Backend> backend = CheckParts(kernel, configs);
  KS_RETURN_IF_ERROR(backend.status().WithContext("kernel " + Quote(name)));
  return Kernel{.op = Text(kernel.op),
                .name = name,
                .doc = Text(kernel.doc),
                .backend = *backend,
                .arch = Text(kernel.arch),
                .priority = kernel.priority,
                .configs = configs,
                .plan = Planner{kernel, family, configs}};
}

}  // namespace kernelserve::plugin
