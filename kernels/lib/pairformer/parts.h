// Sublayers as the parts of a larger operator, which has their weights under a prefix each.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kernels/core/kernel.h"

namespace kernelserve::pairformer {

// A part's first input is like the whole's.
struct Part {
  static Result<Part> Make(const Problem& whole, std::string_view op, std::string_view prefix,
                           const Attrs& attrs, bool masked);

  Problem problem;
  std::vector<int> sources;  // For each of its inputs, that of the whole, or -1.
};

// Turns the arguments of the whole's launch into those of a part's.
class PartArgs {
 public:
  PartArgs(const Part& part, int64_t packed_at) : sources_(part.sources), packed_at_(packed_at) {}

  LaunchArgs operator()(const LaunchArgs& whole, void* x, void* out) const;

 private:
  std::vector<int> sources_;
  int64_t packed_at_;
};

// The parts' packed weights, one after another, so that they are cached as the whole's.
class JoinedPacking {
 public:
  // `kernel` is whose layout they have.
  PartArgs Add(const Part& part, std::string_view kernel, const std::optional<Packing>& packing);
  std::optional<Packing> Finish() const;

 private:
  BufferLayout layout_;
  Packing joined_;
  std::vector<LaunchFn> packs_;
};

}  // namespace kernelserve::pairformer
