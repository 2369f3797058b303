// The bytes by which a step or a plan is looked up.
#pragma once

#include <string>
#include <type_traits>

#include "kernelserve/tensor.h"

namespace kernelserve::engine {

// Each part has a known size or is preceded by one, so different things never share a key.
class CacheKey {
 public:
  CacheKey() { bytes.reserve(256); }

  template <typename Plain>
    requires std::is_trivially_copyable_v<Plain>
  void Add(const Plain& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  void Add(const std::string& text) {
    Add(text.size());
    bytes += text;
  }
  void Add(const TensorSpec& spec) {
    Add(spec.dtype);
    Add(spec.shape.size());
    for (const int64_t size : spec.shape) Add(size);
  }

  std::string bytes;
};

}  // namespace kernelserve::engine
