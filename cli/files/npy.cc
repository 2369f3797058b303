#include "cli/files/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>

namespace kernelserve::cli {
namespace {

constexpr size_t kLengthOffset = kNpyMagic.size() + 2;  // After the version.

struct Header {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
};

// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Result<Header> Parse() {
    Header header;
    KS_RETURN_IF_ERROR(Expect("{"));
    while (!Take("}")) {
      KS_RETURN_IF_ERROR(ParseItem(header));
      if (!Take(",") && !rest_.starts_with('}')) return Malformed("',' or '}'");
    }
    return header;
  }

 private:
  Status Malformed(std::string_view expected) const {
    return InvalidArgument("the .npy header is malformed: expected ", expected, " at ",
                           Quote(rest_.substr(0, 24)));
  }

  void SkipSpace() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
  }

  bool Take(std::string_view token) {
    SkipSpace();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  Status Expect(std::string_view token) { return Take(token) ? Status() : Malformed(Quote(token)); }

  Result<std::string_view> ParseString() {
    const char quote = Take("'") ? '\'' : '"';
    if (quote == '"' && !Take("\"")) return Malformed("a string");
    const size_t end = rest_.find(quote);
    if (end == std::string_view::npos) return Malformed("the end of a string");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  Result<Shape> ParseShape() {
    Shape shape;
    KS_RETURN_IF_ERROR(Expect("("));
    while (!Take(")")) {
      if (shape.size() == kMaxRank) {
        return InvalidArgument("its rank is above the limit of ", kMaxRank);
      }
      const auto [end, error] =
          std::from_chars(rest_.data(), rest_.data() + rest_.size(), shape.emplace_back());
      if (error != std::errc()) return Malformed("a size below 2^63");
      rest_.remove_prefix(end - rest_.data());
      Take("L");  // As Python 2 wrote long integers.
      if (!Take(",") && !rest_.starts_with(')')) return Malformed("',' or ')'");
    }
    return shape;
  }

  Status ParseItem(Header& header) {
    KS_ASSIGN_OR_RETURN(const std::string_view key, ParseString());
    KS_RETURN_IF_ERROR(Expect(":"));
    if (key == "descr") {
      if (Take("[")) return InvalidArgument("it is a structured array; save each field on its own");
      KS_ASSIGN_OR_RETURN(header.descr, ParseString());
    } else if (key == "fortran_order") {
      header.fortran_order = Take("True");
      if (header.fortran_order == false && !Take("False")) return Malformed("True or False");
    } else if (key == "shape") {
      KS_ASSIGN_OR_RETURN(header.shape, ParseShape());
    } else {
      return InvalidArgument("the .npy header has the unknown key ", Quote(key));
    }
    return {};
  }

  std::string_view rest_;
};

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

std::string_view DescrOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "<f4";
    case DType::kF16:
      return "<f2";
    case DType::kI32:
      return "<i4";
    case DType::kI64:
      return "<i8";
    case DType::kBool:
      return "|b1";
    default:
      return "|u1";
  }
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

// The array has no data yet.
Result<StoredArray> ParseHeader(std::string_view text, Notes& notes) {
  KS_ASSIGN_OR_RETURN(const Header header, HeaderParser(text).Parse());
  if (!header.descr || !header.fortran_order || !header.shape) {
    return InvalidArgument("the .npy header lacks one of descr, fortran_order and shape");
  }
  KS_ASSIGN_OR_RETURN(const StoredType type, ParseDescr(*header.descr, notes));
  return StoredArray{type, *header.shape, *header.fortran_order};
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
