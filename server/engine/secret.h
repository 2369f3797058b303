// Names that nobody can guess.
#pragma once

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>

namespace kernelserve::engine {

inline constexpr size_t kSecretBytes = 16;

template <size_t kBytes = kSecretBytes>
std::string RandomHex() {
  std::array<uint8_t, kBytes> bytes = {};
  if (getentropy(bytes.data(), kBytes) != 0) {
    throw std::system_error(errno, std::generic_category(), "getentropy");
  }
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const uint8_t byte : bytes) hex += {kDigits[byte >> 4], kDigits[byte & 15]};
  return hex;
}

}  // namespace kernelserve::engine
