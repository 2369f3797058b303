#include "kernels/lib/quantized/sm90/plans.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {
namespace {

const bool kFp8Registered = sm90::gemm::RegisterFp8("gemm", kBScale, QuantizedOf);
const bool kDequantizingRegistered = sm90::gemm::RegisterDequantizing("gemm", kBScale, QuantizedOf);

}  // namespace
}  // namespace kernelserve::gemm
