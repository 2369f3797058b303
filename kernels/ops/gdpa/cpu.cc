#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/ops/gdpa/op.h"

namespace kernelserve::gdpa {
namespace {

const bool kCpuRegistered = attention::tile_loop::RegisterCpuKernel("gdpa", VariantOf);

}  // namespace
}  // namespace kernelserve::gdpa
