// The client's tensors in .safetensors files.
#include "formats/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "cli/files/archives.h"

namespace kernelserve::cli {
namespace {

using Json = nlohmann::json;

// In DType's order.
constexpr std::array<std::string_view, kAllDTypes.size()> kTypeNames = {
    "F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "I32", "I64", "U8", "BOOL"};

}  // namespace

Result<Readers> OpenSafetensors(const Bytes& file) {
  KS_ASSIGN_OR_RETURN(const formats::StoredArrays arrays, formats::ParseSafetensors(file));
  Readers readers;
  for (const auto& [name, stored] : arrays) {
    const auto array = std::make_shared<const Result<formats::StoredArray>>(stored);
    readers[name].read = [array](Notes& notes) -> Result<Tensor> {
      KS_RETURN_IF_ERROR(array->status());
      return ToTensor(**array, notes);
    };
    readers[name].check_usable = [array] { return array->status(); };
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
  const auto length = std::bit_cast<std::array<char, sizeof(uint64_t)>>(uint64_t{text.size()});
  image.header = std::string(length.begin(), length.end()) + text;
  return image;
}

}  // namespace kernelserve::cli
