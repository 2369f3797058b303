#include "client/cpp/src/link/hpack.h"

#include <cstdint>
#include <optional>

namespace kernelserve::client::internal {
namespace {

constexpr size_t kStaticEntries = 61;        // None of them is a header that we read.
constexpr size_t kMostDynamicEntries = 128;  // 4,096 bytes, at 32 or more each.

void AppendString(std::string_view text, std::string& block) {
  size_t rest = text.size();
  if (rest >= 0x7f) {
    block += '\x7f';
    for (rest -= 0x7f; rest >= 0x80; rest >>= 7) block += static_cast<char>(rest | 0x80);
  }
  block += static_cast<char>(rest);
  block += text;
}

// It starts in the bits `mask` of the first byte.
std::optional<size_t> TakeInteger(std::string_view& block, uint8_t mask) {
  if (block.empty()) return std::nullopt;
  size_t value = block.front() & mask;
  block.remove_prefix(1);
  if (value < mask) return value;
  for (int shift = 0; shift < 32 && !block.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(block.front());
    block.remove_prefix(1);
    value += size_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

std::optional<std::string_view> TakeString(std::string_view& block) {
  const bool is_huffman = !block.empty() && (block.front() & 0x80) != 0;
  const std::optional<size_t> size = TakeInteger(block, 0x7f);
  if (!size || *size > block.size()) return std::nullopt;
  const std::string_view text = block.substr(0, is_huffman ? 0 : *size);
  block.remove_prefix(*size);
  return text;
}

}  // namespace

void AppendHeader(std::string_view name, std::string_view value, std::string& block) {
  block += '\0';
  AppendString(name, block);
  AppendString(value, block);
}

const HeaderDecoder::Entry* HeaderDecoder::Find(size_t index) const {
  static const Entry unknown;
  if (index <= kStaticEntries) return &unknown;
  index -= kStaticEntries + 1;
  return index < table_.size() ? &table_[index] : nullptr;
}

bool HeaderDecoder::Decode(std::string_view block, const Visit& visit) {
  while (!block.empty()) {
    const auto first = static_cast<uint8_t>(block.front());
    if ((first & 0xe0) == 0x20) {  // The table's new size.
      if (!TakeInteger(block, 0x1f)) return false;
      continue;
    }
    const bool is_whole_entry = (first & 0x80) != 0;
    const bool is_stored = !is_whole_entry && (first & 0x40) != 0;
    const std::optional<size_t> index =
        TakeInteger(block, is_whole_entry ? 0x7f : (is_stored ? 0x3f : 0x0f));
    const Entry* const entry = index ? Find(*index) : nullptr;
    if (entry == nullptr) return false;
    if (is_whole_entry) {
      visit(entry->name, entry->value);
      continue;
    }
    const auto name = *index == 0 ? TakeString(block) : std::string_view(entry->name);
    const auto value = TakeString(block);
    if (!name || !value) return false;
    visit(*name, *value);
    if (!is_stored) continue;
    table_.push_front({std::string(*name), std::string(*value)});
    if (table_.size() > kMostDynamicEntries) table_.pop_back();
  }
  return true;
}

}  // namespace kernelserve::client::internal
