#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/ops/attention_backward/op.h"

namespace kernelserve::attention_backward {
namespace {

const bool kPortableRegistered =
    attention::tile_loop::RegisterPortableKernel("attention_backward", VariantOf);

}  // namespace
}  // namespace kernelserve::attention_backward
