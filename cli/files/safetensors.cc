// The .safetensors format: the length of a JSON header, the header, then the tensors' bytes.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/files/archives.h"

namespace kernelserve::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

// In DType's order.
constexpr std::array<std::string_view, kAllDTypes.size()> kTypeNames = {
    "F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "I32", "I64", "U8", "BOOL"};

struct Entry {
  std::string dtype;
  Shape shape;
  Bytes data;
};

Result<Shape> ParseCounts(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return InvalidArgument("it has no ", key, " list");
  Shape counts;
  for (const Json& count : *list) {
    if (!count.is_number_unsigned() || count.get<int64_t>() < 0) {
      return InvalidArgument("its ", key, " must be integers from 0 to 2^63");
    }
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

Result<Entry> ParseEntry(const Json& entry, const Bytes& data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) return InvalidArgument("it has no dtype");
  KS_ASSIGN_OR_RETURN(Shape shape, ParseCounts(entry, "shape"));
  KS_ASSIGN_OR_RETURN(const Shape offsets, ParseCounts(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return InvalidArgument("its data_offsets must be a beginning and an end");
  }
  if (std::cmp_greater(offsets[1], data.size)) {
    return InvalidArgument("it ends at byte ", offsets[1], " of the data, but there are ",
                           data.size, ": truncated, or the header is wrong");
  }
  return Entry{dtype->get<std::string>(), std::move(shape),
               data.Sub(offsets[0], offsets[1] - offsets[0])};
}

// Fails for a dtype or a shape that no tensor can have.
Result<StoredType> TypeOf(const Entry& entry) {
  KS_ASSIGN_OR_RETURN(const StoredType type, ParseStoredType(entry.dtype));
  KS_RETURN_IF_ERROR(TensorSpec{type.dtype, entry.shape}.Validate());
  return type;
}

Result<std::string_view> FindJsonHeader(std::string_view file) {
  if (file.size() < kLengthBytes) return InvalidArgument("it is truncated before its header");
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > file.size() - kLengthBytes) {
    return InvalidArgument("the header claims ", length, " bytes, but there are ",
                           file.size() - kLengthBytes, ": truncated, or the header is wrong");
  }
  if (length > kMaxHeaderBytes) {
    return InvalidArgument("the header has ", length, " bytes; the limit is ", kMaxHeaderBytes);
  }
  return file.substr(kLengthBytes, length);
}

}  // namespace

Result<Readers> OpenSafetensors(const Bytes& file) {
  KS_ASSIGN_OR_RETURN(const std::string_view text, FindJsonHeader(file.view()));
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return InvalidArgument("the .safetensors header is not a JSON object");
  const size_t start = kLengthBytes + text.size();
  const Bytes data = file.Sub(start, file.size - start);

  Readers readers;
  for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    Result<Entry> parsed = ParseEntry(fields, data);
    if (!parsed.ok()) return parsed.status().WithContext("tensor " + Quote(name));
    const auto entry = std::make_shared<const Entry>(*std::move(parsed));
    readers[name].read = [entry](Notes& notes) -> Result<Tensor> {
      KS_ASSIGN_OR_RETURN(const StoredType type, TypeOf(*entry));
      return ToTensor({.type = type, .shape = entry->shape, .data = entry->data}, notes);
    };
    readers[name].check_usable = [entry] { return TypeOf(*entry).status(); };
  }
  return readers;
}

SafetensorsImage MakeSafetensors(const NamedTensors& tensors) {
  // The widest elements go first, which leaves every tensor aligned.
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& item) { return SizeOf(item.second.spec().dtype); });
  SafetensorsImage image;
  Json header = Json::object();
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    header[name] = {{"dtype", kTypeNames[static_cast<size_t>(tensor.spec().dtype) - 1]},
                    {"shape", tensor.spec().shape},
                    {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
    image.data.push_back(tensor);
  }
  std::string text = header.dump();
  while (text.size() % 8 != 0) text += ' ';
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  image.header = std::string(length.begin(), length.end()) + text;
  return image;
}

}  // namespace kernelserve::cli
