#include "server/engine/schedule/nvtx_range.h"

#ifdef KS_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace kernelserve::engine {

#ifdef KS_NVTX
namespace {

// Null without a profiler.
nvtxDomainHandle_t NvtxDomain() {
  static auto* const domain = nvtxDomainCreateA("kernelserve");
  return domain;
}

}  // namespace

NvtxRange::NvtxRange(const Job& job) {
  if (NvtxDomain() == nullptr) return;
  const std::string name = job.Describe();
  const nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                       .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                       .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                       .message = {.ascii = name.c_str()}};
  nvtxDomainRangePushEx(NvtxDomain(), &range);
}

NvtxRange::~NvtxRange() {
  if (NvtxDomain() != nullptr) nvtxDomainRangePop(NvtxDomain());
}
#else
NvtxRange::NvtxRange(const Job& /*job*/) {}
NvtxRange::~NvtxRange() = default;
#endif

}  // namespace kernelserve::engine
