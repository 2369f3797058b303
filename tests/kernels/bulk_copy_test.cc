#include "kernels/core/bulk_copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

namespace kernelserve {
namespace {

std::vector<char> Pattern(size_t bytes) {
  std::vector<char> pattern(bytes);
  for (size_t i = 0; i < bytes; ++i) pattern[i] = static_cast<char>(1 + (i % 113));
  return pattern;
}

TEST(BulkCopyTest, CopiesItsBytesAndNoOthersAtAnyAlignment) {
  for (const size_t bytes : {1, 32'767, 32'768, 40'001}) {
    const std::vector<char> source = Pattern(bytes);
    for (ptrdiff_t offset = 0; offset < 64; ++offset) {
      std::vector<char> expected(bytes + 128);
      std::vector<char> copy(expected.size());
      std::ranges::copy(source, expected.begin() + offset);
      BulkCopy(copy.data() + offset, source.data(), bytes);
      ASSERT_EQ(copy, expected) << bytes << " bytes at " << offset;
    }
  }
}

#ifdef __x86_64__
TEST(BulkCopyTest, CopiesWithoutAvx512Too) {
  alignas(streaming::kLine) std::array<char, 4096> copy = {};
  const std::vector<char> source = Pattern(copy.size());
  streaming::CopyNarrow(copy.data(), source.data(), copy.size());
  EXPECT_TRUE(std::ranges::equal(copy, source));
}
#endif

}  // namespace
}  // namespace kernelserve
