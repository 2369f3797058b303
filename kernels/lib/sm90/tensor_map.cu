#include <cuda_runtime.h>

#include <array>

#include "kernels/lib/sm90/tensor_map.h"

namespace kernelserve::sm90 {
namespace {

using EncodeFn = decltype(&cuTensorMapEncodeTiled);

// Found through the runtime, so that the back end loads where there is no driver to link to.
EncodeFn FindEncoder() {
  constexpr unsigned kCudaVersion = 12000;
  void* function = nullptr;
  (void)cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kCudaVersion,
                                         cudaEnableDefault);
  return reinterpret_cast<EncodeFn>(function);
}

// Of tiles that are only copied, the element's size is all that matters.
CUtensorMapDataType MapType(DType dtype, Rounding rounding) {
  if (rounding == Rounding::kToTf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  switch (SizeOf(dtype)) {
    case 1:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4:
      return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default:
      return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

CUtensorMapSwizzle MapSwizzle(Swizzle swizzle) {
  switch (swizzle) {
    case Swizzle::k32:
      return CU_TENSOR_MAP_SWIZZLE_32B;
    case Swizzle::k64:
      return CU_TENSOR_MAP_SWIZZLE_64B;
    case Swizzle::k128:
      return CU_TENSOR_MAP_SWIZZLE_128B;
    default:
      return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

}  // namespace

Result<CUtensorMap> MakeTensorMap(const void* data, DType dtype,
                                  std::initializer_list<MapAxis> axes, Swizzle swizzle, Fetch fetch,
                                  Rounding rounding) {
  constexpr size_t kMaxAxes = 5;
  static const EncodeFn encode = FindEncoder();
  if (encode == nullptr) return Internal("the driver has no cuTensorMapEncodeTiled");
  if (axes.size() > kMaxAxes) return Internal("a tensor map has at most five axes");
  std::array<cuuint64_t, kMaxAxes> sizes = {};
  std::array<cuuint64_t, kMaxAxes> strides = {};
  std::array<cuuint32_t, kMaxAxes> box = {};
  constexpr std::array<cuuint32_t, kMaxAxes> kEveryElement = {1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes[rank] = axis.size;
    strides[rank] = axis.stride * SizeOf(dtype);
    box[rank++] = axis.box;
  }
  CUtensorMap map = {};
  const auto try_encode = [&] {
    return encode(&map, MapType(dtype, rounding), rank, const_cast<void*>(data), sizes.data(),
                  &strides[1], box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                  MapSwizzle(swizzle),
                  fetch == Fetch::kTwoLines ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                            : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = try_encode();
  // The driver wants a current context, which a thread that has not launched yet may lack.
  if (cudaPointerAttributes owner = {}; result == CUDA_ERROR_INVALID_CONTEXT &&
                                        cudaPointerGetAttributes(&owner, data) == cudaSuccess &&
                                        cudaSetDevice(owner.device) == cudaSuccess) {
    result = try_encode();
  }
  if (result == CUDA_SUCCESS) return map;
  std::string described;
  for (const MapAxis& axis : axes)
    described += StrCat(" (", axis.size, ",", axis.stride, ",", axis.box, ")");
  return Internal("the driver refused a ", dtype, " tensor map (error ", static_cast<int>(result),
                  ") with (size,stride,box)", described);
}

}  // namespace kernelserve::sm90
