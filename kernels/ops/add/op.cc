#include "kernels/core/registry.h"
#include "kernels/ops/elementwise/binary_schema.h"

namespace kernelserve::add {
namespace {

const bool kRegistered = RegisterOp(elementwise::BinarySchema("add", "a + b"));

}  // namespace
}  // namespace kernelserve::add
