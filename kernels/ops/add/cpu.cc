#include <functional>

#include "kernels/core/registry.h"
#include "kernels/lib/cpu/binary.h"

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
