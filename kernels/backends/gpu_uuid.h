#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace kernelserve {

// As nvidia-smi prints it: "GPU-", then hexadecimal digits in groups of 8, 4, 4, 4 and 12.
inline std::string GpuUuid(std::span<const std::byte, 16> bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "GPU-";
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += kDigits[std::to_integer<size_t>(bytes[i]) / 16];
    text += kDigits[std::to_integer<size_t>(bytes[i]) % 16];
  }
  return text;
}

}  // namespace kernelserve
