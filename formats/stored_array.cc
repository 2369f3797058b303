#include "formats/stored_array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/core/host_memory.h"

namespace kernelserve::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

// Visits a stored array's elements in row-major order.
class ElementWalk {
 public:
  explicit ElementWalk(const StoredArray& array) {
    if (!array.fortran_order) return;
    int64_t stride = 1;
    for (const int64_t size : array.shape) {
      axes_.insert(axes_.begin(), {size, stride});
      stride *= size;
    }
  }

  int64_t Next() {
    const int64_t current = position_;
    if (axes_.empty()) ++position_;
    for (Axis& axis : axes_) {
      position_ += axis.stride;
      if (++axis.index < axis.size) break;
      position_ -= axis.stride * std::exchange(axis.index, 0);
    }
    return current;
  }

 private:
  struct Axis {
    int64_t size = 0;
    int64_t stride = 0;
    int64_t index = 0;
  };

  std::vector<Axis> axes_;  // The last axis first. Empty when the array is row-major.
  int64_t position_ = 0;
};

// False when an integer does not fit.
template <typename From, typename To = From>
bool Convert(const StoredArray& array, void* tensor) {
  const char* stored = array.data.view().data();
  auto* out = static_cast<To*>(tensor);
  const int64_t count = Product(array.shape);
  ElementWalk walk(array);
  for (int64_t i = 0; i < count; ++i) {
    std::array<char, sizeof(From)> bytes{};
    std::memcpy(bytes.data(), stored + walk.Next() * sizeof(From), sizeof(From));
    if (array.type.big_endian) std::ranges::reverse(bytes);
    const auto value = std::bit_cast<From>(bytes);
    if constexpr (std::is_integral_v<From>) {
      if (!std::in_range<To>(value)) return false;
    }
    out[i] = static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number.
  }
  return true;
}

struct Converter {
  std::string_view name;
  DType dtype;
  int size;
  bool (*convert)(const StoredArray&, void*);
};

// In Foreign's order, from kF64.
constexpr auto kForeign = std::to_array<Converter>({
    {"f64", DType::kF32, 8, Convert<double, float>},
    {"i8", DType::kI32, 1, Convert<int8_t, int32_t>},
    {"i16", DType::kI32, 2, Convert<int16_t, int32_t>},
    {"u16", DType::kI32, 2, Convert<uint16_t, int32_t>},
    {"u32", DType::kI64, 4, Convert<uint32_t, int64_t>},
    {"u64", DType::kI64, 8, Convert<uint64_t, int64_t>},
});

Converter ConverterOf(const StoredType& type) {
  if (type.foreign != Foreign::kNone) return kForeign[static_cast<size_t>(type.foreign) - 1];
  constexpr std::array kBySize = {Convert<uint8_t>, Convert<uint16_t>, Convert<uint32_t>,
                                  Convert<uint64_t>};
  const int size = SizeOf(type.dtype);
  return {DTypeName(type.dtype), type.dtype, size,
          kBySize[std::countr_zero(static_cast<unsigned>(size))]};
}

bool IsAlreadyTensor(const StoredArray& array) {
  const auto address = std::bit_cast<uintptr_t>(array.data.memory.get());
  return array.type.foreign == Foreign::kNone && !array.type.big_endian && !array.fortran_order &&
         address % SizeOf(array.type.dtype) == 0;
}

}  // namespace

Result<StoredType> ParseStoredType(std::string_view name) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  for (size_t i = 0; i < kForeign.size(); ++i) {
    if (std::ranges::equal(name, kForeign[i].name, {}, lower, lower)) {
      return StoredType{kForeign[i].dtype, static_cast<Foreign>(i + 1)};
    }
  }
  KS_ASSIGN_OR_RETURN(const DType dtype, ParseDType(name));
  return StoredType{dtype};
}

Result<Bytes> TensorBytes(const StoredArray& array) {
  const TensorSpec spec = array.spec();
  KS_RETURN_IF_ERROR(spec.Validate());
  const Converter converter = ConverterOf(array.type);
  const int64_t needed = spec.elements() * converter.size;
  if (std::cmp_not_equal(needed, array.data.size)) {
    return InvalidArgument(
        "the header says ", converter.name, ShapeToString(spec.shape), ", which is ", needed,
        " bytes, but there are ", array.data.size,
        std::cmp_greater(needed, array.data.size) ? ": truncated, or the header is wrong" : "");
  }
  if (IsAlreadyTensor(array)) return array.data;

  Bytes copy = {AllocateHostMemory(spec.bytes()), static_cast<size_t>(spec.bytes())};
  if (!copy.memory) return ResourceExhausted("this process has no memory for a copy of ", spec);
  if (converter.convert(array, copy.memory.get())) return copy;
  return InvalidArgument("a ", converter.name, " value does not fit ", converter.dtype);
}

}  // namespace kernelserve::formats
