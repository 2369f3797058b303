#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/ops/hstu/op.h"

namespace kernelserve::hstu {
namespace {

const bool kPortableRegistered =
    attention::tile_loop::RegisterPortableKernel("hstu_attn", VariantOf) &&
    attention::tile_loop::RegisterPortableKernel("hstu_attn_backward", VariantOf) &&
    attention::tile_loop::RegisterPortableKernel("hstu_cross_attn", VariantOf) &&
    attention::tile_loop::RegisterPortableKernel("hstu_cross_attn_backward", VariantOf);

}  // namespace
}  // namespace kernelserve::hstu
