#include "cli/files/npy.h"

#include <absl/strings/str_replace.h>

#include <cstring>
#include <nlohmann/json.hpp>

namespace kernelserve::cli {
namespace {

using formats::ParseStoredType;
using formats::StoredArray;
using formats::StoredType;

constexpr size_t kLengthOffset = kNpyMagic.size() + 2;  // After the version.

// NumPy counts bytes, where our names count bits. ml_dtypes' types are saved as plain bytes, "V".
constexpr auto kTypeCodes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"f2", "f16"},
    {"f4", "f32"},
    {"f8", "f64"},
    {"i1", "i8"},
    {"i2", "i16"},
    {"i4", "i32"},
    {"i8", "i64"},
    {"u1", "u8"},
    {"u2", "u16"},
    {"u4", "u32"},
    {"u8", "u64"},
    {"b1", "bool"},
    {"V2", "bf16"},
    {"V1", "u8"},
});

Result<StoredType> ParseDescr(std::string_view descr, Notes& notes) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (code.starts_with('O')) {
    return InvalidArgument(
        "it holds pickled Python objects, which are never loaded; "
        "save an array of numbers");
  }
  for (const auto& [known, name] : kTypeCodes) {
    if (code != known) continue;
    if (code[0] == 'V') notes.insert(StrCat("NumPy's untyped ", code, " is read as ", name));
    KS_ASSIGN_OR_RETURN(StoredType type, ParseStoredType(name));
    type.big_endian = descr.starts_with('>');
    return type;
  }
  return InvalidArgument("its dtype ", Quote(descr),
                         " is not supported; expected real floats, integers or bools");
}

// Returns the header's text.
Result<std::string_view> FindHeader(std::string_view file) {
  if (!file.starts_with(kNpyMagic.substr(0, file.size()))) {
    return InvalidArgument("it does not start as a .npy file does");
  }
  if (file.size() < kLengthOffset + 4) return InvalidArgument("it is truncated before its header");
  const int version = static_cast<unsigned char>(file[kNpyMagic.size()]);
  if (version < 1 || version > 3) {
    return InvalidArgument("it is version ", version, " of .npy; expected 1 to 3");
  }
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &file[kLengthOffset], length_bytes);
  const std::string_view header = file.substr(kLengthOffset + length_bytes, length);
  if (header.size() < length) {
    return InvalidArgument("the header claims ", length, " bytes, but there are ", header.size(),
                           ": truncated, or the header is wrong");
  }
  return header;
}

// The 8-bit floats go as plain bytes.
std::string DescrOf(DType dtype) {
  for (const auto& [code, name] : kTypeCodes) {
    if (name == DTypeName(dtype)) return StrCat(SizeOf(dtype) == 1 ? '|' : '<', code);
  }
  return "|u1";
}

std::string MakeHeader(const TensorSpec& spec) {
  std::string text = StrCat("{'descr': '", DescrOf(spec.dtype), "', 'fortran_order': False, ");
  text += "'shape': (";
  for (const int64_t size : spec.shape) text += StrCat(size, ", ");
  text += "), }";
  // The data starts at a multiple of 64 bytes.
  while ((kLengthOffset + 2 + text.size() + 1) % 64 != 0) text += ' ';
  text += '\n';
  return StrCat(kNpyMagic, '\1', '\0', static_cast<char>(text.size() & 0xff),
                static_cast<char>(text.size() >> 8), text);
}

// The text is a Python literal, {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }, which
// is JSON but for its spelling. The array has no data yet.
Result<StoredArray> ParseHeader(std::string_view text, Notes& notes) {
  using Json = nlohmann::json;
  if (text.size() > kMaxNpyHeaderBytes) {
    return InvalidArgument("the header has ", text.size(), " bytes; the limit is ",
                           kMaxNpyHeaderBytes);
  }
  // Python 2 wrote an L after a long integer.
  std::string json = absl::StrReplaceAll(std::string(text), {{" ", ""}, {"L", ""}, {"'", "\""}});
  absl::StrReplaceAll(
      {{"(", "["}, {")", "]"}, {",)", "]"}, {",}", "}"}, {"True", "true"}, {"False", "false"}},
      &json);
  Json header = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (header.is_object() && header["descr"].is_array()) {
    return InvalidArgument("it is a structured array; save each field on its own");
  }
  if (!header.is_object() || !header["descr"].is_string() ||
      !header["fortran_order"].is_boolean() || !header["shape"].is_array() || header.size() != 3) {
    return InvalidArgument(
        "the .npy header is malformed: expected descr, fortran_order and shape in ", Quote(text));
  }
  KS_ASSIGN_OR_RETURN(const StoredType type, ParseDescr(header["descr"].get<std::string>(), notes));
  StoredArray array = {type, {}, header["fortran_order"].get<bool>()};
  for (const Json& size : header["shape"]) {
    if (!size.is_number_integer()) return InvalidArgument("its shape must be integers below 2^63");
    array.shape.push_back(size.get<int64_t>());
  }
  KS_RETURN_IF_ERROR(TensorSpec{type.dtype, array.shape}.Validate());
  return array;
}

}  // namespace

Result<Tensor> ParseNpy(const Bytes& file, Notes& notes) {
  KS_ASSIGN_OR_RETURN(const std::string_view text, FindHeader(file.view()));
  KS_ASSIGN_OR_RETURN(StoredArray array, ParseHeader(text, notes));
  const size_t offset = text.data() + text.size() - file.view().data();
  array.data = file.Sub(offset, file.size - offset);
  return ToTensor(array, notes);
}

Status CheckNpyHeader(std::string_view start) {
  KS_ASSIGN_OR_RETURN(const std::string_view text, FindHeader(start));
  Notes ignored;
  return ParseHeader(text, ignored).status();
}

Result<NpyImage> MakeNpy(const Tensor& tensor, Notes& notes) {
  const DType dtype = tensor.spec().dtype;
  if (dtype == DType::kBF16) {
    notes.insert("NumPy has no bf16, so it is saved as float32, exactly; .safetensors keeps bf16");
  } else if (dtype == DType::kE4M3 || dtype == DType::kE8M0) {
    notes.insert(StrCat("NumPy has no ", dtype, ", so its codes are saved as uint8"));
  }
  KS_ASSIGN_OR_RETURN(const Tensor data, tensor.Cast(dtype == DType::kBF16 ? DType::kF32 : dtype));
  return NpyImage{MakeHeader(data.spec()), data};
}

}  // namespace kernelserve::cli
