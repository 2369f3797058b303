#include "kernels/backends/compare.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace kernelserve {
namespace {

Status CompareOnHost(Stream& stream, const Comparison& c) {
  KS_RETURN_IF_ERROR(stream.Synchronize());
  constexpr int64_t kPiece = 4096;
  std::array<std::byte, kPiece> uniform = {};
  uniform.fill(std::byte{c.value});
  for (int64_t begin = 0; begin < c.bytes; begin += kPiece) {
    const int64_t size = std::min(kPiece, c.bytes - begin);
    const std::byte* want = c.original != nullptr ? c.original + begin : uniform.data();
    if (std::memcmp(c.data + begin, want, size) == 0) continue;
    for (int64_t i = 0; i < size; ++i) {
      if (c.data[begin + i] == want[i]) continue;
      Difference& found = *c.difference;
      ++found.bytes;
      found.inverted_first = std::max<uint64_t>(found.inverted_first, ~(begin + i));
    }
  }
  return {};
}

CompareFn& CompareFor(Backend backend) {
  static std::array<CompareFn, 4> functions = {CompareOnHost};
  return functions.at(static_cast<size_t>(backend));
}

}  // namespace

Status Compare(Backend backend, Stream& stream, const Comparison& comparison) {
  const CompareFn compare = CompareFor(backend);
  if (compare != nullptr) return compare(stream, comparison);
  return Internal("the ", BackendName(backend), " back end cannot compare memory");
}

bool RegisterCompare(Backend backend, CompareFn compare) noexcept {
  CompareFor(backend) = compare;
  return true;
}

}  // namespace kernelserve
