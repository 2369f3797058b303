#include "kernels/core/registry.h"
#include "kernels/lib/gpu/binary.cuh"

namespace kernelserve::add {
namespace {

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};

const bool kRegistered = RegisterKernel({
    .op = "add",
    .name = "add.portable",
    .doc = "16-byte loads and stores wherever the innermost size allows, for any GPU.",
    .backend = gpu::kBackend,
    .configs = gpu::BinaryConfigs(),
    .plan = gpu::PlanBinary<Plus>,
});

}  // namespace
}  // namespace kernelserve::add
