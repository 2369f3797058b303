#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/ops/gdpa/op.h"

namespace kernelserve::gdpa {
namespace {

const bool kPortableRegistered = attention::tile_loop::RegisterPortableKernel("gdpa", VariantOf);

}  // namespace
}  // namespace kernelserve::gdpa
