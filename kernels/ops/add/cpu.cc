#include <functional>

#include "kernels/backends/cpu/binary.h"
#include "kernels/core/registry.h"

namespace kernelserve::add {
namespace {

const bool kRegistered = RegisterKernel({
    .op = "add",
    .name = "add.cpu",
    .doc = "Threaded, in f32.",
    .plan = PlanBinaryOnCpu<std::plus<float>>,
});

}  // namespace
}  // namespace kernelserve::add
