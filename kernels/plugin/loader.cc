#include "kernels/plugin/loader.h"

#include <dlfcn.h>

#include "kernels/core/registry.h"
#include "kernels/plugin/adapters.h"

namespace kernelserve {
namespace {

using plugin::ReadStructs;

Result<KsPlugin> Open(const std::string& path) {
  // Without a slash, the loader would search the system's folders in place of the current one.
  const std::string file = path.find('/') == std::string::npos ? "./" + path : path;
  // Never closed: the registry keeps pointers into it.
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this error per thread.
  if (library == nullptr) return InvalidArgument(dlerror());
  const auto entry =
      reinterpret_cast<decltype(&KernelservePlugin)>(dlsym(library, "KernelservePlugin"));
  if (entry == nullptr) return InvalidArgument("it does not define KernelservePlugin");
  const KsPlugin* declared = entry();
  if (declared == nullptr) return InvalidArgument("its KernelservePlugin returned null");
  if (declared->version != KS_PLUGIN_VERSION) {
    return InvalidArgument("it is built for version ", declared->version,
                           " of the plug-in interface, and this kernelserve has version ",
                           KS_PLUGIN_VERSION,
                           "; rebuild it against this one's kernelserve/plugin.h");
  }
  KS_ASSIGN_OR_RETURN(const auto copies, ReadStructs("KsPlugin", declared, 1));
  return copies[0];
}

Status AddOps(const KsPlugin& declared, Registry& registry) {
  KS_ASSIGN_OR_RETURN(const auto ops, ReadStructs("KsOp", declared.ops, declared.op_count));
  for (const KsOp& op : ops) {
    KS_ASSIGN_OR_RETURN(OpDef def, plugin::AdaptOp(op));
    KS_RETURN_IF_ERROR(registry.AddOp(std::move(def)));
  }
  return {};
}

Status AddKernels(const KsPlugin& declared, Registry& registry) {
  KS_ASSIGN_OR_RETURN(const auto kernels,
                      ReadStructs("KsKernel", declared.kernels, declared.kernel_count));
  for (const KsKernel& kernel : kernels) {
    KS_ASSIGN_OR_RETURN(Kernel adapted, plugin::AdaptKernel(kernel));
    KS_RETURN_IF_ERROR(
        registry.FindOp(adapted.op).status().WithContext("kernel " + Quote(adapted.name)));
    KS_RETURN_IF_ERROR(registry.AddKernel(std::move(adapted)));
  }
  return {};
}

Status Load(const std::string& path, const PluginHook& also) {
  KS_ASSIGN_OR_RETURN(const KsPlugin declared, Open(path));
  KS_RETURN_IF_ERROR(AddOps(declared, Registry::Global()));
  KS_RETURN_IF_ERROR(AddKernels(declared, Registry::Global()));
  return also ? also(declared) : Status();
}

}  // namespace

Status LoadPlugins(std::span<const std::string> paths, const PluginHook& also) {
  for (const std::string& path : paths) {
    const Status loaded = Load(path, also);
    if (!loaded.ok()) return InvalidArgument("plug-in ", Quote(path), ": ", loaded.message());
  }
  return {};
}

}  // namespace kernelserve
