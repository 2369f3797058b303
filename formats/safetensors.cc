#include "formats/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

namespace kernelserve::formats {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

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
Result<StoredArray> ArrayOf(const Entry& entry) {
  KS_ASSIGN_OR_RETURN(const StoredType type, ParseStoredType(entry.dtype));
  KS_RETURN_IF_ERROR(TensorSpec{type.dtype, entry.shape}.Validate());
  return StoredArray{.type = type, .shape = entry.shape, .data = entry.data};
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

Result<StoredArrays> ParseSafetensors(const Bytes& file) {
  KS_ASSIGN_OR_RETURN(const std::string_view text, FindJsonHeader(file.view()));
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return InvalidArgument("the .safetensors header is not a JSON object");
  const size_t start = kLengthBytes + text.size();
  const Bytes data = file.Sub(start, file.size - start);

  StoredArrays arrays;
  for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    const Result<Entry> entry = ParseEntry(fields, data);
    if (!entry.ok()) return entry.status().WithContext("tensor " + Quote(name));
    arrays.emplace(name, ArrayOf(*entry));
  }
  return arrays;
}

}  // namespace kernelserve::formats
