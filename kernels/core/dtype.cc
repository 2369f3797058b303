#include "kernelserve/dtype.h"

#include <algorithm>
#include <cctype>
#include <string>

namespace kernelserve {
namespace {

// In DType's order; the first spelling is the canonical one.
constexpr std::array<std::array<std::string_view, 5>, kAllDTypes.size()> kSpellings = {{
    {"f32", "float32", "fp32", "float", "single"},
    {"f16", "float16", "fp16", "half"},
    {"bf16", "bfloat16"},
    {"e4m3", "float8_e4m3fn", "f8_e4m3", "fp8_e4m3"},
    {"e8m0", "float8_e8m0fnu", "f8_e8m0", "ue8m0"},
    {"i32", "int32", "int"},
    {"i64", "int64", "long"},
    {"u8", "uint8"},
    {"bool", "boolean", "bool_"},
}};

}  // namespace

std::string_view DTypeName(DType dtype) {
  const size_t index = static_cast<size_t>(dtype) - 1;
  return index < kSpellings.size() ? kSpellings[index][0] : "invalid";
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << DTypeName(dtype); }

Result<DType> ParseDType(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  std::string_view name = lower;
  for (const std::string_view prefix : {"torch.", "numpy.", "np.", "jnp.", "ml_dtypes."}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  for (size_t i = 0; i < kSpellings.size() && !name.empty(); ++i) {
    if (std::ranges::find(kSpellings[i], name) != kSpellings[i].end()) return kAllDTypes[i];
  }
  return InvalidArgument("unknown dtype ", Quote(text),
                         "; expected one of f32, f16, bf16, e4m3, e8m0, i32, i64, u8, bool");
}

}  // namespace kernelserve
