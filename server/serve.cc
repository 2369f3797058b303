#include "server/serve.h"

#include "kernels/backends/open_device.h"

namespace kernelserve {

Status Serve(const ServeOptions& options) {
  KS_RETURN_IF_ERROR(OpenDevice(options.device).status());
  return Unimplemented("this build has no service");
}

}  // namespace kernelserve
