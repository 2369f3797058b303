#include "kernels/lib/quantized/sm90/plans.h"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {
namespace {

const bool kFp8Registered = sm90::gemm::RegisterFp8("grouped_gemm", kWScale, QuantizedOf);
const bool kDequantizingRegistered =
    sm90::gemm::RegisterDequantizing("grouped_gemm", kWScale, QuantizedOf);

}  // namespace
}  // namespace kernelserve::grouped_gemm
