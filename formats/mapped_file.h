// A file's bytes, in memory.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "kernelserve/status.h"

namespace kernelserve::formats {

// Part of a file, in memory.
struct Bytes {
  std::shared_ptr<void> memory;
  size_t size = 0;

  std::string_view view() const { return {static_cast<const char*>(memory.get()), size}; }
  // The range must lie inside. The result keeps all of the memory alive.
  Bytes Sub(size_t offset, size_t length) const {
    return {{memory, static_cast<char*>(memory.get()) + offset}, length};
  }
};

// Its errors do not name the file.
Result<Bytes> MapFile(const std::string& path);

}  // namespace kernelserve::formats
