// Where kernels of a profiling build add up the clock ticks that they spend in each section.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>

#include "kernelserve/status.h"

namespace kernelserve {

enum class Section : uint8_t { kLoad, kMma, kSoftmax, kEpilogue };

inline constexpr std::array<std::string_view, 4> kSectionNames = {"load", "mma", "softmax",
                                                                  "epilogue"};

// Blocks add to different rows, since adding to one place would make them wait for each other.
struct SectionCounters {
  static constexpr int kRows = 128;

  uint64_t ticks[kRows][kSectionNames.size()];  // NOLINT(modernize-avoid-c-arrays): device code.
};

// While one lives, the kernels that this thread launches may ask it for counters.
class SectionScope {
 public:
  // Gives device memory, which it has cleared in stream order if it is new.
  using Source = std::function<Result<SectionCounters*>()>;

  explicit SectionScope(Source source);
  ~SectionScope();
  SectionScope(const SectionScope&) = delete;
  SectionScope& operator=(const SectionScope&) = delete;

  // Null outside a scope.
  static Result<SectionCounters*> Counters();

 private:
  Source source_;
  SectionScope* outer_;
};

}  // namespace kernelserve
