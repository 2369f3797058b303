#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/ops/attention_backward/op.h"

namespace kernelserve::attention_backward {
namespace {

const bool kCpuRegistered =
    attention::tile_loop::RegisterCpuKernel("attention_backward", VariantOf);

}  // namespace
}  // namespace kernelserve::attention_backward
